//! Brings a model's snapshot folder up to date, or finds a complete one when the Hub is out of reach.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rayon::prelude::*;

use crate::cache::RepositoryCache;
use crate::client::{Client, Listing, RemoteFile, Unreachable};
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
    let update = |client: &Client, listing: &Listing| Update { client, cache, listing, on_progress }.run(&id.revision);
    online_or_cached(id, settings, |snapshot| snapshot, update)
}

/// Does `online` with the revision's files or, if the Hub is off limits or out of reach, takes the cache's snapshot.
pub fn online_or_cached<T>(
    id: &ModelId,
    settings: &Settings,
    from_cache: impl FnOnce(PathBuf) -> T,
    online: impl FnOnce(&Client, &Listing) -> Result<T>,
) -> Result<T> {
    let cache = RepositoryCache::new(&settings.cache, id);
    let last_seen = || cached(&cache, &cache.commit_of(&id.revision)).map(from_cache);
    if settings.offline {
        return last_seen().with_context(|| {
            let root = settings.cache.display();
            format!("{id} is not a folder, nor complete in the cache at {root}; unset HF_HUB_OFFLINE to download it")
        });
    }
    let client = Client::new(id, settings);
    let result = match client.list() {
        Ok(listing) if selection::safetensors(&listing.files).is_empty() => {
            Err(anyhow!("it has no top-level safetensors files; choose a repository or a revision that has"))
        }
        Ok(listing) => online(&client, &listing),
        Err(error) if error.is::<Unreachable>() => last_seen().map_err(|_| error),
        Err(error) => Err(error),
    };
    result.with_context(|| format!("cannot get the model {id}"))
}

/// A commit's snapshot, provided that it holds a configuration and all its weights.
pub fn cached(cache: &RepositoryCache, commit: &str) -> Result<PathBuf> {
    let snapshot = cache.snapshot(commit);
    ensure!(snapshot.join("config.json").exists(), "config.json is missing");
    let present = snapshot.read_dir()?.flatten().filter(|entry| entry.path().exists());
    let files: Vec<_> = present.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    ensure!(!selection::weights(&files, &snapshot)?.is_empty(), "the weights are missing");
    Ok(snapshot)
}

/// Does `work` on several files at once, and again on any for which the network failed.
pub fn for_each_file<F: Sync, T: Send>(
    files: &[F],
    name: fn(&F) -> &str,
    work: impl Fn(&F) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let with_retries = |file: &F| {
        for pause in RETRY_PAUSES {
            match work(file) {
                Err(error) if error.is::<Unreachable>() => std::thread::sleep(pause),
                outcome => return outcome,
            }
        }
        work(file)
    };
    let each = |file: &F| with_retries(file).with_context(|| format!("cannot download {}", name(file)));
    let connections = rayon::ThreadPoolBuilder::new().num_threads(CONNECTIONS).build()?;
    connections.install(|| files.par_iter().with_max_len(1).map(each).collect())
}

struct Update<'a> {
    client: &'a Client<'a>,
    cache: RepositoryCache,
    listing: &'a Listing,
    on_progress: &'a (dyn Fn(Download) + Sync),
}

impl Update<'_> {
    fn run(&self, revision: &str) -> Result<PathBuf> {
        let Listing { commit, files } = self.listing;
        let snapshot = self.cache.snapshot(commit);
        // The index is a side file, and it decides which weights follow.
        self.add_missing(selection::side_files(files))?;
        self.add_missing(selection::weights(files, &snapshot)?)?;
        self.cache.record(revision, commit)?;
        Ok(snapshot)
    }

    fn add_missing(&self, mut names: Vec<String>) -> Result<()> {
        let commit = &self.listing.commit;
        names.retain(|name| !self.cache.snapshot(commit).join(name).exists());
        let remotes = for_each_file(&names, String::as_str, |name| self.client.describe(commit, name))?;
        self.cache.check_room(&remotes)?;
        for_each_file(&remotes, |remote| &remote.name, |remote| self.add(remote)).map(drop)
    }

    fn add(&self, remote: &RemoteFile) -> Result<()> {
        let (blob, _lock) = self.cache.lock_blob(&remote.etag)?;
        if !blob.exists() {
            transfer::download(self.client, remote, &blob, self.on_progress)?;
        }
        self.cache.link(&remote.etag, &self.listing.commit, &remote.name)
    }
}
