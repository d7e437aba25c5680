//! A checkpoint of any family.

use std::path::Path;

use anyhow::Result;
use latentq_checkpoint::Checkpoint;
use latentq_export::{Engine, Verdict};
use latentq_model::{FAMILIES, Inventory, Model};

/// A checkpoint that can be run or, if its family is unknown, only listed.
pub enum Subject {
    /// Its family is known.
    Known(Box<Model>),
    /// It is not.
    Unknown(Box<Inventory>),
}

impl Subject {
    /// Opens a folder or a GGUF file, reading headers only.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::describe(Checkpoint::open(folder)?)
    }

    /// Gives a checkpoint's tensors their roles.
    pub fn describe(checkpoint: Checkpoint) -> Result<Self> {
        Ok(match Model::knows(&checkpoint) {
            true => Self::Known(Box::new(Model::describe(checkpoint)?)),
            false => Self::Unknown(Box::new(Inventory::of_unknown_family(checkpoint)?)),
        })
    }

    /// Its tensors and their roles.
    pub fn inventory(&self) -> &Inventory {
        match self {
            Self::Known(model) => &model.inventory,
            Self::Unknown(inventory) => inventory,
        }
    }

    /// Which engines load it and with what command, and which refuse or misread it.
    ///
    /// Commands name it as `path`, and split it across `ranks` GPUs.
    pub fn verdicts(&self, path: &Path, ranks: usize) -> Result<Vec<Verdict>> {
        Engine::SERVERS.into_iter().map(|engine| engine.judge(self.inventory(), self.model(), path, ranks)).collect()
    }

    /// The model, or an error that names the known families.
    pub(crate) fn known(&self) -> Result<&Model> {
        self.model().ok_or_else(|| {
            let problem = format!("unknown architecture; the known ones are {}", FAMILIES.join(", "));
            self.inventory().checkpoint.config.root().error("model_type", problem)
        })
    }

    /// The model, if it can be run.
    pub fn model(&self) -> Option<&Model> {
        if let Self::Known(model) = self { Some(model) } else { None }
    }
}
