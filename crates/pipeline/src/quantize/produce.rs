//! Carries out one plan. Each unit comes from an interrupted run, from a task, or else from the solver.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use latentq_checkpoint::digest;
use latentq_checkpoint::manifest::{Coverage, Manifest, UnitCoverage};
use latentq_model::Unit;

use super::parts::{Part, PartWriter};
use super::rounding::Rounding;
use super::scoring::Scoring;
use super::step;
use super::work::Work;
use super::workbench::Workbench;
use super::writing::{self, Sink};
use crate::output::{Container, Destination, changed};
use crate::plan::Plan;
use crate::solver::UnitFormat;
use crate::{Events, Outcome, PRODUCER, Step, Subject, Validation};

/// Units with their formats, in the order of the forward pass.
type Planned<'a> = Vec<(&'a Unit, UnitFormat)>;

#[derive(Clone, Copy)]
pub struct Production<'a> {
    pub destination: &'a Destination<'a>,
    /// None rounds to nearest.
    pub workbench: Option<&'a Workbench<'a>>,
    pub plan: &'a Plan,
    pub work: &'a Work,
    pub events: Events<'a>,
}

impl<'a> Production<'a> {
    fn planned(&self) -> Planned<'a> {
        changed(self.destination.inventory, &self.plan.formats).collect()
    }

    /// The planned units, each with its task.
    fn assigned(&self, tasks: usize) -> impl Iterator<Item = ((&'a Unit, UnitFormat), usize)> + use<'a> {
        let planned = self.planned();
        let tasks = step::assign(&planned.iter().map(|(unit, _)| *unit).collect::<Vec<_>>(), tasks);
        planned.into_iter().zip(tasks)
    }

    fn round(&self, units: &Planned, sink: Sink) -> Result<()> {
        let rounding = Rounding { destination: self.destination, sink, events: self.events };
        match self.workbench {
            _ if units.is_empty() => Ok(()),
            Some(workbench) => rounding.calibrated(workbench, units),
            None => rounding.to_nearest(units),
        }
    }

    /// Counts and announces the layers that have a unit in `reused` and none in `left`.
    fn reused_layers(&self, reused: &Planned, left: &Planned) -> usize {
        let layers = |units: &Planned| units.iter().filter_map(|(unit, _)| unit.layer).collect::<BTreeSet<_>>();
        let count = layers(reused).difference(&layers(left)).count();
        if count > 0 {
            self.events
                .note(format!("Resuming: {count} finished layers are in {}", self.work.staging.root().display()));
        }
        count
    }

    /// Solves one task's units into parts.
    pub fn solve_task(&self, task: usize, tasks: usize) -> Result<Outcome> {
        let own = self.assigned(tasks).filter_map(|(unit, owner)| (owner == task).then_some(unit));
        let (reused, left) =
            own.partition(|&(unit, format)| Part::find(self.work, unit, format).is_some_and(|part| part.is_intact()));
        let (reused_layers, writer) =
            (self.reused_layers(&reused, &left), Mutex::new(PartWriter::new(self.work, task)));
        self.round(&left, &|parcel| writer.lock().expect("no panic while locked").take(parcel))?;
        Ok(Outcome { reused_layers, ..Outcome::default() })
    }

    /// Fails if assembling would have to do a task's work.
    pub fn require_parts(&self, step: Step) -> Result<()> {
        let Step::Assemble { tasks } = step else { return Ok(()) };
        let missing = self.assigned(tasks).filter(|&((unit, format), _)| Part::find(self.work, unit, format).is_none());
        let missing: BTreeSet<_> = missing.map(|(_, task)| task).collect();
        ensure!(
            missing.is_empty(),
            "tasks {missing:?} of {tasks} have not finished; run `--step solve` for each again"
        );
        Ok(())
    }

    /// Writes a whole output, and checks and scores it from its files.
    pub fn produce(&self) -> Result<Outcome> {
        let Self { destination, plan, work, events, .. } = *self;
        let formats: String =
            plan.choices.iter().map(|choice| format!("{} {}\n", choice.unit, choice.format)).collect();
        work.lay_out(&digest(format!("{formats}{}", plan.bytes).as_bytes()))?;
        let container = &*destination.create(&work.staging, &plan.formats, events)?;
        let is_there = |(unit, _): &(&Unit, UnitFormat)| {
            work.written(&unit.name).is_some_and(|receipt| container.places().recover(&receipt.names(), &receipt.hash))
        };
        let (reused, left): (Planned, Planned) = self.planned().into_iter().partition(is_there);
        let (reused_layers, scoring) = (self.reused_layers(&reused, &left), self.workbench.map(Scoring::new));
        let fill = |sink: Sink| {
            let (mut parts, mut unsolved) = (Vec::new(), Vec::new());
            for &(unit, format) in &left {
                Part::find(work, unit, format).map_or_else(|| unsolved.push((unit, format)), |part| parts.push(part));
            }
            if !parts.is_empty() {
                events.start("Assembling", parts.len());
            }
            parts.iter().try_for_each(|part| part.deliver(sink).map(|()| events.advance(1)))?;
            thread::scope(|scope| {
                scope.spawn(|| scoring.as_ref().map(Scoring::start_early));
                self.round(&unsolved, sink)
            })
        };
        let outcome = writing::write(container, work, fill, |hashes| {
            let manifest = Manifest {
                producer: PRODUCER.into(),
                source_fingerprint: destination.inventory.checkpoint.fingerprint(),
                options: destination.recipe.for_manifest(),
                plan: plan.choices.clone(),
                calibration: self.workbench.map(|workbench| self.coverage(workbench)).transpose()?,
                hashes,
                ..Manifest::default()
            };
            self.verify(container, scoring.as_ref(), manifest)
        })?;
        Ok(Outcome { reused_layers, ..outcome })
    }

    fn coverage(&self, workbench: &Workbench) -> Result<Coverage> {
        let of_unit = |(unit, _): (&Unit, _)| {
            let receipt =
                self.work.written(&unit.name).with_context(|| format!("the receipt of {} is gone", unit.name))?;
            Ok((receipt.rounded.unit, receipt.rounded.coverage))
        };
        let units: BTreeMap<String, UnitCoverage> = self.planned().into_iter().map(of_unit).collect::<Result<_>>()?;
        let windows = &workbench.texts.calibration;
        Ok(Coverage { windows: windows.count(), length: windows.length, tokens_hash: workbench.tokens_hash(), units })
    }

    /// Validates and scores a written output, and completes it with its manifest.
    fn verify(&self, container: &dyn Container, scoring: Option<&Scoring>, mut manifest: Manifest) -> Result<Outcome> {
        self.events.start("Validating", 1);
        let (validation, written) = Validation::of_files(&self.work.staging.folder(), Some(&manifest.hashes));
        if let Some(problem) = validation.problems.first() {
            self.work.staging.keep(false);
            bail!("the output failed validation and was removed: {problem}");
        }
        let mut score = None;
        if let Some(scoring) = scoring {
            let written = written.as_ref().and_then(Subject::model).context("the output cannot be run")?;
            let (found, canary) = scoring.finish(written, self.events)?;
            (score, manifest.canary) = (Some(found), canary);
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
        container.seal(manifest, score)?;
        Ok(outcome)
    }
}
