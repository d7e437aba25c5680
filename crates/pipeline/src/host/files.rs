//! Writing, removing and locking files, and the room that they take.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use same_file::Handle;

use crate::Bytes;

pub fn parent_of(path: &Path) -> Result<PathBuf> {
    let absolute = std::path::absolute(path).with_context(|| format!("`{}` is not a path", path.display()))?;
    let parent = absolute.parent().with_context(|| format!("cannot write to {}", path.display()))?;
    fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))?;
    Ok(parent.into())
}

/// Replaces a file with `parts`, end to end, or leaves it as it was.
pub fn write_atomically(path: &Path, parts: &[&[u8]]) -> Result<()> {
    let write = || {
        let folder = tempfile::Builder::new().prefix(".latentq-").tempdir_in(parent_of(path)?)?;
        let mut file = File::create(folder.path().join("new"))?;
        parts.iter().try_for_each(|part| file.write_all(part))?;
        file.sync_all()?;
        anyhow::Ok(fs::rename(folder.path().join("new"), path)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Removes a file or a folder, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Locks a file until the handle is dropped or the process ends. Others may hold a `shared` lock too.
pub fn lock(path: &Path, shared: bool) -> Result<Handle> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
    let file = file.with_context(|| format!("cannot write {}; check the permissions", path.display()))?;
    let is_taken = match if shared { file.try_lock_shared() } else { file.try_lock() } {
        // Some cluster file systems are mounted without locks.
        Err(TryLockError::Error(error)) if error.kind() != ErrorKind::Unsupported => {
            bail!("cannot lock {}: {error}", path.display())
        }
        result => matches!(result, Err(TryLockError::WouldBlock)),
    };
    // A run that has just ended may have removed the file between our opening and our locking it.
    let handle = Handle::from_file(file)?;
    let is_ours = !is_taken && Handle::from_path(path).is_ok_and(|named| named == handle);
    ensure!(is_ours, "another run holds the lock {}; wait for it, or choose another output", path.display());
    Ok(handle)
}

/// What a file, or the files directly in a folder, take on the disk. Holes take nothing.
pub fn allocated(path: &Path) -> u64 {
    let size = |path: &Path| File::open(path).and_then(|file| fs4::FileExt::allocated_size(&file)).unwrap_or(0);
    path.read_dir().map_or_else(|_| size(path), |entries| entries.flatten().map(|entry| size(&entry.path())).sum())
}

/// Fails unless the disk of `folder` has room for `needed` more bytes.
pub fn require_space(folder: &Path, needed: u64) -> Result<()> {
    ensure!(folder.is_dir(), "{} is not a folder", folder.display());
    let (free, folder) = (fs4::available_space(folder).unwrap_or(u64::MAX), folder.display());
    ensure!(needed <= free, "{folder} needs {} more of its disk, which has {} free", Bytes(needed), Bytes(free));
    Ok(())
}
