//! The main job: measure, plan, round, write, validate and score.

mod parts;
mod produce;
mod resources;
mod rounding;
mod scoring;
pub mod slurm;
mod step;
mod work;
mod workbench;
mod writing;

use std::path::Path;

use anyhow::Result;
use latentq_checkpoint::manifest::Choice;
use latentq_checkpoint::{Checkpoint, Unusable};
use latentq_export::Engine;
use latentq_model::{Model, Role, Unit};
use serde::{Deserialize, Serialize};

use self::produce::Production;
pub use self::step::Step;
pub use self::work::how_to_resume;
use self::work::{Job, Work};
use self::workbench::Workbench;
use crate::output::Destination;
use crate::plan::{Plan, Planner};
use crate::sensitivity::UnitCosts;
use crate::{Events, PRODUCER, Recipe, Score, Sensitivity, Subject};

const SENSITIVITY: &str = "sensitivity.json";
const ATTEMPT: &str = "attempt.json";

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

/// One try at `--max-kl`, or the only try at anything else.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Attempt {
    number: usize,
    /// The predicted KL that the plan must stay under.
    aim: Option<f64>,
}

impl Attempt {
    fn first(recipe: &Recipe) -> Self {
        Self { number: 0, aim: recipe.max_kl.map(|limit| limit * KL_MARGINS[0]) }
    }

    /// The one that follows if this one's plan measured `excess` times the limit.
    fn next(self, plan: &Plan, excess: f64) -> Option<Self> {
        let number = self.number.checked_add(1)?;
        Some(Self { number, aim: Some(plan.predicted_kl? / excess * KL_MARGINS.get(number)?) })
    }
}

/// A request that nothing in the source's headers speaks against.
struct Request<'a> {
    source: &'a Path,
    target: &'a Path,
    subject: &'a Subject,
    destination: &'a Destination<'a>,
    planner: Planner<'a>,
}

fn with_request<T>(source: &Path, target: &Path, recipe: &Recipe, job: impl FnOnce(Request) -> Result<T>) -> Result<T> {
    let implied = target.extension().filter(|ending| ending.eq_ignore_ascii_case("gguf")).map(|_| Engine::LlamaCpp);
    let recipe = &Recipe { target: recipe.target.or(implied), ..recipe.clone() };
    recipe.check()?;
    let checkpoint = Checkpoint::open(source)?;
    let subject = &match recipe.is_calibrated() || recipe.rule.is_empty() {
        true => Subject::Known(Box::new(Model::describe(checkpoint)?)),
        false => Subject::describe(checkpoint)?,
    };
    let destination = &Destination::new(subject, recipe)?;
    if !recipe.dry_run {
        destination.check(target, source)?;
    }
    job(Request { source, target, subject, destination, planner: Planner::new(destination)? })
}

/// Fails on whatever [`quantize`] would refuse from the source's headers alone.
pub fn check_request(source: &Path, target: &Path, recipe: &Recipe) -> Result<()> {
    with_request(source, target, recipe, |_| Ok(()))
}

/// Quantizes the checkpoint in `source` into `target`, a new folder or GGUF file. It resumes an interrupted run.
pub fn quantize(source: &Path, target: &Path, recipe: &Recipe, events: Events) -> Result<Outcome> {
    quantize_step(source, target, recipe, Step::Whole, events)
}

/// Does one step of that.
pub fn quantize_step(source: &Path, target: &Path, recipe: &Recipe, step: Step, events: Events) -> Result<Outcome> {
    recipe.compute.apply()?;
    with_request(source, target, recipe, |request| {
        if recipe.dry_run {
            return request.dry_run(events);
        }
        let work = Work::open(target, step)?;
        let logged = |event| {
            work.hear(&event);
            events.0(event);
        };
        request.run(&work, step, Events(&logged)).inspect_err(|error| {
            work.log(&format!("error: {error:#}"));
            if error.is::<Unusable>() {
                work.staging.keep(false);
            } else if work.staging.is_kept() && step.plans() {
                events.note(how_to_resume(work.staging.root()));
            }
        })
    })
}

impl<'a> Request<'a> {
    /// Activations spill into `folder`, unless the recipe names another.
    fn workbench(&self, folder: &Path, events: Events) -> Result<Option<Workbench<'a>>> {
        let recipe = self.destination.recipe;
        self.subject
            .model()
            .filter(|_| recipe.is_calibrated())
            .map(|model| Workbench::open(model, recipe, folder, events))
            .transpose()
    }

    fn given_sensitivity(&self) -> Result<Option<Sensitivity>> {
        let Destination { inventory, recipe, .. } = self.destination;
        recipe.sensitivity.as_deref().map(|path| Sensitivity::read(path, inventory)).transpose()
    }

    fn units_to_measure(&self, known: Option<&Sensitivity>) -> Result<Vec<&'a Unit>> {
        let is_wanted = known.is_none() && self.destination.recipe.is_calibrated();
        if is_wanted { self.planner.units_to_measure() } else { Ok(Vec::new()) }
    }

    fn dry_run(&self, events: Events) -> Result<Outcome> {
        let mut sensitivity = self.given_sensitivity()?;
        let unmeasured = self.units_to_measure(sensitivity.as_ref())?;
        if let Some(workbench) =
            if unmeasured.is_empty() { None } else { self.workbench(&std::env::temp_dir(), events)? }
        {
            sensitivity = Some(workbench.measure(&unmeasured, &self.planner.formats(), events)?);
        }
        let plan = self.planner.plan(sensitivity.as_ref(), Attempt::first(self.destination.recipe).aim)?;
        Ok(self.describe(plan, sensitivity, Outcome::default()))
    }

    fn run(&self, work: &Work, step: Step, events: Events) -> Result<Outcome> {
        let (Self { destination, planner, .. }, recipe) = (self, self.destination.recipe);
        let (given, workbench) = (self.given_sensitivity()?, self.workbench(work.staging.root(), events)?);
        let job = Job {
            producer: PRODUCER.into(),
            source: destination.inventory.checkpoint.stamp(),
            options: recipe.for_manifest(),
            on_gpu: workbench.as_ref().is_some_and(|workbench| workbench.device.is_gpu()),
            text: workbench.as_ref().map(Workbench::tokens_hash),
        };
        work.dedicate(&job, events)?;

        let mut sensitivity = given.or_else(|| work.load(SENSITIVITY));
        let unmeasured = self.units_to_measure(sensitivity.as_ref())?;
        let require = |plan: &Plan| resources::require(destination, workbench.as_ref(), plan, work, step);
        if let Some(workbench) = workbench.as_ref().filter(|_| !unmeasured.is_empty()) {
            work.require_planner()?;
            // Measuring changes a plan's size little, unless the plan is for a KL.
            planner.plan(None, None).ok().filter(|_| recipe.max_kl.is_none()).map_or(Ok(()), |plan| require(&plan))?;
            work.save(SENSITIVITY, sensitivity.insert(workbench.measure(&unmeasured, &planner.formats(), events)?))?;
        }
        let mut attempt = work.load(ATTEMPT).unwrap_or(Attempt::first(recipe));
        // Whatever the remedy, it is another job.
        let mut plan = planner.plan(sensitivity.as_ref(), attempt.aim).inspect_err(|_| work.staging.keep(false))?;
        require(&plan)?;
        if plan.formats.iter().all(Option::is_none) {
            events.note("The source is already quantized, so this only copies it; --size or --bits lowers the rest");
        }

        let carry_out = |plan: &Plan, action: &dyn Fn(Production) -> Result<Outcome>| {
            let with =
                |workbench: Option<&Workbench>| action(Production { destination, workbench, plan, work, events });
            workbench
                .as_ref()
                .map_or_else(|| with(None), |workbench| workbench.shrinking(events, |workbench| with(Some(workbench))))
        };
        let outcome = match step {
            Step::Plan => work.save(ATTEMPT, &attempt).map(|()| Outcome::default())?,
            Step::Solve { task, tasks } => carry_out(&plan, &|production| production.solve_task(task, tasks))?,
            Step::Whole | Step::Assemble { .. } => {
                Production { destination, workbench: None, plan: &plan, work, events }.require_parts(step)?;
                loop {
                    let outcome = carry_out(&plan, &|production| production.produce())?;
                    let miss = outcome.kl.zip(recipe.max_kl).filter(|(kl, limit)| kl > limit);
                    if let Some((kl, limit)) = miss
                        && let Some(next) = attempt.next(&plan, kl / limit)
                        && let stricter = planner.plan(sensitivity.as_ref(), next.aim)?
                        && stricter.formats != plan.formats
                    {
                        events.note(format!("The KL is {kl:.5}, above the limit of {limit}; planning again"));
                        work.save(ATTEMPT, &next)?;
                        (attempt, plan) = (next, stricter);
                        continue;
                    }
                    destination.inventory.checkpoint.check_unchanged()?;
                    destination.check(self.target, self.source)?;
                    work.staging.publish()?;
                    break Outcome { missed_max_kl: miss.is_some(), written: true, ..outcome };
                }
            }
        };
        workbench.iter().for_each(|workbench| events.report_timings(&workbench.device));
        Ok(self.describe(plan, sensitivity, outcome))
    }

    fn describe(&self, plan: Plan, sensitivity: Option<Sensitivity>, outcome: Outcome) -> Outcome {
        let (destination, inventory) = (self.destination, self.destination.inventory);
        Outcome {
            family: inventory.family,
            bytes: plan.bytes,
            source_bytes: inventory.checkpoint.bytes(),
            bits: plan.bytes as f64 * 8.0 / destination.parameters() as f64,
            predicted_kl: plan.predicted_kl,
            plan: plan.choices,
            sensitivity: sensitivity.map(|found| found.units).unwrap_or_default(),
            carried_tensors: self.subject.model().filter(|_| destination.carries_unused()).map_or(0, |_| {
                inventory.checkpoint.tensors().filter(|tensor| inventory.role_of(tensor) == Role::Other).count()
            }),
            warnings: plan.warnings,
            ..outcome
        }
    }
}
