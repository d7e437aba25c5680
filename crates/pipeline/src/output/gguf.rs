//! Turns a plan into a GGUF file.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use latentq_checkpoint::gguf::CANARY;
use latentq_checkpoint::manifest::{Hashes, Manifest};
use latentq_checkpoint::{Matrix, Places, Tensor};
use latentq_codec::Format;
use latentq_codec::ggml::BlockType;
use latentq_export::gguf::{Blueprint, Output, TokenizerKeys};
use latentq_model::{Inventory, Linear, Unit};
use rayon::prelude::*;

use super::{Container, audit, changed};
use crate::conversion::gguf::{choose, dropped, write_matrix};
use crate::solver::UnitFormat;
use crate::{Recipe, Subject};

/// The header is laid out before the canary is known, so it keeps this many bytes of JSON's white space for it.
const CANARY_ROOM: usize = 4096;

/// A model's GGUF file, apart from its types.
pub struct GgufLayout<'a> {
    inventory: &'a Inventory,
    blueprint: Blueprint<'a>,
    keys: TokenizerKeys,
    /// The slot of each of the first expert's matrices, by its module.
    slots: HashMap<&'a str, usize>,
    /// The type of each slot while no format is chosen for it.
    kept: Vec<BlockType>,
    /// What the file lacks of the source.
    pub warnings: Vec<String>,
}

fn block_type(format: Format) -> BlockType {
    BlockType::of_format(format).expect("the planner takes only formats that GGUF has")
}

impl<'a> GgufLayout<'a> {
    pub fn new(subject: &'a Subject, recipe: &Recipe) -> Result<Self> {
        let (model, inventory) = (subject.known()?, subject.inventory());
        ensure!(recipe.shard_size.is_none(), "GGUF is one file; leave out --shard-size");
        ensure!(!recipe.rounds_activations(), "llama.cpp takes no scales for activations; leave out --activations");
        let (blueprint, mut keys) = (Blueprint::new(model)?, TokenizerKeys::read(model)?);
        if recipe.is_calibrated() {
            keys.keys.insert(CANARY.into(), format!("{:CANARY_ROOM$}", "[]").into());
        }
        let (mut warnings, unused) = (keys.caveats.clone(), dropped(model));
        warnings
            .extend(unused.first().map(|first| format!("GGUF leaves out {} tensors, such as `{first}`", unused.len())));
        let slots = blueprint.slots.iter().zip(0..).map(|(slot, at)| (slot.matrices[0].module.as_str(), at)).collect();
        let kept = blueprint.slots.iter().map(|slot| choose(slot, false).0).collect();
        Ok(Self { inventory, blueprint, keys, slots, kept, warnings })
    }

    fn slots_of(&self, linear: &Linear) -> impl Iterator<Item = usize> {
        linear.parts_of(0..1).iter().map(|matrix| self.slots[matrix.module.as_str()])
    }

    /// Why a projection cannot have this format, if it cannot.
    fn objection(&self, linear: &Linear, format: Format) -> Option<&'static str> {
        let Some(kind) = BlockType::of_format(format) else { return Some("GGUF has no such type") };
        self.slots_of(linear).find_map(|slot| self.blueprint.slots[slot].objection(kind))
    }

    /// What a projection gets when this format is wanted: that or its fallback. An error says why it gets neither.
    pub fn fit(&self, linear: &Linear, format: Format) -> Result<Format, &'static str> {
        match (self.objection(linear, format), format.fallback()) {
            (None, _) => Ok(format),
            (Some(_), Some(fallback)) => self.fit(linear, fallback),
            (Some(reason), None) => Err(reason),
        }
    }

    /// The type of a unit that is not rounded.
    pub fn kept_type(&self, unit: &Unit) -> BlockType {
        self.kept[self.slots[unit.first().module.as_str()]]
    }

    /// The size of a unit's tensors.
    pub fn unit_bytes(&self, unit: &Unit, format: Option<UnitFormat>) -> u64 {
        let kinds =
            format.map_or([None; 2], |format| [format.first, format.last].map(|format| Some(block_type(format))));
        let slots = unit
            .linears()
            .into_iter()
            .zip(kinds)
            .flat_map(|(linear, kind)| self.slots_of(linear).map(move |at| (at, kind)));
        let bytes = |(at, kind): (usize, Option<BlockType>)| {
            let matrices = &self.blueprint.slots[at].matrices;
            kind.unwrap_or(self.kept[at]).bytes(matrices.len() * matrices[0].size()) as u64
        };
        slots.map(bytes).sum()
    }

    /// The type of each slot that the plan rounds.
    fn rounded(&self, formats: &[Option<UnitFormat>]) -> HashMap<usize, BlockType> {
        let linears = changed(self.inventory, formats).flat_map(|(unit, format)| format.of(unit));
        linears.flat_map(|(linear, format)| self.slots_of(linear).map(move |slot| (slot, block_type(format)))).collect()
    }

    fn kinds(&self, formats: &[Option<UnitFormat>]) -> Vec<BlockType> {
        let rounded = self.rounded(formats);
        self.kept.iter().enumerate().map(|(slot, kept)| *rounded.get(&slot).unwrap_or(kept)).collect()
    }

    /// The exact size of the file.
    pub fn bytes(&self, formats: &[Option<UnitFormat>]) -> Result<u64> {
        Output::bytes(&self.blueprint, &self.kinds(formats), self.keys.keys.clone())
    }

    pub fn create(&self, path: &Path, formats: &[Option<UnitFormat>]) -> Result<GgufFile<'_>> {
        let (output, rounded) = (
            Output::create(path, &self.blueprint, &self.kinds(formats), self.keys.keys.clone())?,
            self.rounded(formats),
        );
        let slots = self.blueprint.slots.iter().zip(&self.kept).enumerate().filter(|(at, _)| !rounded.contains_key(at));
        let kept = slots.map(|(_, (slot, &kind))| (&slot.matrices[..], kind)).collect();
        Ok(GgufFile { inventory: self.inventory, output, kept })
    }
}

/// A GGUF file in the making.
pub struct GgufFile<'a> {
    inventory: &'a Inventory,
    output: Output,
    /// The matrices and the type of each slot that is not rounded.
    kept: Vec<(&'a [&'a Matrix], BlockType)>,
}

impl Container for GgufFile<'_> {
    fn write(&self, tensor: &Tensor) -> Result<()> {
        self.output.write_named(tensor.name(), &tensor.bytes)
    }

    fn places(&self) -> &dyn Places {
        self.output.places()
    }

    fn copy_and_audit(&self, stop: &AtomicBool) -> Result<()> {
        audit(self.inventory, stop, |_| Ok(()))?;
        for &(matrices, kind) in self.kept.iter().take_while(|_| !stop.load(Ordering::Relaxed)) {
            matrices
                .par_iter()
                .find_map_first(|matrix| write_matrix(&self.output, matrix, kind).err())
                .map_or(Ok(()), Err)?;
            self.inventory.checkpoint.release_pages();
        }
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        self.output.sync()
    }

    fn close(&self) -> Result<Hashes> {
        self.output.finish().map(|()| Hashes::default())
    }

    fn seal(&self, manifest: Manifest, _: Option<crate::Score>) -> Result<()> {
        if manifest.canary.is_empty() {
            return Ok(());
        }
        self.output.amend(CANARY, &format!("{:CANARY_ROOM$}", serde_json::to_string(&manifest.canary)?))
    }
}
