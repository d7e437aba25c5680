//! The checkpoint being converted, with the record that came with it.

use std::path::Path;

use anyhow::Result;
use latentq_checkpoint::manifest::{Canary, Manifest};
use latentq_model::Inventory;

use crate::Subject;

pub struct Source {
    pub subject: Subject,
    /// That of a folder that latentq wrote.
    pub manifest: Option<Manifest>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { manifest: Manifest::find(path)?, subject: Subject::open(path)? })
    }

    pub fn inventory(&self) -> &Inventory {
        self.subject.inventory()
    }

    pub fn canary(&self) -> Result<Vec<Canary>> {
        match self.inventory().checkpoint.gguf() {
            Some(file) => file.canary(),
            None => Ok(self.manifest.iter().flat_map(|manifest| manifest.canary.clone()).collect()),
        }
    }
}
