//! Where rounded units go, with everything else copied beside them: a packed folder, or a GGUF file.

mod destination;
mod folder;
mod gguf;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use latentq_checkpoint::manifest::{Hashes, Manifest};
use latentq_checkpoint::{Places, Tensor, in_steps};
use latentq_codec::Format;
use latentq_model::{Inventory, Unit};
use rayon::prelude::*;

pub use self::destination::Destination;
use crate::solver::UnitFormat;
use crate::{Recipe, Score};

/// An output in the making, in which every tensor has its place. It is filled in any order and from any thread.
pub trait Container: Sync {
    /// Puts a tensor in its place.
    fn write(&self, tensor: &Tensor) -> Result<()>;

    /// Those places, some of which an earlier run may have filled.
    fn places(&self) -> &dyn Places;

    /// Writes all that the plan does not round, and [`audit`]s the source, unless it is told to stop.
    fn copy_and_audit(&self, stop: &AtomicBool) -> Result<()>;

    /// Waits until what was written so far is on the disk.
    fn sync(&self) -> Result<()>;

    /// Makes it readable, and gives the hashes that it does not hold itself. It fails if a tensor is missing.
    fn close(&self) -> Result<Hashes>;

    /// Completes it with what it has room for of the manifest and the score.
    fn seal(&self, manifest: Manifest, score: Option<Score>) -> Result<()>;
}

/// The units that a plan changes, and their formats.
pub fn changed<'a>(
    inventory: &'a Inventory,
    formats: &'a [Option<UnitFormat>],
) -> impl Iterator<Item = (&'a Unit, UnitFormat)> {
    inventory.units.iter().zip(formats).filter_map(|(unit, format)| Some((unit, (*format)?)))
}

/// Whether a unit in this format gets a scale for its inputs.
pub fn has_input_scale(unit: &Unit, format: UnitFormat, recipe: &Recipe) -> bool {
    format.first == Format::Nvfp4 && recipe.rounds_activations() && unit.learns_from_text()
}

/// Checks and hashes the whole source, so that a NaN deep in it stops the run early. `then` gets each sound tensor.
pub fn audit(inventory: &Inventory, stop: &AtomicBool, then: impl Fn(&Tensor) -> Result<()>) -> Result<()> {
    for step in in_steps(inventory.checkpoint.tensors()).take_while(|_| !stop.load(Ordering::Relaxed)) {
        let audit = |tensor: &&Arc<Tensor>| {
            tensor.digest();
            inventory.check_finite(tensor).err()
        };
        step.par_iter().find_map_first(audit).map_or(Ok(()), Err)?;
        step.into_iter().try_for_each(|tensor| then(tensor))?;
        inventory.checkpoint.release_pages();
    }
    // Damage must never get fresh hashes.
    if stop.load(Ordering::Relaxed) { Ok(()) } else { inventory.checkpoint.verify().map(drop) }
}
