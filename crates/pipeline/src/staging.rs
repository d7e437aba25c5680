//! Outputs appear whole or not at all: they are made beside their place, and renamed into it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use latentq_checkpoint::manifest::Manifest;
use tempfile::{Builder, TempDir};

fn parent_of(path: &Path) -> Result<PathBuf> {
    let absolute = std::path::absolute(path).with_context(|| format!("`{}` is not a path", path.display()))?;
    let parent = absolute.parent().with_context(|| format!("cannot write to {}", path.display()))?;
    fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))?;
    Ok(parent.into())
}

fn hidden_folder(beside: &Path) -> Result<TempDir> {
    let folder = Builder::new().prefix(".latentq-").tempdir_in(parent_of(beside)?);
    folder.with_context(|| format!("cannot write beside {}; check the permissions", beside.display()))
}

/// Replaces a file with `parts`, end to end, or leaves it as it was.
pub fn write_atomically(path: &Path, parts: &[&[u8]]) -> Result<()> {
    let write = || {
        let folder = hidden_folder(path)?;
        let mut file = File::create(folder.path().join("new"))?;
        parts.iter().try_for_each(|part| file.write_all(part))?;
        file.sync_all()?;
        anyhow::Ok(fs::rename(folder.path().join("new"), path)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// An output folder or file in the making. Dropping it removes all of it.
pub struct Staging {
    scratch: TempDir,
    target: PathBuf,
}

impl Staging {
    fn check_apart(target: &Path, source: &Path) -> Result<()> {
        let (absolute, source) =
            (std::path::absolute(target).context("the output needs a name")?, source.canonicalize()?);
        let existing = absolute.ancestors().find_map(|ancestor| ancestor.canonicalize().ok()).unwrap_or_default();
        let overlaps = existing.starts_with(&source) || (target.exists() && source.starts_with(&existing));
        ensure!(!overlaps, "{} overlaps the source {}; write somewhere else", target.display(), source.display());
        Ok(())
    }

    /// Refuses a place for a GGUF file that holds anything but, under `force`, another.
    pub fn check_gguf(target: &Path, source: &Path, force: bool) -> Result<()> {
        if target.exists() {
            Self::check_apart(target, source)?;
            let mut magic = [0; 4];
            let is_gguf = target.is_file() && File::open(target)?.read_exact(&mut magic).is_ok() && magic == *b"GGUF";
            ensure!(is_gguf, "{} exists and is not a GGUF file; name a new file", target.display());
            ensure!(force, "{} exists; pass --force to replace it", target.display());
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

    pub fn new(target: &Path) -> Result<Self> {
        let target = target.canonicalize().unwrap_or_else(|_| target.into());
        let staging = Self { scratch: hidden_folder(&target)?, target };
        fs::create_dir(staging.folder())?;
        Ok(staging)
    }

    pub fn folder(&self) -> PathBuf {
        self.scratch.path().join("new")
    }

    /// Makes the output a file, to be written where the folder was.
    pub fn file(&self) -> Result<PathBuf> {
        fs::remove_dir(self.folder())?;
        Ok(self.folder())
    }

    pub fn publish(self) -> Result<()> {
        let (old, cannot) =
            (self.scratch.path().join("old"), || format!("cannot move the output to {}", self.target.display()));
        if self.target.exists() {
            fs::rename(&self.target, &old).with_context(cannot)?;
        }
        fs::rename(self.folder(), &self.target)
            .inspect_err(|_| drop(fs::rename(&old, &self.target)))
            .with_context(cannot)?;
        // Not every system can sync a folder.
        let _ = File::open(parent_of(&self.target)?).and_then(|parent| parent.sync_all());
        Ok(())
    }
}
