//! Takes calibration text through the source model, and keeps what the solver needs of one stage.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Mutex;

use anyhow::Result;
use latentq_compute::{Device, Gather, Reduction, Routes, Tensor};
use latentq_model::{Body, Id, Model, Role, Run, Tap, Unit};

use super::footprint;
use super::pass::{batch_tokens, batches, stream_width};
use super::spill::TokenRows;
use super::streams::Streams;
use crate::host::memory;

const TYPICAL_TOKENS: usize = 4096;

/// What is kept of a unit's inputs.
pub enum Seen {
    /// All of a bank's, since each expert wants other ones.
    Inputs(TokenRows),
    /// A projection's Hessian.
    Hessian(Tensor),
}

/// What calibration saw of one unit.
pub struct Evidence {
    pub seen: Seen,
    /// Where a bank's tokens went, if it has routed experts.
    pub routes: Option<Routes>,
    /// For a bank, the factor on each token's error.
    pub importance: Vec<f32>,
    /// For a bank, token ids from all over the text.
    pub typical_tokens: Vec<u32>,
    /// The largest input, if that was asked for.
    pub amax: Option<f32>,
    /// How many tokens it has seen.
    pub tokens: usize,
}

impl Evidence {
    /// The few experts that take most of the tokens whose stream is over sixteen times the usual energy.
    pub fn sink_experts(&self) -> Vec<usize> {
        let Some(routes) = &self.routes else { return Vec::new() };
        let mut shares = BTreeMap::<usize, f32>::new();
        for (route, (&expert, weight)) in routes.experts.iter().zip(&routes.weights).enumerate() {
            if self.importance[route / routes.per_token] < 0.5 {
                *shares.entry(expert as usize).or_default() += weight * weight;
            }
        }
        let total: f32 = shares.values().sum();
        shares.into_iter().filter(|(_, share)| *share > 0.15 * total).map(|(expert, _)| expert).collect()
    }

    fn add(&mut self, device: &Device, tap: Tap) -> Result<()> {
        let first = self.tokens;
        self.tokens += tap.input.lines();
        if let Some(amax) = &mut self.amax {
            *amax = device.reduce(tap.input, Reduction::Amax)?.into_iter().fold(*amax, f32::max);
        }
        if let Some(new) = tap.routes {
            let routes = self.routes.get_or_insert_with(|| Routes { per_token: new.per_token, ..Routes::default() });
            routes.experts.extend(&new.experts);
            routes.weights.extend(&new.weights);
        }
        match &mut self.seen {
            Seen::Inputs(inputs) => inputs.write(device, first, tap.input),
            Seen::Hessian(hessian) => device.add_gram(hessian.view_mut(), tap.input, Gather::default()),
        }
    }
}

/// The evidence on each unit of a stage, by its first projection.
#[derive(Default)]
pub struct Findings(HashMap<Id, Evidence>);

impl Findings {
    pub fn on(&self, unit: &Unit) -> Option<&Evidence> {
        self.0.get(&unit.id())
    }
}

/// Which activations go to the disk, and into which folder. That never changes a result.
#[derive(Clone, Copy)]
pub struct Spilling<'a> {
    streams: Option<&'a Path>,
    inputs: Option<&'a Path>,
    /// What they take there.
    pub bytes: u64,
}

impl<'a> Spilling<'a> {
    /// For solving `units` from `tokens` tokens, in a job that takes `needed` bytes of host memory besides.
    pub fn choose(
        model: &Model,
        device: &Device,
        tokens: usize,
        units: &[&Unit],
        needed: u64,
        folder: &'a Path,
    ) -> Self {
        let [stream_bytes, input_bytes] = footprint::activations(model, tokens, units);
        let room = if device.is_gpu() { device.working_memory() / 2 } else { memory::spare_after(needed) };
        let streams = stream_bytes + input_bytes > room;
        // Every expert reads the inputs twice, which on a GPU would cost more than the solving.
        let inputs = if device.is_gpu() { input_bytes > room } else { streams };
        // A stage that adds to the streams writes them anew.
        let copies = if stream_width(model) > model.width() { 2 } else { 1 };
        let bytes = u64::from(streams) * copies * stream_bytes + u64::from(inputs) * input_bytes;
        Self { streams: streams.then_some(folder), inputs: inputs.then_some(folder), bytes }
    }
}

/// How many batches a GPU takes through a stage as one. Experts that do not fit are loaded again each time.
fn batches_together(model: &Model, device: &Device, stage: usize, length: usize) -> usize {
    let units = || model.inventory.units.iter().filter(|unit| unit.stage == stage);
    if !device.is_gpu() || !units().any(|unit| footprint::goes_by_runs(unit, device)) {
        return 1;
    }
    // A run has few of the experts, so the routed ones together take about what one would for every token.
    let widths = |unit: &Unit| unit.linears().iter().map(|linear| linear.inputs() + linear.outputs()).sum::<usize>();
    let (routed, dense): (Vec<_>, Vec<_>) = units().partition(|unit| unit.role == Role::Experts);
    let widest = |units: Vec<&Unit>| units.into_iter().map(widths).max().unwrap_or(0);
    let each = (stream_width(model) + widest(routed) + widest(dense)) * size_of::<f32>();
    (device.working_memory() as usize / 6 / each / batch_tokens(model, device, length)).max(1)
}

/// Calibration text on its way through the source model.
pub struct Calibration<'a> {
    streams: Streams<'a>,
    tokens: usize,
    length: usize,
    spilling: Spilling<'a>,
    /// Whether to find each unit's largest input.
    pub measures_amax: bool,
}

impl<'a> Calibration<'a> {
    pub fn new(model: &Model, device: &Device, tokens: &[u32], length: usize, spilling: Spilling<'a>) -> Self {
        let streams = Streams::new(batches(model, device, tokens, length), spilling.streams);
        Self { streams, tokens: tokens.len(), length, spilling, measures_amax: false }
    }

    /// Runs the next stage, watching `units`.
    pub fn advance(&mut self, run: Run, stage: usize, units: &[&Unit]) -> Result<Findings> {
        let (device, mut findings) = (run.device, HashMap::new());
        for unit in units.iter().filter(|unit| unit.learns_from_text()) {
            let seen = match &unit.body {
                Body::Bank(bank) => {
                    Seen::Inputs(TokenRows::new(device, [self.tokens, bank.width()], self.spilling.inputs)?)
                }
                Body::Linear(linear) => Seen::Hessian(device.zeros([1, linear.inputs(), linear.inputs()])?),
            };
            let (importance, typical_tokens, amax) = (Vec::new(), Vec::new(), self.measures_amax.then_some(0.0));
            findings.insert(unit.id(), Evidence { seen, routes: None, importance, typical_tokens, amax, tokens: 0 });
        }
        let is_bank = |evidence: &Evidence| matches!(evidence.seen, Seen::Inputs(_));
        let (has_bank, findings, mut energies) = (findings.values().any(is_bank), Mutex::new(findings), Vec::new());
        let observer = |tap: Tap| {
            let mut findings = findings.lock().expect("no panic while locked");
            findings.get_mut(&tap.linear).map_or(Ok(()), |evidence| evidence.add(device, tap))
        };
        let together = batches_together(run.model, device, stage, self.length);
        self.streams.advance(Run { observer: Some(&observer), ..run }, stage, together, |hidden| {
            if has_bank {
                energies.extend(device.reduce(hidden, Reduction::Energy)?);
            }
            Ok(())
        })?;

        let mut findings = findings.into_inner().expect("no panic while locked");
        for evidence in findings.values_mut().filter(|evidence| is_bank(evidence)) {
            evidence.importance = importance(&energies);
            evidence.typical_tokens = self.streams.tokens().step_by((self.tokens / TYPICAL_TOKENS) | 1).collect();
        }
        Ok(Findings(findings))
    }
}

/// Later layers normalize the stream, so a token whose stream is huge would count for too much in a Hessian.
/// It is only half corrected for: such tokens are attention's sinks, and every other token reads them.
fn importance(energies: &[f32]) -> Vec<f32> {
    let median = *energies.to_vec().select_nth_unstable_by(energies.len() / 2, f32::total_cmp).1;
    energies.iter().map(|energy| (median.max(f32::MIN_POSITIVE) / energy).clamp(1e-8, 16.0).sqrt().sqrt()).collect()
}
