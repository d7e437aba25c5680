//! Rounds a stack of matrices with error feedback. It sees matrices and a format, never a model.

use std::ops::Range;

use anyhow::Result;
use latentq_codec::{Format, Packed, Rounding, Scalar, Scaling};
use latentq_compute::{Cholesky, Device, Gather, Panel, Product, Reduction, Refinement, Tensor, View};
use rayon::prelude::*;

use super::metric::OutputMetric;

/// Inputs that one kernel call rounds. Between panels, errors pass on through matrix products.
const PANEL: usize = 128;
/// The share of the mean that is always added to a Hessian's diagonal.
const DAMPING: f32 = 0.01;
/// A third sweep changes next to nothing.
const SWEEPS: usize = 2;

/// How little a Hessian's samples are to be trusted.
#[derive(Clone, Copy, Default)]
pub struct Doubt {
    /// The share of the diagonal's mean to add to it, for inputs that the samples happened not to excite.
    pub ridge: f32,
    /// The share of itself to add to the diagonal, for correlations that are only chance.
    pub shrinkage: f32,
}

impl Doubt {
    /// What is left of it once a Hessian of `width` inputs has seen `tokens` tokens.
    pub fn after(self, tokens: f32, width: usize) -> Self {
        let left = width as f32 / (tokens + width as f32 / 4.0);
        Self { ridge: self.ridge * left, shrinkage: self.shrinkage * left }
    }
}

/// Minimize `tr(Eᵀ · hessian · E) + 2 · tr(Eᵀ · pull)`, where `E` is the transpose of `weights − rounded`.
pub struct Problem<'a> {
    /// `[matrices, outputs, inputs]`.
    pub weights: View<'a>,
    /// `[matrices, inputs, inputs]`.
    pub hessian: Tensor,
    /// One for each matrix.
    pub doubts: Vec<Doubt>,
    /// `[matrices, inputs, outputs]`: what the inputs' own errors ask these weights to make up for.
    pub pull: Option<Tensor>,
    /// How errors in the outputs are weighed, unless all alike.
    pub metric: Option<&'a OutputMetric>,
}

pub struct Solution {
    /// In the shape of the weights.
    pub values: Tensor,
    scales: Tensor,
    offsets: Option<Tensor>,
    units: Vec<f32>,
    divisors: Vec<f32>,
    format: Format,
    model: Scalar,
    /// Matrices whose Hessian had no factor, and that got a plain scale search.
    pub failures: usize,
}

/// The order in which each matrix's inputs are laid out. The last is rounded first.
struct Order {
    inputs: Vec<u32>,
    blocks: Vec<u32>,
}

impl Order {
    /// The most active go first, while the most others are left to make up for them. Blocks stay whole.
    fn new(diagonals: &[f32], size: usize, block: usize) -> Self {
        let mut order = Self { inputs: Vec::with_capacity(diagonals.len()), blocks: Vec::new() };
        for diagonal in diagonals.chunks(size) {
            let activity: Vec<f32> = diagonal.chunks(block).map(|block| block.iter().sum()).collect();
            let mut blocks: Vec<_> = (0..activity.len()).collect();
            blocks.sort_by(|&a, &b| activity[a].total_cmp(&activity[b]));
            for index in blocks {
                let start = order.inputs.len();
                order.inputs.extend((index * block..(index + 1) * block).map(|input| input as u32));
                order.inputs[start..].sort_by(|&a, &b| diagonal[a as usize].total_cmp(&diagonal[b as usize]));
                order.blocks.push(index as u32);
            }
        }
        order
    }
}

/// Transposes `[matrices, ordered, outputs]` back, undoing the order.
fn restore(device: &Device, x: &Tensor, order: &[u32]) -> Result<Tensor> {
    let (size, mut places) = (x.shape()[1], vec![0; order.len()]);
    for (places, order) in places.chunks_mut(size).zip(order.chunks(size)) {
        (0..).zip(order).for_each(|(place, &index)| places[index as usize] = place);
    }
    device.gather(x.view().transposed(), Gather { columns: Some(&places), ..Gather::default() })
}

/// Factors the Hessians. One that has no factor becomes the identity, and loses its pull.
fn factor(device: &Device, hessian: &mut Tensor, mut pull: Option<&mut Tensor>) -> Result<(Cholesky, usize)> {
    let cholesky = Cholesky::new(device, hessian.view())?;
    let failed: Vec<_> =
        (0..).zip(cholesky.failures(device)?).filter_map(|(matrix, failed)| failed.then_some(matrix)).collect();
    if failed.is_empty() {
        return Ok((cholesky, 0));
    }
    let (zero, one) = (device.zeros([1; 3])?, device.upload([1; 3], &[1.0])?);
    for matrix in failed.iter().map(|&matrix| matrix..matrix + 1) {
        device.assign(hessian.view_mut().matrices(matrix.clone()), zero.view())?;
        device.assign(hessian.view_mut().matrices(matrix.clone()).diagonal(), one.view())?;
        pull.iter_mut().try_for_each(|pull| device.assign(pull.view_mut().matrices(matrix.clone()), zero.view()))?;
    }
    Ok((Cholesky::new(device, hessian.view())?, failed.len()))
}

/// The unit of each span, and the start of [`State::scales`]: each block's unit, in a format that has any.
fn units(device: &Device, weights: View, rounding: Rounding, order: &Order) -> Result<(Vec<f32>, Tensor)> {
    let ([count, outputs, inputs], block) = (weights.shape(), rounding.block as usize);
    let Some(rule) = rounding.unit_rule() else {
        return Ok((Vec::new(), device.blank([count, inputs / block, outputs])?));
    };
    let largest = device.reduce(weights.reshaped([1, weights.size() / rule.span, rule.span]), Reduction::Amax)?;
    let units: Vec<_> = largest.par_iter().with_min_len(1 << 14).map(|&amax| rule.unit(amax)).collect();
    let spans: Vec<_> = order.blocks.iter().map(|index| index / (rule.span / block) as u32).collect();
    let by_span = device.upload([count, outputs, inputs / rule.span], &units)?;
    Ok((units, device.gather(by_span.view().transposed(), Gather { rows: Some(&spans), ..Gather::default() })?))
}

pub fn solve(device: &Device, problem: Problem, format: Format, model: Scalar) -> Result<Solution> {
    let Problem { weights, mut hessian, doubts, pull, metric } = problem;
    let ([count, outputs, inputs], block) = (weights.shape(), format.block());
    let largest = device.reduce(weights, Reduction::Amax)?;
    let divisors: Vec<_> = largest.chunks(outputs).flat_map(|rows| format.divisors(rows, model)).collect();

    let diagonals = device.download(hessian.view().diagonal())?;
    let damp = |(diagonal, doubt): (&[f32], &Doubt)| {
        let ridge = (DAMPING + doubt.ridge) * diagonal.iter().sum::<f32>() / inputs as f32;
        diagonal.iter().map(|value| value * (1.0 + doubt.shrinkage) + ridge).collect::<Vec<_>>()
    };
    let damped: Vec<_> = diagonals.chunks(inputs).zip(&doubts).flat_map(damp).collect();
    device.assign(hessian.view_mut().diagonal(), device.upload([count, 1, inputs], &damped)?.view())?;
    let order = Order::new(&diagonals, inputs, block);
    let in_order = Gather { rows: Some(&order.inputs), ..Gather::default() };
    let mut ordered = device.gather(hessian.view(), Gather { columns: Some(&order.inputs), ..in_order })?;
    drop(hessian);
    let mut pull = pull.map(|pull| device.gather(pull.view(), in_order)).transpose()?;
    let (cholesky, failures) = factor(device, &mut ordered, pull.as_mut())?;

    let (shape, rounding) = ([count, inputs, outputs], format.rounding(model));
    let (units, scales) = units(device, weights, rounding, &order)?;
    let mut state = State {
        errors: device.gather(weights.transposed(), in_order)?,
        carry: pull.as_ref().map_or_else(|| device.zeros(shape), |pull| cholesky.solve(device, pull.view()))?,
        rounded: device.blank(shape)?,
        offsets: device.blank(scales.shape())?,
        scales,
        divisors: device.upload([count, 1, outputs], &divisors)?,
    };
    if let Some(metric) = metric {
        for group in metric.groups() {
            metric.pass_on(device, &mut state.carry, group.clone())?;
            state.round(device, cholesky.lower.view(), group, rounding)?;
        }
    } else {
        state.round(device, cholesky.lower.view(), 0..outputs, rounding)?;
        // Only here: a sweep takes each output alone, and would undo what outputs passed on to each other.
        (0..SWEEPS).try_for_each(|_| state.refine(device, ordered.view(), pull.as_ref(), rounding))?;
    }
    let (values, scales) =
        (restore(device, &state.rounded, &order.inputs)?, restore(device, &state.scales, &order.blocks)?);
    let offsets = rounding.has_offsets().then(|| restore(device, &state.offsets, &order.blocks)).transpose()?;
    Ok(Solution { values, scales, offsets, units, divisors, format, model, failures })
}

/// The operands of [`Panel`], for all inputs and outputs.
struct State {
    errors: Tensor,
    carry: Tensor,
    rounded: Tensor,
    scales: Tensor,
    offsets: Tensor,
    divisors: Tensor,
}

fn panels(inputs: usize) -> impl Iterator<Item = Range<usize>> {
    (0..inputs).step_by(PANEL).rev().map(move |start| start..inputs.min(start + PANEL))
}

impl State {
    /// Moves each weight to its best value given all the others, which the first rounding could not know.
    fn refine(&mut self, device: &Device, hessian: View, pull: Option<&Tensor>, rounding: Rounding) -> Result<()> {
        let block = rounding.block as usize;
        panels(hessian.width()).try_for_each(|panel| {
            let mut gradient = device.product(hessian.rows(panel.clone()), self.errors.view(), Product::ASSIGN)?;
            pull.iter().try_for_each(|pull| device.add(gradient.view_mut(), 1.0, pull.view().rows(panel.clone())))?;
            device.refine_panel(Refinement {
                hessian: hessian.rows(panel.clone()).columns(panel.clone()),
                divisors: self.divisors.view(),
                scales: self.scales.view().rows(panel.start / block..panel.end / block),
                offsets: self.offsets.view().rows(panel.start / block..panel.end / block),
                errors: self.errors.view_mut().rows(panel.clone()),
                rounded: self.rounded.view_mut().rows(panel),
                rounding,
                gradient,
            })
        })
    }

    fn round(&mut self, device: &Device, lower: View, outputs: Range<usize>, rounding: Rounding) -> Result<()> {
        let (inputs, block) = (lower.width(), rounding.block as usize);
        for panel in panels(inputs) {
            if panel.end < inputs {
                let shares = lower.rows(panel.end..inputs).columns(panel.clone()).transposed();
                let errors = self.errors.view().rows(panel.end..inputs).columns(outputs.clone());
                device.multiply(
                    self.carry.view_mut().rows(panel.clone()).columns(outputs.clone()),
                    shares,
                    errors,
                    Product::ADD,
                )?;
            }
            let [weights, carry, rounded] = [&mut self.errors, &mut self.carry, &mut self.rounded]
                .map(|all| all.view_mut().rows(panel.clone()).columns(outputs.clone()));
            let [scales, offsets] = [&mut self.scales, &mut self.offsets]
                .map(|all| all.view_mut().rows(panel.start / block..panel.end / block).columns(outputs.clone()));
            device.round_panel(Panel {
                rounding,
                factor: lower.rows(panel.clone()).columns(panel.clone()),
                divisors: self.divisors.view().columns(outputs.clone()),
                scales,
                offsets,
                weights,
                carry,
                rounded,
            })?;
        }
        Ok(())
    }
}

impl Solution {
    /// The values with their blocks' offsets added back, if they have any.
    fn shifted(&self, device: &Device) -> Result<Option<Tensor>> {
        let Some(offsets) = &self.offsets else { return Ok(None) };
        let (mut values, blocks) = (device.copy(self.values.view())?, offsets.size());
        let by_block = values.view_mut().reshaped([1, blocks, self.format.block()]);
        device.add(by_block, 1.0, offsets.view().reshaped([1, blocks, 1]))?;
        Ok(Some(values))
    }

    /// Cuts all rows into stored matrices with the given numbers of rows.
    pub fn pack(&self, device: &Device, rows: impl Iterator<Item = usize>) -> Result<Vec<Packed>> {
        let shifted = self.shifted(device)?;
        let values = shifted.as_ref().unwrap_or(&self.values).view();
        let codes = device.pack(self.format.element(), values, self.scales.view(), &self.divisors)?;
        let scales = device.download(self.scales.view())?;
        let offsets = self.offsets.as_ref().map_or(Ok(Vec::new()), |offsets| device.download(offsets.view()))?;
        let scaling = Scaling { scales: &scales, offsets: &offsets, units: &self.units, divisors: &self.divisors };
        let row_bytes = codes.len() / self.divisors.len();
        let matrices: Vec<_> = rows.scan(0, |end, rows| Some(std::mem::replace(end, *end + rows)..*end)).collect();
        let pack = |rows: Range<usize>| {
            let codes = codes[rows.start * row_bytes..rows.end * row_bytes].to_vec();
            Packed::encode(self.format, self.model, codes, scaling.rows(rows))
        };
        Ok(matrices.into_par_iter().map(pack).collect())
    }
}
