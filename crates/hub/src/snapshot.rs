//! Brings a model's snapshot folder up to date, or finds a complete one when the Hub is out of reach.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use crate::cache::RepositoryCache;
use crate::client::{Client, Listing, Unreachable};
use crate::model_id::ModelId;
use crate::settings::Settings;
use crate::{Download, selection, transfer};

/// Files in flight at once. One connection rarely fills a fast link.
const CONNECTIONS: usize = 8;

/// The waits before a file is tried again after a failure of the network.
const RETRY_PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(4)];

/// The snapshot folder of `id`, with every file that the model needs.
pub fn fetch(id: &ModelId, settings: &Settings, on_progress: &(dyn Fn(Download) + Sync)) -> Result<PathBuf> {
    let cache = RepositoryCache::new(&settings.cache, id);
    if settings.offline {
        return cached_snapshot(&cache, id).with_context(|| {
            let root = settings.cache.display();
            format!("{id} is not a folder, nor complete in the cache at {root}; unset HF_HUB_OFFLINE to download it")
        });
    }
    let client = Client::new(id, settings);
    let snapshot = match client.list() {
        Ok(listing) => Update { client, cache, listing, on_progress }.run(&id.revision),
        Err(error) if error.is::<Unreachable>() => cached_snapshot(&cache, id).map_err(|_| error),
        Err(error) => Err(error),
    };
    snapshot.with_context(|| format!("cannot get the model {id}"))
}

/// The snapshot as last seen, provided that it holds a configuration and all its weights.
fn cached_snapshot(cache: &RepositoryCache, id: &ModelId) -> Result<PathBuf> {
    let snapshot = cache.snapshot(&cache.commit_of(&id.revision));
    ensure!(snapshot.join("config.json").exists(), "config.json is missing");
    let present = snapshot.read_dir()?.flatten().filter(|entry| entry.path().exists());
    let files: Vec<_> = present.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    ensure!(!selection::weights(&files, &snapshot)?.is_empty(), "the weights are missing");
    Ok(snapshot)
}

struct Update<'a> {
    client: Client<'a>,
    cache: RepositoryCache,
    listing: Listing,
    on_progress: &'a (dyn Fn(Download) + Sync),
}

impl Update<'_> {
    fn run(&self, revision: &str) -> Result<PathBuf> {
        let Listing { commit, files } = &self.listing;
        ensure!(
            !selection::safetensors(files).is_empty(),
            "it has no top-level safetensors files; choose a repository or a revision that has"
        );
        let snapshot = self.cache.snapshot(commit);
        // The index is a side file, and it decides which weights follow.
        self.add_missing(selection::side_files(files))?;
        self.add_missing(selection::weights(files, &snapshot)?)?;
        self.cache.record(revision, commit)?;
        Ok(snapshot)
    }

    fn add_missing(&self, mut names: Vec<String>) -> Result<()> {
        let snapshot = self.cache.snapshot(&self.listing.commit);
        names.retain(|name| !snapshot.join(name).exists());
        let connections = rayon::ThreadPoolBuilder::new().num_threads(CONNECTIONS).build()?;
        connections.install(|| {
            let add = |name: &String| self.add_with_retries(name).with_context(|| format!("cannot download {name}"));
            names.par_iter().with_max_len(1).try_for_each(add)
        })
    }

    fn add_with_retries(&self, name: &str) -> Result<()> {
        for pause in RETRY_PAUSES {
            match self.add(name) {
                Err(error) if error.is::<Unreachable>() => std::thread::sleep(pause),
                outcome => return outcome,
            }
        }
        self.add(name)
    }

    fn add(&self, name: &str) -> Result<()> {
        let remote = self.client.describe(&self.listing.commit, name)?;
        let (blob, _lock) = self.cache.lock_blob(&remote.etag)?;
        if !blob.exists() {
            transfer::download(&self.client, &remote, &blob, self.on_progress)?;
        }
        self.cache.link(&remote.etag, &self.listing.commit, name)
    }
}
