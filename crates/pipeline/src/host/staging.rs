//! Outputs appear whole or not at all: they are made in a locked work folder beside their place, and renamed into it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use latentq_checkpoint::manifest::Manifest;
use latentq_checkpoint::{WORK_FOLDER_ENDING, gguf};
use same_file::Handle;

use super::files::{lock, parent_of, remove};

const LOCK: &str = "lock";

/// This process's work folders, and whether each is worth keeping. Whoever moves or removes one holds the lock.
static OPEN: Mutex<BTreeMap<PathBuf, bool>> = Mutex::new(BTreeMap::new());

fn open_folders() -> MutexGuard<'static, BTreeMap<PathBuf, bool>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes the work folders that are not worth keeping, and shows `then` the others. Nothing is published meanwhile.
pub fn abandon_all(then: impl FnOnce(&[PathBuf])) {
    let mut folders = open_folders();
    // A thread that is still at work may add a file to a folder that is being removed.
    folders.retain(|folder, is_kept| *is_kept || !(0..3).any(|_| remove_work_folder(folder).is_ok()));
    then(&folders.keys().cloned().collect::<Vec<_>>());
}

fn empty_but_for_lock(folder: &Path) -> Result<()> {
    let entries = folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))?;
    entries.flatten().filter(|entry| entry.file_name() != LOCK).try_for_each(|entry| remove(&entry.path()))
}

/// The lock goes last, since it marks the folder as ours.
fn remove_work_folder(folder: &Path) -> Result<()> {
    empty_but_for_lock(folder).and_then(|()| remove(folder))
}

/// An output folder or file in the making. Dropping it removes all of it, unless it is to be kept.
pub struct Staging {
    root: PathBuf,
    target: PathBuf,
    lock: Option<Handle>,
    shared: bool,
}

impl Staging {
    fn check_apart(target: &Path, source: &Path) -> Result<()> {
        let source = source.canonicalize()?;
        for place in [target, &Self::work_folder(target)?] {
            let absolute = std::path::absolute(place)?;
            let existing = absolute.ancestors().find_map(|ancestor| ancestor.canonicalize().ok()).unwrap_or_default();
            let overlaps = existing.starts_with(&source) || (place.exists() && source.starts_with(&existing));
            ensure!(!overlaps, "{} overlaps the source {}; write somewhere else", place.display(), source.display());
        }
        Ok(())
    }

    /// Refuses a place for a GGUF file that holds anything but, under `force`, an earlier output.
    pub fn check_gguf(target: &Path, source: &Path, force: bool) -> Result<()> {
        Self::check_apart(target, source)?;
        if target.exists() {
            let (is_ours, name) = (gguf::File::open(target).is_ok(), target.display());
            ensure!(is_ours, "{name} exists and is not a GGUF file as latentq wrote it; name a new file");
            ensure!(force, "{name} exists; pass --force to replace it");
        }
        Ok(())
    }

    /// Refuses a place for a folder that holds anything but, under `force`, an earlier output.
    pub fn check(target: &Path, source: &Path, force: bool) -> Result<()> {
        Self::check_apart(target, source)?;
        if target.exists() && !target.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
            ensure!(
                target.join(Manifest::NAME).is_file(),
                "{} exists and is not an output of latentq; choose another folder",
                target.display()
            );
            ensure!(force, "{} exists; pass --force to replace it", target.display());
        }
        Ok(())
    }

    /// A link to an earlier output is followed, so that the new one is made on the same disk.
    fn real_place(target: &Path) -> Result<PathBuf> {
        let place = target.canonicalize().or_else(|_| std::path::absolute(target));
        Ok(place.context("the output needs a name")?.components().collect())
    }

    fn work_folder(target: &Path) -> Result<PathBuf> {
        let mut name = Self::real_place(target)?.into_os_string();
        name.push(WORK_FOLDER_ENDING);
        Ok(name.into())
    }

    /// Takes the work folder of `target` with whatever an earlier run left in it. Others may have a `shared` one too.
    pub fn open(target: &Path, shared: bool) -> Result<Self> {
        let (root, target) = (Self::work_folder(target)?, Self::real_place(target)?);
        let mut folders = open_folders();
        fs::create_dir_all(&root)
            .with_context(|| format!("cannot create {}; check the permissions", root.display()))?;
        let names: Vec<_> = root.read_dir()?.flatten().map(|entry| entry.file_name()).collect();
        let is_ours = names.is_empty() || names.iter().any(|name| name == LOCK);
        ensure!(is_ours, "{} exists and is not a work folder of latentq; move it away", root.display());
        let lock = Some(lock(&root.join(LOCK), shared)?);
        // A run was killed between moving the earlier output aside and putting its own in place.
        if root.join("old").exists() && !target.exists() {
            fs::rename(root.join("old"), &target)?;
        }
        folders.insert(root.clone(), names.len() > 1);
        Ok(Self { root, target, lock, shared })
    }

    /// Starts afresh, with an empty folder for the output.
    pub fn new(target: &Path) -> Result<Self> {
        let staging = Self::open(target, false)?;
        staging.clear()?;
        fs::create_dir(staging.folder())?;
        Ok(staging)
    }

    pub fn clear(&self) -> Result<()> {
        self.keep(false);
        empty_but_for_lock(&self.root)
    }

    /// Says whether the work folder is to outlive a run that does not finish. None may give up a shared one.
    pub fn keep(&self, is_kept: bool) {
        open_folders().insert(self.root.clone(), is_kept || self.shared);
    }

    pub fn is_kept(&self) -> bool {
        open_folders().get(&self.root) == Some(&true)
    }

    /// The work folder.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Where the output is made.
    pub fn folder(&self) -> PathBuf {
        self.root.join("new")
    }

    /// Makes the output a file, to be written where the folder was.
    pub fn file(&self) -> Result<PathBuf> {
        if self.folder().is_dir() {
            remove(&self.folder())?;
        }
        Ok(self.folder())
    }

    pub fn publish(&self) -> Result<()> {
        let (old, cannot) = (self.root.join("old"), || format!("cannot move the output to {}", self.target.display()));
        // Not every system can sync a folder.
        let sync = |folder: &Path| drop(File::open(folder).and_then(|folder| folder.sync_all()));
        sync(&self.folder());
        remove(&old)?;
        let mut folders = open_folders();
        if self.target.exists() {
            fs::rename(&self.target, &old).with_context(cannot)?;
        }
        fs::rename(self.folder(), &self.target)
            .inspect_err(|_| drop(fs::rename(&old, &self.target)))
            .with_context(cannot)?;
        sync(&parent_of(&self.target)?);
        folders.insert(self.root.clone(), false);
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let mut folders = open_folders();
        if folders.remove(&self.root) == Some(false) && remove_work_folder(&self.root).is_err() {
            // NFS and Windows keep a folder for as long as a file in it is open.
            self.lock = None;
            let _ = remove(&self.root);
        }
    }
}
