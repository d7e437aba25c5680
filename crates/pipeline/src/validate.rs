//! Checks a folder from its files alone.

use std::path::Path;

use anyhow::{Result, ensure};
use latentq_checkpoint::manifest::{Hashes, Manifest};
use latentq_checkpoint::{Checkpoint, Matrix};
use latentq_compute::Precision;
use latentq_export::compressed_tensors;
use latentq_model::{Inventory, Role};
use rayon::prelude::*;
use serde::Serialize;

use crate::{DeviceOptions, Events, Subject, canary};

/// The verdict on a folder.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Validation {
    /// Whether there are no problems.
    pub ok: bool,
    /// What is wrong.
    pub problems: Vec<String>,
    /// Which checks ran.
    pub checked: Vec<&'static str>,
}

impl Validation {
    fn record<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.problems.push(format!("{error:#}"))).ok()
    }

    /// Everything but the canary. The subject is there if the folder has the structure of its family.
    pub(crate) fn of_files(folder: &Path, hashes: Option<&Hashes>) -> (Self, Option<Subject>) {
        let mut validation = Self { checked: vec!["structure"], ..Self::default() };
        let subject = validation.record(Checkpoint::open(folder)).and_then(|checkpoint| {
            if let Some(hashes) = hashes {
                validation.checked.push("hashes");
                validation.problems.extend(hashes.problems(&checkpoint));
            }
            validation.record(Subject::describe(checkpoint))
        });
        if let Some(inventory) = subject.as_ref().map(Subject::inventory) {
            validation.checked.extend(["config", "numbers"]);
            let disagreements = validation.record(compressed_tensors::disagreements(inventory));
            validation.problems.extend(disagreements.into_iter().flatten().chain(bad_numbers(inventory)));
        }
        validation.ok = validation.problems.is_empty();
        (validation, subject)
    }
}

fn bad_numbers(inventory: &Inventory) -> Vec<String> {
    let small: Vec<_> =
        inventory.checkpoint.tensors().filter(|tensor| inventory.role_of(tensor) == Role::Small).collect();
    let check = |matrix: &Matrix| matrix.stored().and_then(|_| matrix.input_divisor()).err();
    let in_units = inventory
        .units
        .par_iter()
        .filter_map(|unit| unit.matrices().collect::<Vec<_>>().into_par_iter().find_map_first(check));
    in_units
        .chain(small.into_par_iter().filter_map(|tensor| tensor.check_finite().err()))
        .map(|error| format!("{error:#}"))
        .collect()
}

/// Checks structure, hashes, config and numbers, and replays the canary. An error means that it could not check.
pub fn validate(folder: &Path, compute: &DeviceOptions, events: Events) -> Result<Validation> {
    ensure!(folder.is_dir(), "{} is not a folder", folder.display());
    let manifest = Manifest::read(folder);
    events.start("Checking the files", 1);
    let (mut validation, subject) =
        Validation::of_files(folder, manifest.as_ref().ok().map(|manifest| &manifest.hashes));
    let canaries = validation.record(manifest).map(|manifest| manifest.canary).unwrap_or_default();
    if let Some(model) =
        subject.as_ref().and_then(Subject::model).filter(|_| validation.problems.is_empty() && !canaries.is_empty())
    {
        let device = compute.open(Precision::Exact, events)?;
        validation.checked.push("canary");
        validation.problems.extend(canary::replay(model, &device, &canaries, events)?);
    }
    validation.ok = validation.problems.is_empty();
    Ok(validation)
}
