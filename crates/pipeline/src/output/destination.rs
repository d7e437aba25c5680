//! The kind of output that a target loads: a packed folder, or one GGUF file.

use std::path::Path;

use anyhow::{Result, ensure};
use latentq_checkpoint::Tensor;
use latentq_export::Engine;
use latentq_model::{Inventory, Role};

use super::Container;
use super::folder::{Folder, shard_plan};
use super::gguf::GgufLayout;
use crate::host::staging::Staging;
use crate::solver::{Piece, UnitFormat};
use crate::{Events, Recipe, Subject, inspect};

/// What is known of an output before there is a plan.
pub struct Destination<'a> {
    pub inventory: &'a Inventory,
    pub recipe: &'a Recipe,
    /// None for a folder.
    pub gguf: Option<GgufLayout<'a>>,
}

impl<'a> Destination<'a> {
    /// Fails if the target cannot hold this model in any format.
    pub fn new(subject: &'a Subject, recipe: &'a Recipe) -> Result<Self> {
        let source = &subject.inventory().checkpoint;
        ensure!(
            source.gguf().is_none(),
            "{} is a GGUF file; `latentq convert` makes a folder of it",
            source.folder.display()
        );
        let gguf = (recipe.target == Some(Engine::LlamaCpp)).then(|| GgufLayout::new(subject, recipe)).transpose()?;
        Ok(Self { inventory: subject.inventory(), recipe, gguf })
    }

    /// Refuses a place that holds anything but, under `--force`, an earlier output.
    pub fn check(&self, target: &Path, source: &Path) -> Result<()> {
        let check = if self.gguf.is_some() { Staging::check_gguf } else { Staging::check };
        check(target, source, self.recipe.force)
    }

    /// Whether tensors that the text model does not use are copied, and not left out.
    pub fn carries_unused(&self) -> bool {
        self.gguf.is_none()
    }

    /// The parameters that the output has.
    pub fn parameters(&self) -> u64 {
        let shares = inspect::shares(self.inventory).into_iter();
        shares.filter(|share| self.carries_unused() || share.role != Role::Other).map(|share| share.parameters).sum()
    }

    /// The exact size of the weight files.
    pub fn bytes(&self, formats: &[Option<UnitFormat>]) -> Result<u64> {
        match &self.gguf {
            Some(gguf) => gguf.bytes(formats),
            None => Ok(shard_plan(self.inventory, formats, self.recipe).bytes()),
        }
    }

    /// The tensors that hold a piece here.
    pub fn tensors(&self, piece: Piece) -> Vec<Tensor> {
        if self.gguf.is_some() { piece.into_gguf_tensors() } else { piece.into_packed_tensors() }
    }

    /// Starts the output at [`Staging::folder`], or goes on with the one that is there.
    pub fn create<'b>(
        &'b self,
        staging: &Staging,
        formats: &'b [Option<UnitFormat>],
        events: Events,
    ) -> Result<Box<dyn Container + 'b>> {
        Ok(match &self.gguf {
            Some(gguf) => Box::new(gguf.create(&staging.file()?, formats)?),
            None => Box::new(Folder::create(self.inventory, formats, self.recipe, &staging.folder(), events)?),
        })
    }
}
