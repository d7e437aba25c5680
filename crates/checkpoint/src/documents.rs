//! Reads the small text files that people edit.

use std::fs::File;
use std::io::Read;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

/// Several times the index of the largest published checkpoint.
const MAX_BYTES: u64 = 512 << 20;
/// A parsed TOML file takes about a hundred times its size.
const MAX_TOML_BYTES: u64 = 2 << 20;

/// A UTF-8 file without its byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    read_up_to(path, MAX_BYTES)
}

/// The same for a recipe, a policy or probes, which have a lower limit.
pub fn read_toml_text(path: &Path) -> Result<String> {
    read_up_to(path, MAX_TOML_BYTES)
}

pub(crate) fn read_up_to(path: &Path, limit: u64) -> Result<String> {
    let cannot_read = || format!("cannot read {}", path.display());
    let (file, mut bytes) = (File::open(path).with_context(cannot_read)?, Vec::new());
    // A pipe has no size, so it is measured by reading.
    let fits = file.metadata()?.len() <= limit
        && file.take(limit + 1).read_to_end(&mut bytes).with_context(cannot_read)? as u64 <= limit;
    ensure!(fits, "{} is over the limit of {} MiB", path.display(), limit >> 20);
    let mut text =
        String::from_utf8(bytes).with_context(|| format!("{} is not UTF-8; save it as UTF-8", path.display()))?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

/// A JSON file, with errors that name the file and the key.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(&read_text(path)?, path)
}

pub(crate) fn parse_json<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T> {
    let invalid = || format!("{} is not valid", path.display());
    let mut parser = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut parser).with_context(invalid)?;
    parser.end().with_context(invalid)?;
    Ok(value)
}

/// Whether a name that one of a folder's files gives stays inside that folder.
pub(crate) fn stays_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// Fails if one of a model's documents is a pipe or a device, which could be read for ever.
pub(crate) fn refuse_special_files(folder: &Path) -> Result<()> {
    for path in folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
        let is_document =
            path.extension().is_some_and(|ending| ["json", "jinja", "model"].iter().any(|e| ending == *e));
        let is_special = is_document && path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir());
        ensure!(!is_special, "{} is not a regular file; download it again", path.display());
    }
    Ok(())
}
