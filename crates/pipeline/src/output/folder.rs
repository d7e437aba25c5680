//! Turns a plan into a packed folder.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use latentq_checkpoint::manifest::{Hashes, Manifest};
use latentq_checkpoint::{
    ConfigFile, DEFAULT_SHARD_BYTES, Places, ShardPlan, Tensor, Writer, input_scale_tensor, packed_specs,
};
use latentq_export::Scheme;
use latentq_export::compressed_tensors::quantization_config;
use latentq_model::{Inventory, Unit};
use rayon::prelude::*;

use super::{Container, audit, changed, has_input_scale};
use crate::solver::UnitFormat;
use crate::{Events, Recipe, Score, card};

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
    if let Some(note) = writer.copy_side_files(checkpoint)? {
        events.note(note);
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
