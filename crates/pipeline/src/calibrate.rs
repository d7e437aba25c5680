//! Takes calibration text through the source model, and keeps what the solver needs of one stage.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use anyhow::Result;
use latentq_compute::{Device, Gather, Reduction, Routes, Tensor};
use latentq_model::{Body, Id, Model, Run, Stream, Tap, Unit};

use crate::pass::batches;
use crate::solver::Solver;

const TYPICAL_TOKENS: usize = 4096;

/// What calibration saw of one unit.
pub struct Evidence {
    /// A bank's inputs, `[1, tokens, width]`, or a projection's Hessian.
    pub seen: Tensor,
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
    keeps_inputs: bool,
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
        let rows = self.tokens..self.tokens + tap.input.lines();
        self.tokens = rows.end;
        if let Some(amax) = &mut self.amax {
            *amax = device.reduce(tap.input, Reduction::Amax)?.into_iter().fold(*amax, f32::max);
        }
        if let Some(new) = tap.routes {
            let routes = self.routes.get_or_insert_with(|| Routes { per_token: new.per_token, ..Routes::default() });
            routes.experts.extend(&new.experts);
            routes.weights.extend(&new.weights);
        }
        match self.keeps_inputs {
            true => device.assign(self.seen.view_mut().rows(rows), tap.input),
            false => device.add_gram(self.seen.view_mut(), tap.input, Gather::default()),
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

/// Calibration text on its way through the source model.
pub struct Calibration {
    streams: Vec<Stream>,
    tokens: usize,
    /// Whether to find each unit's largest input.
    pub measures_amax: bool,
}

impl Calibration {
    pub fn new(model: &Model, device: &Device, tokens: &[u32], length: usize) -> Self {
        Self { streams: batches(model, device, tokens, length), tokens: tokens.len(), measures_amax: false }
    }

    /// Runs the next stage, watching `units`.
    pub fn advance(&mut self, run: Run, stage: usize, units: &[&Unit]) -> Result<Findings> {
        let (device, mut findings) = (run.device, HashMap::new());
        for unit in units.iter().filter(|unit| Solver::learns_from_text(unit)) {
            let (seen, keeps_inputs) = match &unit.body {
                Body::Bank(bank) => (device.blank([1, self.tokens, bank.width()])?, true),
                Body::Linear(linear) => (device.zeros([1, linear.inputs(), linear.inputs()])?, false),
            };
            let (importance, typical_tokens, amax) = (Vec::new(), Vec::new(), self.measures_amax.then_some(0.0));
            findings.insert(
                unit.id(),
                Evidence { seen, routes: None, importance, typical_tokens, amax, keeps_inputs, tokens: 0 },
            );
        }
        let findings = Mutex::new(findings);
        let observer = |tap: Tap| {
            let mut findings = findings.lock().expect("no panic while locked");
            findings.get_mut(&tap.linear).map_or(Ok(()), |evidence| evidence.add(device, tap))
        };
        self.streams
            .iter_mut()
            .try_for_each(|stream| Run { observer: Some(&observer), ..run }.advance(stage, stream))?;

        let mut findings = findings.into_inner().expect("no panic while locked");
        for evidence in findings.values_mut().filter(|evidence| evidence.keeps_inputs) {
            evidence.importance = self.importance(device)?;
            let tokens = self.streams.iter().flat_map(|stream| &stream.tokens);
            evidence.typical_tokens = tokens.step_by((self.tokens / TYPICAL_TOKENS) | 1).copied().collect();
        }
        Ok(Findings(findings))
    }

    /// Later layers normalize the stream, so a token whose stream is huge would count for too much in a Hessian.
    /// It is only half corrected for: such tokens are attention's sinks, and every other token reads them.
    fn importance(&self, device: &Device) -> Result<Vec<f32>> {
        let energies = self.streams.iter().map(|stream| device.reduce(stream.hidden(), Reduction::Energy));
        let energies = energies.collect::<Result<Vec<_>>>()?.concat();
        let mut sorted = energies.clone();
        let median = *sorted.select_nth_unstable_by(energies.len() / 2, f32::total_cmp).1;
        Ok(energies
            .iter()
            .map(|energy| (median.max(f32::MIN_POSITIVE) / energy).clamp(1e-8, 16.0).sqrt().sqrt())
            .collect())
    }
}
