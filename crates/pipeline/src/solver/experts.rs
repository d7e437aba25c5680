//! Solves a bank: each expert from the tokens routed to it, and its down matrix after its gate and up.

use std::ops::Range;

use anyhow::Result;
use latentq_codec::{Format, Scalar};
use latentq_compute::{Device, Gather, Groups, Product, Reduction, Routes, Tensor, View};
use latentq_model::blocks::Bank;

use super::feedback::{Doubt, Problem, solve};
use super::metric::OutputMetric;
use super::{Solved, UnitFormat};
use crate::forward::spill::TokenRows;

/// The layer's tokens count for an expert as this many of its own, for each input of the matrix.
const PRIOR_TOKENS: f32 = 0.5;
/// Routing weights enter at this power. The exact one is 1, but it lets few tokens speak for an expert.
const WEIGHT_POWER: f32 = 0.5;
/// The doubt at one token for each input. Neurons fire rarely and by topic, so their statistics are far less sure.
pub const INPUT_DOUBT: Doubt = Doubt { ridge: 0.8, shrinkage: 0.0 };
const NEURON_DOUBT: Doubt = Doubt { ridge: 2.5, shrinkage: 1.0 };

/// The tokens that one expert sees, and the factor on each.
#[derive(Clone, Default)]
struct Share {
    tokens: Vec<u32>,
    factors: Vec<f32>,
}

impl Share {
    fn energy(&self) -> f32 {
        self.factors.iter().map(|&factor| f64::from(factor).powi(2)).sum::<f64>() as f32
    }

    /// How many equally weighted tokens these are worth.
    fn effective_count(&self) -> f32 {
        let fourth: f64 = self.factors.iter().map(|&factor| f64::from(factor).powi(4)).sum();
        if fourth > 0.0 { (f64::from(self.energy()).powi(2) / fourth) as f32 } else { 0.0 }
    }

    /// The same tokens with squared factors that sum to `total`.
    fn scaled_to(&self, total: f32) -> Self {
        let scale = (total / self.energy().max(f32::MIN_POSITIVE)).sqrt();
        Self { tokens: self.tokens.clone(), factors: self.factors.iter().map(|factor| factor * scale).collect() }
    }

    /// The weight of a prior that is worth `tokens` tokens.
    fn prior_weight(&self, tokens: f32) -> f32 {
        tokens / (tokens + self.effective_count())
    }
}

/// Tokens for a batch of experts, equally many for each; the padding has a factor of zero.
struct Chunk {
    tokens: Vec<u32>,
    factors: Vec<f32>,
}

fn chunks(shares: &[Share], step: usize, alignment: usize) -> impl Iterator<Item = Chunk> {
    let longest = shares.iter().map(|share| share.tokens.len()).max().unwrap_or(0);
    let step = longest.div_ceil(longest.div_ceil(step).max(1)).max(1).next_multiple_of(alignment.max(32));
    (0..longest).step_by(step).map(move |start| {
        fn padded<T: Copy + Default>(all: &[T], span: Range<usize>) -> impl Iterator<Item = T> {
            span.map(|at| all.get(at).copied().unwrap_or_default())
        }
        Chunk {
            tokens: shares.iter().flat_map(|share| padded(&share.tokens, start..start + step)).collect(),
            factors: shares.iter().flat_map(|share| padded(&share.factors, start..start + step)).collect(),
        }
    })
}

/// A bank and what calibration saw of it.
pub struct BankSolver<'a> {
    device: &'a Device,
    bank: &'a Bank,
    inputs: &'a TokenRows,
    shares: Vec<Share>,
    /// Tokens from all over the text, which stand in for those that an expert may yet be sent.
    generic: Share,
    /// The Hessian of all tokens.
    layer_hessian: Tensor,
    metric: Option<OutputMetric>,
    /// Whether to find the largest input of the down matrices.
    pub measures_amax: bool,
}

impl<'a> BankSolver<'a> {
    /// `importance` is a factor on each token's error.
    pub fn new(
        device: &'a Device,
        bank: &'a Bank,
        inputs: &'a TokenRows,
        routes: Option<&Routes>,
        importance: &[f32],
        metric: Option<OutputMetric>,
    ) -> Result<Self> {
        let all = Share { tokens: (0..importance.len() as u32).collect(), factors: importance.to_vec() };
        let mut shares = vec![Share::default(); bank.input.count];

        match routes {
            Some(routes) => {
                for (route, (&expert, weight)) in routes.experts.iter().zip(&routes.weights).enumerate() {
                    let (share, token) = (&mut shares[expert as usize], route / routes.per_token);
                    share.tokens.push(token as u32);
                    share.factors.push(weight.powf(WEIGHT_POWER) * importance[token]);
                }
            }
            None => shares[0] = all.clone(),
        }
        let wanted = if routes.is_some() { bank.output.inputs().div_ceil(2).min(importance.len()) } else { 0 };
        // A stride of the golden ratio falls on every position within windows, whatever their length.
        let tokens: Vec<_> = (1..=wanted)
            .map(|at| ((at as f64 * 0.618_033_988_749_895).fract() * importance.len() as f64) as u32)
            .collect();
        let generic = Share { factors: tokens.iter().map(|&token| importance[token as usize]).collect(), tokens };
        let mut solver = Self {
            device,
            bank,
            inputs,
            shares,
            generic,
            layer_hessian: device.zeros([1; 3])?,
            metric,
            measures_amax: false,
        };
        solver.layer_hessian = solver.hessians(&[all.scaled_to(1.0)])?;
        Ok(solver)
    }

    /// The number of tokens that each expert was sent.
    pub fn loads(&self) -> Vec<usize> {
        self.shares.iter().map(|share| share.tokens.len()).collect()
    }

    fn chunks(&self, shares: &[Share]) -> impl Iterator<Item = Chunk> {
        let (device, widths) = (self.device, self.bank.width() + 3 * self.bank.input.outputs());
        let rows = if device.is_gpu() {
            (device.working_memory() as usize / 128 / widths / shares.len()).max(256)
        } else {
            512
        };
        chunks(shares, rows, device.group_alignment())
    }

    fn hessians(&self, shares: &[Share]) -> Result<Tensor> {
        let width = self.inputs.width();
        let mut hessians = self.device.zeros([shares.len(), width, width])?;
        for chunk in self.chunks(shares) {
            self.inputs.pick(self.device, &chunk.tokens, |inputs, rows| {
                let gather = Gather { rows: Some(rows), columns: None, factors: Some(&chunk.factors) };
                self.device.add_gram(
                    hessians.view_mut(),
                    inputs.broadcast([shares.len(), inputs.lines(), width]),
                    gather,
                )
            })?;
        }
        Ok(hessians)
    }

    /// Each expert's own Hessian, shrunk toward the layer's as far as its tokens are few.
    fn input_hessians(&self, experts: &[usize]) -> Result<Tensor> {
        let (device, width) = (self.device, self.inputs.width());
        if self.shares.len() == 1 {
            return device.copy(self.layer_hessian.view());
        }
        let priors: Vec<_> =
            experts.iter().map(|&expert| self.shares[expert].prior_weight(width as f32 * PRIOR_TOKENS)).collect();
        let shares: Vec<_> =
            experts.iter().zip(&priors).map(|(&expert, prior)| self.shares[expert].scaled_to(1.0 - prior)).collect();
        let mut hessians = self.hessians(&shares)?;
        let (flat, priors) = ([1, experts.len(), width * width], device.upload([1, experts.len(), 1], &priors)?);
        device.multiply(
            hessians.view_mut().reshaped(flat),
            priors.view(),
            self.layer_hessian.view().reshaped([1, 1, flat[2]]),
            Product::ADD.exact(),
        )?;
        Ok(hessians)
    }

    fn doubts(&self, experts: &[usize], doubt: Doubt, width: usize) -> Vec<Doubt> {
        experts.iter().map(|&expert| doubt.after(self.shares[expert].effective_count(), width)).collect()
    }

    /// Solves some experts together.
    pub fn solve(&self, experts: &[usize], format: UnitFormat, model: Scalar) -> Result<Solved> {
        let (device, bank) = (self.device, self.bank);
        let (source, hessian) = (bank.input.load(device, experts)?, self.input_hessians(experts)?);
        let mut solved = Solved::new(experts);
        let mut round = |weights: View, hessian: Tensor, rows: &mut dyn Iterator<Item = usize>| {
            let doubts = self.doubts(experts, INPUT_DOUBT, weights.width());
            let solution =
                solve(device, Problem { weights, hessian, doubts, pull: None, metric: None }, format.first, model)?;
            solved.failures += solution.failures;
            anyhow::Ok((solution.pack(device, rows)?, solution.values))
        };
        let (packed, whole) = match &bank.basis {
            None => {
                let parts = experts.iter().flat_map(|&expert| bank.input.parts_of(expert..expert + 1));
                let (packed, values) = round(source.view(), hessian, &mut parts.map(|part| part.rows))?;
                (packed, [source, values])
            }
            // Gate and up read different features, but must share a global scale, so they are solved as one matrix
            // under the sum of their Hessians.
            Some(basis) => {
                let neurons = source.width();
                let mut summed = device.zeros([experts.len(), neurons, neurons])?;
                for branch in 0..2 {
                    let features = basis.features(device, branch, experts)?;
                    let weighted = device.product(features.view(), hessian.view(), Product::ASSIGN.exact())?;
                    device.multiply(
                        summed.view_mut(),
                        weighted.view(),
                        features.view().transposed(),
                        Product::ADD.exact(),
                    )?;
                }
                let (packed, values) =
                    round(source.view(), summed, &mut std::iter::repeat_n(neurons, 2 * experts.len()))?;
                (packed, [basis.expand(device, source.view(), experts)?, basis.expand(device, values.view(), experts)?])
            }
        };
        solved.linears.push(packed);
        self.solve_down(solved, whole, format.last, model)
    }

    /// Fits the down matrices to what the rounded gate and up give, so that they make up for their errors too.
    fn solve_down(
        &self,
        mut solved: Solved,
        [source, rounded]: [Tensor; 2],
        format: Format,
        model: Scalar,
    ) -> Result<Solved> {
        let (device, experts, neurons) = (self.device, solved.experts.clone(), self.bank.output.inputs());
        let with_prior = |&expert: &usize| {
            let prior = if self.generic.tokens.is_empty() {
                0.0
            } else {
                self.shares[expert].prior_weight(neurons as f32 * PRIOR_TOKENS)
            };
            let (own, generic) = (self.shares[expert].scaled_to(1.0 - prior), self.generic.scaled_to(prior));
            Share { tokens: [own.tokens, generic.tokens].concat(), factors: [own.factors, generic.factors].concat() }
        };
        let (shares, square) = (experts.iter().map(with_prior).collect::<Vec<_>>(), [experts.len(), neurons, neurons]);
        let (mut hessian, mut drift) = (device.zeros(square)?, device.zeros(square)?);
        // Both versions of each expert in one product, so that its tokens are gathered once.
        let [_, rows, width] = source.shape();
        let mut both = device.blank([experts.len(), 2 * rows, width])?;
        for (half, weights) in [source, rounded].into_iter().enumerate() {
            device.assign(both.view_mut().rows(half * rows..(half + 1) * rows), weights.view())?;
        }
        let both = device.prepare(both)?;
        for chunk in self.chunks(&shares) {
            let each = chunk.tokens.len() / experts.len();
            let ends: Vec<_> = (1..=experts.len()).map(|expert| expert * each).collect();
            let inner = self.inputs.pick(device, &chunk.tokens, |inputs, rows| {
                device.project(inputs, &both, Some(Groups { ends: &ends, sources: Some(rows) }))
            })?;
            let [missed, actual] =
                inner.view().sequences(each).split([rows; 2]).map(|half| device.activate(half, self.bank.activation));
            let (mut missed, mut actual) = (missed?, actual?);
            if self.measures_amax {
                solved.inner_amax =
                    device.reduce(actual.view(), Reduction::Amax)?.into_iter().fold(solved.inner_amax, f32::max);
            }
            device.add(missed.view_mut(), -1.0, actual.view())?;
            let factors = device.upload([experts.len(), each, 1], &chunk.factors)?;
            [&mut missed, &mut actual]
                .into_iter()
                .try_for_each(|rows| device.scale(rows.view_mut(), factors.view()))?;
            device.multiply(hessian.view_mut(), actual.view().transposed(), actual.view(), Product::ADD.symmetric())?;
            device.multiply(drift.view_mut(), actual.view().transposed(), missed.view(), Product::ADD)?;
        }
        let doubts = self.doubts(&experts, NEURON_DOUBT, neurons);
        let weights = self.bank.output.load(device, &experts)?;
        let pull = Some(device.product(drift.view(), weights.view().transposed(), Product::ASSIGN)?);
        let solution = solve(
            device,
            Problem { weights: weights.view(), hessian, doubts, pull, metric: self.metric.as_ref() },
            format,
            model,
        )?;
        solved.failures += solution.failures;
        solved.linears.push(solution.pack(device, experts.iter().map(|_| self.bank.width()))?);
        Ok(solved)
    }
}
