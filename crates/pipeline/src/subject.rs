//! A checkpoint of any family.

use std::path::Path;

use anyhow::Result;
use latentq_checkpoint::Checkpoint;
use latentq_model::{Inventory, Model};

/// A checkpoint that can be run or, if its family is unknown, only listed.
pub enum Subject {
    /// Its family is known.
    Known(Box<Model>),
    /// It is not.
    Unknown(Box<Inventory>),
}

impl Subject {
    /// Opens a folder, reading headers only.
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

    /// The model, if it can be run.
    pub fn model(&self) -> Option<&Model> {
        if let Self::Known(model) = self { Some(model) } else { None }
    }
}
