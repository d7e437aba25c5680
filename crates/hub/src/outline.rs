//! A model's configs and the headers of its weight files, without the weights.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::cache::RepositoryCache;
use crate::client::{Client, RemoteFile, Unreachable};
use crate::model_id::ModelId;
use crate::settings::Settings;
use crate::{selection, snapshot};

const PREFIX: u64 = size_of::<u64>() as u64;
/// The limit of the safetensors format.
const MAX_HEADER: u64 = 100_000_000;

/// A model that is good for reading headers, and for nothing else.
pub enum Outline {
    /// It was on this machine already.
    Whole(PathBuf),
    /// Its weight files have their headers and their sizes, and holes for data. Dropping it removes them.
    Hollow(TempDir),
}

impl Outline {
    /// Where it is.
    pub fn path(&self) -> &Path {
        match self {
            Self::Whole(path) => path,
            Self::Hollow(folder) => folder.path(),
        }
    }
}

/// `whole` picks the files that are copied in full.
pub(crate) fn fetch(id: &ModelId, settings: &Settings, whole: fn(&[String]) -> Vec<String>) -> Result<Outline> {
    let cache = RepositoryCache::new(&settings.cache, id);
    snapshot::online_or_cached(id, settings, Outline::Whole, |client, listing| {
        if let Ok(whole) = snapshot::cached(&cache, &listing.commit) {
            return Ok(Outline::Whole(whole));
        }
        let folder = tempfile::tempdir().context("cannot make a temporary folder; set TMPDIR")?;
        let add = |name: &String| copy_start(client, &client.describe(&listing.commit, name)?, folder.path());
        snapshot::for_each_file(&whole(&listing.files), String::as_str, add)?;
        snapshot::for_each_file(&selection::weights(&listing.files, folder.path())?, String::as_str, add)?;
        Ok(Outline::Hollow(folder))
    })
}

/// Copies all of a config, or the header of a weight file.
fn copy_start(client: &Client, remote: &RemoteFile, folder: &Path) -> Result<()> {
    let read = |length: u64| {
        let (length, mut bytes) = (length.min(remote.size), Vec::new());
        if length > 0 {
            client.read_start(remote, length)?.read_to_end(&mut bytes).context(Unreachable)?;
        }
        ensure!(bytes.len() as u64 == length, Unreachable);
        Ok(bytes)
    };
    let start = if remote.name.ends_with(".safetensors") {
        let prefix = read(PREFIX)?;
        // Whoever opens the file says what is wrong with a prefix that is short or absurd.
        let header = prefix.first_chunk().map(|length| u64::from_le_bytes(*length));
        header.filter(|&header| header <= MAX_HEADER).map_or(Ok(prefix), |header| read(PREFIX + header))?
    } else {
        read(4 * MAX_HEADER)?
    };
    let path = folder.join(&remote.name);
    let written = File::create(&path).and_then(|mut file| file.write_all(&start).and(file.set_len(remote.size)));
    written.with_context(|| format!("cannot write {}; set TMPDIR to a folder that allows sparse files", path.display()))
}
