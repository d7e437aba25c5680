//! One repository's place in the Hugging Face cache.
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG               a file's contents
//! models--OWNER--NAME/snapshots/COMMIT/FILE    a link to its blob
//! models--OWNER--NAME/refs/REVISION            the commit that a branch or a tag was last seen at
//! .locks/models--OWNER--NAME/ETAG.lock         held while a blob is written
//! ```

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::client::RemoteFile;
use crate::model_id::ModelId;

/// The cached files of one repository.
pub struct RepositoryCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepositoryCache {
    /// Locates the repository under the cache's `root`, and creates nothing.
    pub fn new(root: &Path, id: &ModelId) -> Self {
        let name = format!("models--{}", id.repository.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// The folder that shows the files of `commit`.
    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The commit that `revision` was last seen at. A commit stands for itself.
    pub fn commit_of(&self, revision: &str) -> String {
        let recorded = fs::read_to_string(self.folder.join("refs").join(revision));
        recorded.as_deref().unwrap_or(revision).trim().into()
    }

    /// Records where `revision` points, for use offline. An unchanged record is not written, as caches may be read-only.
    pub fn record(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit_of(revision) != commit {
            create(&self.folder.join("refs").join(revision), |path| fs::write(path, commit))?;
        }
        Ok(())
    }

    /// Fails if the disk cannot take what the cache lacks of these files.
    pub fn check_room(&self, files: &[RemoteFile]) -> Result<()> {
        let lacking = |file: &RemoteFile| {
            let blob = self.folder.join("blobs").join(&file.etag);
            let present = blob.metadata().or_else(|_| blob.with_added_extension("incomplete").metadata());
            file.size.saturating_sub(present.map_or(0, |present| present.len()))
        };
        let needed = files.iter().map(lacking).fold(0, u64::saturating_add);
        let free = self.folder.ancestors().find_map(|folder| fs4::available_space(folder).ok()).unwrap_or(u64::MAX);
        let [needed_gb, free_gb] = [needed, free].map(|bytes| bytes as f64 / 1e9);
        ensure!(
            needed <= free,
            "{needed_gb:.1} GB are needed and {free_gb:.1} GB are free: {}",
            cannot_write(&self.folder)
        );
        Ok(())
    }

    /// Waits until no other process is writing the blob, and returns its path with the lock that guards it.
    pub fn lock_blob(&self, etag: &str) -> Result<(PathBuf, File)> {
        let lock = create(&self.locks.join(format!("{etag}.lock")), |path| {
            let lock = File::create(path)?;
            lock.lock().map(|()| lock)
        })?;
        let blob = create(&self.folder.join("blobs").join(etag), |path| Ok(path.to_owned()))?;
        Ok((blob, lock))
    }

    /// Makes a blob appear as `file` in a snapshot.
    pub fn link(&self, etag: &str, commit: &str, file: &str) -> Result<()> {
        create(&self.snapshot(commit).join(file), |path| {
            // What is there can only be a link to a deleted blob, or the same link made by another process.
            if let Err(error) = fs::remove_file(path)
                && error.kind() != ErrorKind::NotFound
            {
                return Err(error);
            }
            #[cfg(unix)]
            return std::os::unix::fs::symlink(Path::new("../../blobs").join(etag), path);
            #[cfg(not(unix))]
            return fs::hard_link(self.folder.join("blobs").join(etag), path);
        })
    }
}

/// Whether `name` can be one part of a path and of an address as it is. Names from the server must pass this too.
pub fn is_plain_name(name: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_plain)
}

/// What to say when the cache cannot be written.
pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; set HF_HUB_CACHE to a writable folder with enough space", path.display())
}

fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path)).with_context(|| cannot_write(path))
}
