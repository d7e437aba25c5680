//! The main job: measure, plan, round, write, validate and score.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use latentq_checkpoint::Checkpoint;
use latentq_checkpoint::manifest::{Choice, Manifest};
use latentq_compute::{Device, Precision};
use latentq_export::Target;
use latentq_model::{Model, Resident, Role, Run, Stream};
use latentq_text::Windows;
use serde::Serialize;

use crate::destination::Destination;
use crate::evaluate::diverge;
use crate::output::{Container, Sink};
use crate::pass::{batches, run_all};
use crate::plan::{Plan, Planner};
use crate::sensitivity::{UnitCosts, predict};
use crate::staging::Staging;
use crate::text::{Sample, Texts};
use crate::{Events, Method, Recipe, Score, Sensitivity, Subject, Validation, canary, output, rounding};

/// How far under `--max-kl` each attempt aims. Every miss costs a whole run, so the last takes no chances.
const KL_MARGINS: [f64; 3] = [0.9, 0.8, 0.5];

/// What `quantize` did or, in a dry run, would do.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Outcome {
    /// The model's family.
    pub family: &'static str,
    /// The size of the output's weight files.
    pub bytes: u64,
    /// The size of the source's.
    pub source_bytes: u64,
    /// The output's bits for each parameter.
    pub bits: f64,
    /// The measured KL on held-out text, unless nothing was scored.
    pub kl: Option<f64>,
    /// The rest of that score.
    pub score: Option<Score>,
    /// The KL that sensitivity predicted for the plan.
    pub predicted_kl: Option<f64>,
    /// Whether the measured KL is above `--max-kl`.
    pub missed_max_kl: bool,
    /// Each unit's format, and the reason.
    pub plan: Vec<Choice>,
    /// What was measured of the units, if anything.
    pub sensitivity: Vec<UnitCosts>,
    /// Layers taken from an interrupted run.
    pub reused_layers: usize,
    /// Experts that no calibration token reached.
    pub unreached_experts: usize,
    /// Matrices that fell back to a plain scale search.
    pub failed_factorizations: usize,
    /// Tensors that the text model does not use, and that were copied as they are.
    pub carried_tensors: usize,
    /// What the target may not like about the plan.
    pub warnings: Vec<String>,
    /// Whether the output was written.
    pub written: bool,
}

/// What a calibrated run needs.
struct Bench<'a> {
    model: &'a Model,
    device: Device,
    texts: Texts,
}

/// Quantizes the checkpoint in `source` into `target`, a new folder or GGUF file.
pub fn quantize(source: &Path, target: &Path, recipe: &Recipe, events: Events) -> Result<Outcome> {
    let implied = target.extension().filter(|ending| ending.eq_ignore_ascii_case("gguf")).map(|_| Target::LlamaCpp);
    let recipe = &Recipe { target: recipe.target.or(implied), ..recipe.clone() };
    recipe.check()?;
    let checkpoint = Checkpoint::open(source)?;
    let subject = match recipe.is_calibrated() || recipe.rule.is_empty() {
        true => Subject::Known(Box::new(Model::describe(checkpoint)?)),
        false => Subject::describe(checkpoint)?,
    };
    let (inventory, destination) = (subject.inventory(), Destination::new(&subject, recipe)?);
    if !recipe.dry_run {
        destination.check(target, source)?;
    }
    let planner = Planner::new(&destination)?;
    let mut sensitivity = recipe.sensitivity.as_deref().map(|path| Sensitivity::read(path, inventory)).transpose()?;
    let unmeasured = if sensitivity.is_none() { planner.units_to_measure()? } else { Vec::new() };

    let model = subject.model().filter(|_| recipe.is_calibrated() && !(recipe.dry_run && unmeasured.is_empty()));
    let bench = model.map(|model| {
        let device = recipe.compute.open(Precision::Fast, events)?;
        let texts = Texts::read(model, &device, &recipe.data, &recipe.text, recipe.compute.seed.unwrap_or(0), events)?;
        anyhow::Ok(Bench { model, device, texts })
    });
    let bench = bench.transpose()?;
    if let Some(Bench { model, device, texts }) = bench.as_ref().filter(|_| !unmeasured.is_empty()) {
        let sample = Sample::new(model, device, &texts.calibration, None);
        sensitivity =
            Some(predict(model, device, &sample, Method::Calibrated, &unmeasured, &planner.formats(), events)?);
    }

    let mut plan = planner.plan(sensitivity.as_ref(), recipe.max_kl.map(|limit| limit * KL_MARGINS[0]))?;
    let mut outcome = Outcome::default();
    for attempt in (1..=KL_MARGINS.len()).take_while(|_| !recipe.dry_run) {
        let staging = Staging::new(target)?;
        outcome = produce(&destination, bench.as_ref(), &plan, &staging, events)?;
        let miss = outcome.kl.zip(recipe.max_kl).filter(|(kl, limit)| kl > limit);
        if let (Some((kl, limit)), Some(predicted), Some(margin)) = (miss, plan.predicted_kl, KL_MARGINS.get(attempt)) {
            let stricter = planner.plan(sensitivity.as_ref(), Some(predicted * limit / kl * margin))?;
            if stricter.formats != plan.formats {
                events.note(format!("The KL is {kl:.5}, above the limit of {limit}; planning again"));
                plan = stricter;
                continue;
            }
        }
        destination.check(target, source)?;
        staging.publish()?;
        (outcome.missed_max_kl, outcome.written) = (miss.is_some(), true);
        break;
    }
    if let Some(bench) = &bench {
        events.report_timings(&bench.device);
    }
    Ok(Outcome {
        family: inventory.family,
        bytes: plan.bytes,
        source_bytes: inventory.checkpoint.bytes(),
        bits: plan.bytes as f64 * 8.0 / destination.parameters() as f64,
        predicted_kl: plan.predicted_kl,
        plan: plan.choices,
        sensitivity: sensitivity.map(|found| found.units).unwrap_or_default(),
        carried_tensors: subject.model().filter(|_| destination.carries_unused()).map_or(0, |_| {
            inventory.checkpoint.tensors().filter(|tensor| inventory.role_of(tensor) == Role::Other).count()
        }),
        warnings: plan.warnings,
        ..outcome
    })
}

/// Writes a whole output, and checks and scores it from its files.
fn produce(
    destination: &Destination,
    bench: Option<&Bench>,
    plan: &Plan,
    staging: &Staging,
    events: Events,
) -> Result<Outcome> {
    let (Destination { inventory, recipe, .. }, container) =
        (destination, destination.create(staging, &plan.formats, events)?);
    let solve = |sink: Sink| {
        let Some(Bench { model, device, texts }) = bench else {
            return rounding::to_nearest(inventory, &plan.formats, sink, events).map(|()| None);
        };
        let calibrate = || rounding::calibrated(model, device, &texts.calibration, &plan.formats, recipe, sink, events);
        let expect = || run_held_out(model, device, &texts.held_out, Events::SILENT);
        if !device.is_gpu() {
            return Ok(Some((calibrate()?, None)));
        }
        // The source's side of the score fills the gaps that calibration leaves on a GPU.
        std::thread::scope(|scope| {
            let (expected, coverage) = (scope.spawn(expect), calibrate()?);
            Ok(Some((coverage, Some(expected.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?))))
        })
    };
    output::write(&*container, solve, |solved, hashes| {
        let (calibration, expected) = solved.unzip();
        let manifest = Manifest {
            producer: concat!("latentq ", env!("CARGO_PKG_VERSION")).into(),
            source_fingerprint: inventory.checkpoint.fingerprint(),
            options: recipe.for_manifest(),
            plan: plan.choices.clone(),
            calibration,
            hashes,
            ..Manifest::default()
        };
        verify(bench, expected.flatten(), manifest, &*container, &staging.folder(), events)
    })
}

fn run_held_out(model: &Model, device: &Device, text: &Windows, events: Events) -> Result<Vec<Stream>> {
    let mut streams = batches(model, device, &text.tokens, text.length);
    run_all(model, &device.at(Precision::Exact), &mut streams, events)?;
    Ok(streams)
}

/// Validates and scores a written output, and completes it with its manifest.
fn verify(
    bench: Option<&Bench>,
    expected: Option<Vec<Stream>>,
    mut manifest: Manifest,
    container: &dyn Container,
    path: &Path,
    events: Events,
) -> Result<Outcome> {
    events.start("Validating", 1);
    let (validation, written) = Validation::of_files(path, Some(&manifest.hashes));
    ensure!(validation.ok, "the output failed validation and was removed: {}", validation.problems[0]);

    let mut score = None;
    if let Some(Bench { model, device, texts: Texts { held_out, .. } }) = bench {
        let written = written.as_ref().and_then(Subject::model).context("the output cannot be run")?;
        events.start("Scoring", model.stages() * if expected.is_some() { 1 } else { 2 });
        let expected = expected.map_or_else(|| run_held_out(model, device, held_out, events), Ok)?;
        let (found, device, heads) =
            (run_held_out(written, device, held_out, events)?, device.at(Precision::Exact), Resident::default());
        let [source, candidate] = [model, written].map(|model| Run::new(model, &device, &heads));
        let mut positions = Vec::new();
        for (expected, found) in expected.iter().zip(&found) {
            positions.extend(diverge((source, expected), &[(candidate, found)])?.concat());
        }
        manifest.canary = canary::record(&held_out.tokens, &positions, held_out.length);
        score = Some(Score::new(&positions, held_out.length));
    }
    let units = || manifest.calibration.iter().flat_map(|coverage| coverage.units.values());
    let outcome = Outcome {
        kl: score.map(|score| score.kl),
        score,
        unreached_experts: units().map(|unit| unit.unreached_experts.len()).sum(),
        failed_factorizations: units().map(|unit| unit.failed_factorizations).sum(),
        ..Outcome::default()
    };
    drop(written);
    container.seal(manifest)?;
    Ok(outcome)
}
