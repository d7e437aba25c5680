//! The checkpoint being converted, with the record that came with it.

use std::path::Path;

use anyhow::{Context, Result, bail};
use latentq_checkpoint::manifest::{Canary, Manifest};
use latentq_model::Inventory;
use tempfile::TempDir;

use crate::Subject;

pub struct Source {
    pub subject: Subject,
    /// That of a folder that latentq wrote.
    pub manifest: Option<Manifest>,
    /// The side files of a GGUF file.
    unpacked: Option<TempDir>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let manifest = path.join(Manifest::NAME).is_file().then(|| Manifest::read(path)).transpose()?;
        let subject = Subject::open(path)?;
        let unpacked = subject.inventory().checkpoint.gguf().map(latentq_text::unpack_side_files).transpose()?;
        Ok(Self { subject, manifest, unpacked })
    }

    pub fn inventory(&self) -> &Inventory {
        self.subject.inventory()
    }

    /// The folder that has its tokenizer.
    pub fn side_folder(&self) -> &Path {
        self.unpacked.as_ref().map_or(&self.inventory().checkpoint.folder, TempDir::path)
    }

    pub fn canary(&self) -> Result<Vec<Canary>> {
        match self.inventory().checkpoint.gguf() {
            Some(file) => file.canary(),
            None => Ok(self.manifest.iter().flat_map(|manifest| manifest.canary.clone()).collect()),
        }
    }

    /// Fails if it differs from its hashes, so that damage never gets fresh ones.
    pub fn verify(&self) -> Result<()> {
        let checkpoint = &self.inventory().checkpoint;
        if let Some(problem) =
            checkpoint.gguf().and_then(|file| file.hash_problems(|| checkpoint.release_pages()).pop())
        {
            bail!(problem);
        }
        let problem = self.manifest.as_ref().and_then(|manifest| manifest.hashes.problems(checkpoint).pop());
        problem.map_or(Ok(()), |problem| Err(anyhow::anyhow!(problem))).with_context(|| {
            format!("{} has changed (if on purpose, remove its {})", checkpoint.folder.display(), Manifest::NAME)
        })
    }
}
