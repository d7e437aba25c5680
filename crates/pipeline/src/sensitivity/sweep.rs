//! Carries perturbed copies of a sample through the model beside the clean one, a stage at a time.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;

use anyhow::Result;
use latentq_codec::Format;
use latentq_compute::{Device, Reduction};
use latentq_model::{Id, Linear, Model, Resident, Run, Stream, Unit};

use super::sample::{Sample, wave_capacity};
use crate::forward::calibrate::{Calibration, Evidence, Findings, Spilling};
use crate::forward::compare::{diverge, mean_kl};
use crate::forward::footprint;
use crate::forward::pass::end_stage;
use crate::forward::streams::Shelf;
use crate::host::memory;
use crate::solver::Solver;
use crate::{Events, Method};

const RESIDENT_STAND_INS: usize = 2;
/// Shelved streams that are compared with one reading of the clean logits.
const COMPARED_AT_ONCE: usize = 4;

/// Units to round together, in the order of their stages.
pub type Trial<'a> = Vec<(&'a Unit, Format)>;
pub type Swaps = Vec<(Id, Linear)>;
type Round<'r> = &'r mut dyn FnMut(&Stage, &Unit, Format) -> Result<Swaps>;

/// One stage, with the clean sample on both sides of it.
pub struct Stage<'a> {
    pub index: usize,
    run: Run<'a>,
    before: &'a Stream,
    after: &'a Stream,
    findings: &'a Findings,
}

impl Stage<'_> {
    pub fn solver<'s>(&'s self, unit: &'s Unit) -> Result<Solver<'s>> {
        Solver::new(self.run.model, self.run.device, unit, self.findings.on(unit))
    }

    pub fn sink_experts(&self, unit: &Unit) -> Vec<usize> {
        self.findings.on(unit).map(Evidence::sink_experts).unwrap_or_default()
    }

    /// [`Stage::error`] for weights that are needed only once.
    pub fn error_once(&self, swaps: &[(Id, Linear)]) -> Result<f64> {
        self.error(swaps).inspect(|_| swaps.iter().for_each(|(_, linear)| self.run.resident.evict(linear)))
    }

    /// The energy of the error that `swaps` cause here, relative to each token's own.
    pub fn error(&self, swaps: &[(Id, Linear)]) -> Result<f64> {
        let device = self.run.device;
        let mut stream = self.before.fork(device)?;
        Run { swaps, ..self.run }.advance(self.index, &mut stream)?;

        let mut difference = device.copy(stream.hidden())?;
        device.add(difference.view_mut(), -1.0, self.after.hidden())?;
        let (errors, energies) = (
            device.reduce(difference.view(), Reduction::Energy)?,
            device.reduce(self.after.hidden(), Reduction::Energy)?,
        );
        Ok(errors
            .into_iter()
            .zip(energies)
            .map(|(error, energy)| f64::from(error) / f64::from(energy).max(1e-30))
            .sum())
    }
}

pub struct Sweep<'a> {
    pub model: &'a Model,
    pub device: &'a Device,
    pub sample: &'a Sample,
    /// The units to measure.
    pub units: &'a [&'a Unit],
    /// A calibrated solver gets its evidence from the sample's training windows.
    pub method: Method,
    pub spill_folder: &'a Path,
    pub events: Events<'a>,
}

impl Sweep<'_> {
    /// The host memory that a stage takes, apart from the streams.
    fn footprint(&self) -> u64 {
        let Self { model, device, sample, units, .. } = *self;
        footprint::calibration(model, device, sample.training_length, units) + footprint::stand_ins(device, units)
    }

    /// The KL of each trial. `round` gives a unit's stand-in, and `visit` sees each stage once.
    pub fn run(&self, trials: &[Trial], round: Round, visit: &mut dyn FnMut(&Stage) -> Result<()>) -> Result<Vec<f64>> {
        memory::require(self.footprint(), "measuring this model's sensitivity, which --uniform skips,")?;
        let waves = trials.chunks((wave_capacity(self.model, self.device) / self.sample.probes.len()).max(8));
        let stages_of = |trial: &Trial| trial.first().map_or(0, |(unit, _)| self.model.stages() - unit.stage);
        self.events.start("Measuring sensitivity", trials.iter().map(stages_of).sum());
        let mut kls = Vec::new();
        for (index, wave) in waves.enumerate() {
            kls.extend(self.run_wave(wave, round, &mut |stage| if index == 0 { visit(stage) } else { Ok(()) })?);
        }
        Ok(kls)
    }

    fn run_wave(
        &self,
        trials: &[Trial],
        round: Round,
        visit: &mut dyn FnMut(&Stage) -> Result<()>,
    ) -> Result<Vec<f64>> {
        let (model, device, sample) = (self.model, self.device, self.sample);
        let (training, length) = (&sample.training, sample.training_length);
        let spilling = Spilling::choose(model, device, training.len(), self.units, self.footprint(), self.spill_folder);
        let mut calibration =
            (self.method == Method::Calibrated).then(|| Calibration::new(model, device, training, length, spilling));
        let mut clean = Stream::new(&sample.probes, sample.length);
        // Each trial's stream, once it has parted from the clean one, and the swaps that the head needs.
        let mut perturbed: Vec<Option<(Stream, Swaps)>> = trials.iter().map(|_| None).collect();
        // The trials grow in number with the depth, so on a CPU their streams may take only a small share of the memory.
        let (waiting, needed) = ((trials.len() * sample.probes.len() * model.width()) as u64 * 4, self.footprint());
        let shelves = !device.is_gpu() && waiting > memory::spare_after(needed).min((memory::in_use() + needed) / 6);
        let mut shelf = Shelf::new(model.width(), shelves.then_some(self.spill_folder))?;
        for index in 0..model.stages() {
            let resident = Resident::default();
            let (run, before) = (Run::new(model, device, &resident), clean.fork(device)?);
            run.advance(index, &mut clean)?;
            let watched: Vec<_> = self.units.iter().copied().filter(|unit| unit.stage == index).collect();
            let findings =
                calibration.as_mut().map(|text| text.advance(run, index, &watched)).transpose()?.unwrap_or_default();
            let (stage, mut rounded) =
                (Stage { index, run, before: &before, after: &clean, findings: &findings }, HashMap::<_, Swaps>::new());
            for (at, (trial, perturbed)) in trials.iter().zip(&mut perturbed).enumerate() {
                let mut swaps = Swaps::new();
                for &(unit, format) in trial.iter().filter(|(unit, _)| unit.stage == index) {
                    swaps.extend_from_slice(match rounded.entry((unit.id(), format)) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(new) => new.insert(round(&stage, unit, format)?),
                    });
                }
                let stream = match perturbed.take() {
                    Some((mut stream, for_head)) => {
                        shelf.take(device, at, &mut stream)?;
                        swaps.extend(for_head);
                        Some(stream)
                    }
                    None => (!swaps.is_empty()).then(|| before.fork(device)).transpose()?,
                };
                let Some(mut stream) = stream else { continue };
                Run { swaps: &swaps, ..run }.advance(index, &mut stream)?;
                // With many trials in a stage, their weights would add up.
                if rounded.len() > RESIDENT_STAND_INS {
                    swaps.iter().for_each(|(_, linear)| resident.evict(linear));
                }
                // Tied embeddings are the head too.
                swaps.retain(|(id, _)| index + 1 == model.stages() || *id == model.network.head.id);
                shelf.put(device, at, &mut stream)?;
                *perturbed = Some((stream, swaps));
                self.events.advance(1);
            }
            visit(&stage)?;
            drop((rounded, findings, resident));
            end_stage(model, device);
        }
        let (head, mut kls) = (Resident::default(), Vec::new());
        let run = Run::new(model, device, &head);
        while !perturbed.is_empty() {
            let count = if shelves { perturbed.len().min(COMPARED_AT_ONCE) } else { perturbed.len() };
            let mut group: Vec<_> = perturbed.drain(..count).collect();
            for (at, trial) in (kls.len()..).zip(&mut group) {
                trial.iter_mut().try_for_each(|(stream, _)| shelf.take(device, at, stream))?;
            }
            let others = group
                .iter()
                .map(|trial| trial.as_ref().map_or((run, &clean), |(stream, swaps)| (Run { swaps, ..run }, stream)));
            kls.extend(diverge((run, &clean), &others.collect::<Vec<_>>())?.iter().map(|positions| mean_kl(positions)));
        }
        Ok(kls)
    }
}
