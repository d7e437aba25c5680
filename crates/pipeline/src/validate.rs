//! Checks a folder or a GGUF file from its files alone.

use std::path::Path;

use anyhow::{Result, ensure};
use latentq_checkpoint::manifest::{Hashes, Manifest};
use latentq_checkpoint::{Checkpoint, Matrix};
use latentq_compute::Precision;
use latentq_export::{Engine, Verdict, disagreements};
use latentq_model::{Inventory, Role};
use rayon::prelude::*;
use serde::Serialize;

use crate::forward::canary;
use crate::{DeviceOptions, Events, Subject};

/// The verdict on a folder.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Validation {
    /// Whether there are no problems.
    pub ok: bool,
    /// What is wrong.
    pub problems: Vec<String>,
    /// Which checks ran.
    pub checked: Vec<&'static str>,
    /// What the engine that was asked about makes of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engine: Option<Verdict>,
}

impl Validation {
    fn record<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.problems.push(format!("{error:#}"))).ok()
    }

    /// Structure, hashes and numbers. The subject is there if the files have the structure of their family.
    fn of_weights(path: &Path, hashes: Option<&Hashes>) -> (Self, Option<Subject>) {
        let mut validation = Self { checked: vec!["structure"], ..Self::default() };
        let subject = validation.record(Checkpoint::open(path)).and_then(|checkpoint| {
            if let Some(problems) = checkpoint.hash_problems(hashes) {
                validation.checked.push("hashes");
                validation.problems.extend(problems);
            }
            validation.record(Subject::describe(checkpoint))
        });
        if let Some(subject) = &subject {
            validation.checked.extend(["config", "numbers"]);
            validation.problems.extend(bad_numbers(subject.inventory()));
        }
        (validation, subject)
    }

    /// Everything but the canary.
    pub(crate) fn of_files(folder: &Path, hashes: Option<&Hashes>) -> (Self, Option<Subject>) {
        let (mut validation, subject) = Self::of_weights(folder, hashes);
        subject.iter().for_each(|subject| validation.check_config(subject));
        validation.ok = validation.problems.is_empty();
        (validation, subject)
    }

    fn check_config(&mut self, subject: &Subject) {
        let found = self.record(disagreements(subject.inventory()));
        self.problems.extend(found.into_iter().flatten());
    }
}

fn bad_numbers(inventory: &Inventory) -> Vec<String> {
    let small: Vec<_> =
        inventory.checkpoint.tensors().filter(|tensor| inventory.role_of(tensor) == Role::Small).collect();
    let check = |matrix: &Matrix| matrix.weights().and_then(|_| matrix.input_divisor()).err();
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
    check(folder, None, compute, events)
}

/// The same under an engine's load rules, on `ranks` GPUs. A folder that has no manifest has no hashes to check.
pub fn validate_for(
    folder: &Path,
    engine: Engine,
    ranks: usize,
    compute: &DeviceOptions,
    events: Events,
) -> Result<Validation> {
    check(folder, Some((engine, ranks)), compute, events)
}

fn check(path: &Path, engine: Option<(Engine, usize)>, compute: &DeviceOptions, events: Events) -> Result<Validation> {
    ensure!(path.exists(), "{} is not a folder or a GGUF file", path.display());
    compute.apply()?;
    let has_manifest = path.is_dir() && (engine.is_none() || path.join(Manifest::NAME).exists());
    let manifest = has_manifest.then(|| {
        let remedy = "if another tool wrote this folder, check it with --engine";
        ensure!(path.join(Manifest::NAME).exists(), "{} has no {}; {remedy}", path.display(), Manifest::NAME);
        Manifest::read(path)
    });
    events.start("Checking the files", 1);
    let hashes = manifest.as_ref().and_then(|manifest| Some(&manifest.as_ref().ok()?.hashes));
    let (mut validation, subject) = Validation::of_weights(path, hashes);
    let mut canaries = manifest.and_then(|manifest| validation.record(manifest)).map(|manifest| manifest.canary);
    if let Some(subject) = &subject {
        // Anyone else's config has only to suit the engine.
        if has_manifest && path.join(Manifest::NAME).exists() {
            validation.check_config(subject);
        }
        let in_gguf = subject.inventory().checkpoint.gguf().and_then(|file| validation.record(file.canary()));
        canaries = canaries.or(in_gguf).filter(|canaries| validation.problems.is_empty() && !canaries.is_empty());
        if let Some((model, canaries)) = subject.model().zip(canaries) {
            let device = compute.open(Precision::Exact, events)?;
            validation.checked.push("canary");
            validation.problems.extend(canary::replay(model, &device, &canaries, events)?);
        }
        if let Some((engine, ranks)) = engine {
            validation.checked.push("load rules");
            validation.engine = validation.record(engine.judge(subject.inventory(), subject.model(), path, ranks));
            let problems = validation.engine.iter().flat_map(|verdict| &verdict.problems);
            let problems: Vec<_> = problems.filter(|problem| !validation.problems.contains(problem)).cloned().collect();
            validation.problems.extend(problems);
        }
    }
    validation.ok = validation.problems.is_empty();
    Ok(validation)
}
