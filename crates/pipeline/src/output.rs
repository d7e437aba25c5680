//! Turns a plan into files: rounded units as they are solved, and everything else copied beside them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow};
use latentq_checkpoint::manifest::{Hashes, Manifest};
use latentq_checkpoint::{
    ConfigFile, DEFAULT_SHARD_BYTES, Places, ShardPlan, Tensor, Writer, in_steps, input_scale_tensor, packed_specs,
    side_files,
};
use latentq_codec::Format;
use latentq_export::compressed_tensors::{Scheme, quantization_config};
use latentq_model::{Inventory, Role, Unit};
use rayon::prelude::*;

use crate::plan::UnitFormat;
use crate::work::{Receipt, Rounded, Work};
use crate::{Events, Recipe, Score, card, memory};

/// What an output is sent. One unit's tensors all come before its end, and before any of the next unit's.
pub enum Parcel {
    Tensors(Vec<Tensor>),
    End(Rounded),
}

/// Takes parcels, from any thread.
pub type Sink<'a> = &'a (dyn Fn(Parcel) -> Result<()> + Sync);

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
    format.first == Format::Nvfp4 && recipe.rounds_activations() && crate::solver::Solver::learns_from_text(unit)
}

/// The source's tensors that no changed unit replaces.
fn copied<'a>(
    inventory: &'a Inventory,
    formats: &[Option<UnitFormat>],
) -> impl Iterator<Item = &'a Arc<Tensor>> + use<'a> {
    let replaced =
        changed(inventory, formats).flat_map(|(unit, _)| unit.matrices()).flat_map(|matrix| matrix.tensors());
    let replaced: HashSet<_> = replaced.map(Arc::as_ptr).collect();
    inventory.checkpoint.tensors().filter(move |tensor| !replaced.contains(&Arc::as_ptr(tensor)))
}

/// Copied tensors by name, so that the source's sharding does not matter, then rounded ones as they are solved.
pub fn shard_plan(inventory: &Inventory, formats: &[Option<UnitFormat>], recipe: &Recipe) -> ShardPlan {
    let (mut specs, model): (Vec<_>, _) =
        (copied(inventory, formats).map(|tensor| tensor.spec.clone()).collect(), inventory.scalar());
    specs.par_sort_unstable_by(|a, b| a.name.cmp(&b.name));
    for (unit, format) in changed(inventory, formats) {
        for matrix in unit.matrices() {
            specs.extend(packed_specs(matrix, format.first.layout(matrix.columns, model)));
            specs.extend(has_input_scale(unit, format, recipe).then(|| input_scale_tensor(&matrix.module, 1.0).spec));
        }
    }
    ShardPlan::new(specs, recipe.shard_size.map_or(DEFAULT_SHARD_BYTES, |size| size.0))
}

/// Checks and hashes the whole source, so that a NaN deep in it stops the run early. `then` gets each sound tensor.
pub fn audit(inventory: &Inventory, stop: &AtomicBool, then: impl Fn(&Tensor) -> Result<()>) -> Result<()> {
    for step in in_steps(inventory.checkpoint.tensors()).take_while(|_| !stop.load(Ordering::Relaxed)) {
        let audit = |tensor: &&Arc<Tensor>| {
            tensor.digest();
            if inventory.role_of(tensor) == Role::Other { None } else { tensor.check_finite().err() }
        };
        step.par_iter().find_map_first(audit).map_or(Ok(()), Err)?;
        step.into_iter().try_for_each(|tensor| then(tensor))?;
        inventory.checkpoint.release_pages();
    }
    Ok(())
}

fn write_side_files(
    inventory: &Inventory,
    formats: &[Option<UnitFormat>],
    recipe: &Recipe,
    writer: &mut Writer,
    events: Events,
) -> Result<()> {
    let scheme = |(unit, format): (&Unit, &Option<UnitFormat>)| match *format {
        Some(format) => Some(Scheme::new(
            format.first.layout(unit.first().columns, inventory.scalar()),
            has_input_scale(unit, format, recipe),
        )),
        None => Scheme::of(unit.first()),
    };
    let (checkpoint, schemes) =
        (&inventory.checkpoint, inventory.units.iter().zip(formats).map(scheme).collect::<Vec<_>>());
    writer.write_file(
        ConfigFile::NAME,
        checkpoint.config.with_quantization(Some(quantization_config(inventory, &schemes)))?.as_bytes(),
    )?;
    let (taken, left) = side_files(checkpoint)?;
    for name in taken {
        writer.copy_file(&name, &checkpoint.folder.join(&name))?;
    }
    if !left.is_empty() {
        events
            .note(format!("Not copied, as other forms of the weights or links out of the model: {}", left.join(", ")));
    }
    Ok(())
}

/// A packed folder in the making. Each of its units has one format.
pub struct Folder<'a> {
    inventory: &'a Inventory,
    formats: &'a [Option<UnitFormat>],
    path: PathBuf,
    writer: Writer,
}

impl<'a> Folder<'a> {
    pub fn create(
        inventory: &'a Inventory,
        formats: &'a [Option<UnitFormat>],
        recipe: &Recipe,
        path: &Path,
        events: Events,
    ) -> Result<Self> {
        fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))?;
        let mut writer = Writer::create(path, shard_plan(inventory, formats, recipe))?;
        write_side_files(inventory, formats, recipe, &mut writer, events)?;
        Ok(Self { inventory, formats, path: path.into(), writer })
    }
}

impl Container for Folder<'_> {
    fn write(&self, tensor: &Tensor) -> Result<()> {
        self.writer.write(tensor)
    }

    fn places(&self) -> &dyn Places {
        &self.writer
    }

    fn copy_and_audit(&self, stop: &AtomicBool) -> Result<()> {
        let kept: HashSet<_> = copied(self.inventory, self.formats).map(|tensor| tensor.name()).collect();
        audit(self.inventory, stop, |tensor| if kept.contains(tensor.name()) { self.write(tensor) } else { Ok(()) })
    }

    fn sync(&self) -> Result<()> {
        self.writer.sync()
    }

    fn close(&self) -> Result<Hashes> {
        self.writer.finish()
    }

    fn seal(&self, mut manifest: Manifest, score: Option<Score>) -> Result<()> {
        let body = card::of_quantization(&manifest, score);
        card::write(&self.path, &mut manifest, Some(&body))?;
        manifest.write(&self.path)
    }
}

/// Writes what arrives, and leaves a receipt for each unit.
fn drain(container: &dyn Container, work: &Work, parcels: Receiver<Parcel>) -> Result<()> {
    let mut stored = Vec::new();
    for parcel in parcels {
        match parcel {
            Parcel::Tensors(tensors) => {
                tensors.iter().try_for_each(|tensor| container.write(tensor))?;
                stored.extend(tensors.iter().map(|tensor| (tensor.name().to_owned(), tensor.bytes.len())));
            }
            Parcel::End(rounded) => {
                let mut receipt = Receipt { rounded, tensors: std::mem::take(&mut stored), hash: String::new() };
                receipt.hash = container.places().hash_of(&receipt.names()).expect("they were just written");
                work.record_written(&receipt)?;
            }
        }
    }
    Ok(())
}

/// Fills an output. Copying, writing and syncing each have a thread, so that they overlap with `solve` and `verify`.
pub fn write<T>(
    container: &dyn Container,
    work: &Work,
    solve: impl FnOnce(Sink) -> Result<()>,
    verify: impl FnOnce(Hashes) -> Result<T>,
) -> Result<T> {
    // A parcel takes up to about a tenth of a GiB.
    let (stop, waiting) = (&AtomicBool::new(false), (memory::cap() >> 30).min(16) as usize);
    let stopping = |result: Result<()>| result.inspect_err(|_| stop.store(true, Ordering::Relaxed));
    thread::scope(|scope| {
        let ((sender, parcels), (working, ticks)) = (mpsc::sync_channel(waiting), mpsc::channel::<()>());
        let copier = scope.spawn(|| stopping(container.copy_and_audit(stop)));
        let drain = scope.spawn(move || stopping(drain(container, work, parcels)));
        let syncer = scope.spawn(move || {
            while ticks.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
                stopping(container.sync())?;
            }
            container.sync()
        });
        let solved = solve(&|parcel| {
            sender.send(parcel).ok().filter(|()| !stop.load(Ordering::Relaxed)).ok_or_else(|| anyhow!("stopped"))
        });
        stop.fetch_or(solved.is_err(), Ordering::Relaxed);
        drop(sender);
        let finish = |thread: thread::ScopedJoinHandle<Result<()>>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        let closed = finish(copier).and(finish(drain)).and(solved).and_then(|()| container.close());
        drop(working);
        let verified = closed.and_then(verify);
        finish(syncer).and(verified)
    })
}
