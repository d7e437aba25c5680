//! A stack of MLPs: one dense MLP, or a layer's routed experts.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use latentq_compute::{Activation, Device, Function, Groups, Product, Routes, Tensor, View};

use crate::run::Projection;
use crate::{Linear, Run, Vector};

/// Matrices that experts' gate and up matrices are built from: `W = coefficients · function(Σ mix · basis)`.
#[derive(Clone, Debug)]
pub struct Basis {
    /// The gate's and the up matrix's bases, each `[bases × neurons, width]`.
    pub matrices: Linear,
    /// For the gate and for up, `[experts, bases]`.
    pub mixes: [Vector; 2],
    /// Applied to each weight of a mix.
    pub function: Function,
}

impl Basis {
    /// What some experts' coefficients multiply, for the gate (`branch` 0) or up: `[experts, neurons, width]`.
    pub fn features(&self, device: &Device, branch: usize, experts: &[usize]) -> Result<Tensor> {
        let (mixes, matrix, bases) =
            (self.mixes[branch].values()?, &self.matrices.parts()[branch], self.mixes[branch].tensor.spec.shape[1]);
        let chosen: Vec<_> = experts.iter().flat_map(|expert| &mixes[expert * bases..][..bases]).copied().collect();
        let (mixes, flat) = (device.upload([1, experts.len(), bases], &chosen)?, [1, bases, matrix.size() / bases]);
        let matrices = device.load([1, matrix.rows, matrix.columns], &[matrix.stored()?])?.reshaped(flat);
        let mixed = device.product(mixes.view(), matrices.view(), Product::ASSIGN.exact())?;
        Ok(device.apply(self.function, mixed.view())?.reshaped([experts.len(), matrix.rows / bases, matrix.columns]))
    }

    /// The whole gate and up matrices of some experts, from their `[experts, 2 × neurons, neurons]` coefficients.
    pub fn expand(&self, device: &Device, coefficients: View, experts: &[usize]) -> Result<Tensor> {
        let [count, rows, neurons] = coefficients.shape();
        let mut whole = device.blank([count, rows, self.matrices.inputs()])?;
        for branch in 0..2 {
            let (rows, features) = (branch * neurons..(branch + 1) * neurons, self.features(device, branch, experts)?);
            device.multiply(
                whole.view_mut().rows(rows.clone()),
                coefficients.rows(rows),
                features.view(),
                Product::ASSIGN.exact(),
            )?;
        }
        Ok(whole)
    }
}

/// MLPs of one shape.
#[derive(Clone, Debug)]
pub struct Bank {
    /// The gate (if any) and up matrices or, with a basis, their coefficients.
    pub input: Linear,
    /// The down matrices.
    pub output: Linear,
    /// What comes between.
    pub activation: Activation,
    /// What the input's coefficients multiply.
    pub basis: Option<Basis>,
}

/// Tokens sorted by expert, for one run of experts.
struct Dispatch {
    ends: Vec<usize>,
    sources: Vec<u32>,
    /// For each route, the row of its result, and its weight if its expert is in the run.
    picks: Vec<u32>,
    weights: Vec<f32>,
}

impl Dispatch {
    fn new(routes: &Routes, experts: Range<usize>, alignment: usize) -> Self {
        let local = |expert: u32| (expert as usize).checked_sub(experts.start).filter(|&index| index < experts.len());
        let (mut next, mut ends) = (vec![0usize; experts.len()], Vec::with_capacity(experts.len()));
        routes.experts.iter().filter_map(|&expert| local(expert)).for_each(|index| next[index] += 1);
        for count in &mut next {
            let start = ends.last().copied().unwrap_or(0);
            ends.push(start + std::mem::replace(count, start).next_multiple_of(alignment));
        }
        let (rows, count) = (ends[ends.len() - 1], routes.experts.len());
        let mut dispatch = Self { ends, sources: vec![0; rows], picks: vec![0; count], weights: vec![0.0; count] };
        for (token, experts) in routes.experts.chunks(routes.per_token).enumerate() {
            for (route, index) in
                (token * routes.per_token..).zip(experts).filter_map(|(route, &expert)| Some((route, local(expert)?)))
            {
                (dispatch.sources[next[index]], dispatch.picks[route]) = (token as u32, next[index] as u32);
                dispatch.weights[route] = routes.weights[route];
                next[index] += 1;
            }
        }
        dispatch
    }
}

impl Bank {
    /// The width of its input and of its output.
    pub fn width(&self) -> usize {
        self.output.outputs()
    }

    /// One side's weights for a run of experts. They stay resident only if the whole bank would fit.
    fn projection(&self, run: &Run, linear: &Linear, experts: Range<usize>) -> Result<Arc<Projection>> {
        let basis = self.basis.as_ref().filter(|_| linear.id == self.input.id);
        let basis = basis.map(|basis| Basis { matrices: run.resolve(&basis.matrices).clone(), ..basis.clone() });
        let (linear, device) = (run.resolve(linear), run.device);
        let load = || {
            let list: Vec<_> = experts.clone().collect();
            let stored = linear.load(device, &list)?;
            let whole = basis.as_ref().map(|basis| basis.expand(device, stored.view(), &list)).transpose()?;
            Projection::new(device, whole.unwrap_or(stored), linear, experts.clone())
        };
        if self.input.count > 1 && self.size() * size_of::<f32>() > device.working_memory() as usize / 2 {
            return load().map(Arc::new);
        }
        run.keep((linear.id, [experts.start as u64, basis.as_ref().map_or(0, |basis| basis.matrices.id.0)]), load)
    }

    fn size(&self) -> usize {
        self.output.size() * (self.activation.branches() + 1)
    }

    fn apply(&self, run: &Run, x: View, experts: Range<usize>, groups: Option<Groups>) -> Result<Tensor> {
        let inner = self.projection(run, &self.input, experts.clone())?.apply(run.device, x, groups)?;
        let activated = run.device.activate(inner.view(), self.activation)?;
        drop(inner);
        let groups = groups.map(|groups| Groups { sources: None, ..groups });
        self.projection(run, &self.output, experts)?.apply(run.device, activated.view(), groups)
    }

    /// Every token through the bank's only MLP.
    pub(crate) fn forward(&self, run: &Run, x: View) -> Result<Tensor> {
        run.observe(&self.input, x, None)?;
        self.apply(run, x, 0..1, None)
    }

    /// The weighted sum of each token's experts.
    pub(crate) fn forward_routed(&self, run: &Run, x: View, routes: &Routes) -> Result<Tensor> {
        run.observe(&self.input, x, Some(routes))?;
        let (device, count) = (run.device, self.input.count);
        let at_once = (device.working_memory() as usize / 64 / (self.size() / count)).max(1);
        let mut total: Option<Tensor> = None;
        for experts in (0..count).step_by(at_once).map(|start| start..count.min(start + at_once)) {
            let Dispatch { ends, sources, picks, weights } =
                Dispatch::new(routes, experts.clone(), device.group_alignment());
            if sources.is_empty() {
                continue;
            }
            let results = self.apply(run, x, experts, Some(Groups { ends: &ends, sources: Some(&sources) }))?;
            let part = device.combine(results.view(), &picks, &weights, routes.per_token)?;
            match &mut total {
                Some(total) => device.add(total.view_mut(), 1.0, part.view())?,
                None => total = Some(part),
            }
        }
        Ok(total.expect("every token has an expert"))
    }
}
