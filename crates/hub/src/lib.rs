//! Finds a model in a folder or on the Hugging Face Hub.
//!
//! Downloads go to the cache that Python's `huggingface_hub` uses, in the same layout, so neither fetches what the
//! other already has. These variables are honoured:
//!
//! | Variable | Meaning |
//! |---|---|
//! | `HF_ENDPOINT` | A mirror to use instead of the Hub |
//! | `HF_TOKEN` | The access token; by default, the one that `hf auth login` saved |
//! | `HF_HOME` | The folder of the cache and the saved token; by default `~/.cache/huggingface` |
//! | `HF_HUB_CACHE` | The cache alone; by default `hub` in `HF_HOME` |
//! | `HF_HUB_OFFLINE` | `1` uses only what is in the cache |
//! | `HF_HUB_DOWNLOAD_TIMEOUT` | Seconds of silence after which a transfer is retried; by default 30 |

mod cache;
mod client;
mod model_id;
mod outline;
mod selection;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;
mod transfer;

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cache::RepositoryCache;
use crate::model_id::ModelId;
pub use crate::outline::Outline;
use crate::settings::Settings;

/// How far one file's download has come. Several files are in flight at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Download {
    /// The file's name in the repository.
    pub file: String,
    /// Bytes received so far, those of an interrupted earlier run included.
    pub done: u64,
    /// The file's size in bytes.
    pub total: u64,
}

/// Where `model` is. It is a folder, a GGUF file, or a Hub id, `owner/name[@revision]`.
///
/// An id downloads the safetensors weights and the side files that the cache lacks, and nothing else. If the Hub
/// cannot be reached, a complete copy in the cache is used. `on_progress` hears only of files that are downloaded.
pub fn resolve(model: &str, on_progress: &(dyn Fn(Download) + Sync)) -> Result<PathBuf> {
    match remote(model)? {
        Some((id, settings)) => snapshot::fetch(&id, &settings, on_progress),
        None => Ok(model.into()),
    }
}

/// The same for a reader of headers. Of a model that the cache lacks, only configs and headers are downloaded.
pub fn outline(model: &str) -> Result<Outline> {
    match remote(model)? {
        Some((id, settings)) => outline::fetch(&id, &settings, selection::configs),
        None => Ok(Outline::Whole(model.into())),
    }
}

/// The side files and the headers of a model that [`resolve`] would have to download, and nothing for any other.
pub fn preview(model: &str) -> Result<Option<Outline>> {
    let is_lacking = |(id, settings): &(ModelId, Settings)| {
        let cache = RepositoryCache::new(&settings.cache, id);
        snapshot::cached(&cache, &cache.commit_of(&id.revision)).is_err()
    };
    remote(model)?
        .filter(is_lacking)
        .map(|(id, settings)| outline::fetch(&id, &settings, selection::side_files))
        .transpose()
}

fn remote(model: &str) -> Result<Option<(ModelId, Settings)>> {
    let path = Path::new(model);
    if path.is_dir() || (path.is_file() && is_gguf(path)) {
        return Ok(None);
    }
    Ok(Some((ModelId::parse(model)?, Settings::from_variables(|name| std::env::var(name).ok())?)))
}

fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    let read = std::fs::File::open(path).and_then(|mut file| std::io::Read::read_exact(&mut file, &mut magic));
    (read.is_ok() && magic == *b"GGUF") || path.extension().is_some_and(|extension| extension == "gguf")
}

/// Where downloads are kept, and whether they are allowed and have a token, which is never shown.
pub fn describe_settings() -> Result<String> {
    let settings = Settings::from_variables(|name| std::env::var(name).ok())?;
    let (mode, token) =
        (if settings.offline { "offline" } else { "online" }, if settings.token.is_some() { "a" } else { "no" });
    Ok(format!("{}; {mode}, with {token} token", settings.cache.display()))
}
