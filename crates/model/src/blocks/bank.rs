//! A stack of MLPs: one dense MLP, or a layer's routed experts.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use latentq_checkpoint::Matrix;
use latentq_compute::{Activation, Device, Dispatch, Function, InputRows, Product, Routing, Tensor, View};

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

impl Bank {
    /// The width of its input and of its output.
    pub fn width(&self) -> usize {
        self.output.outputs()
    }

    /// Whether its experts are too many to be decoded all at once, so that a pass reads them as they are stored.
    pub fn goes_by_runs(&self, device: &Device) -> bool {
        self.input.count > 1 && (self.expanded_size() * size_of::<f32>()) as u64 > device.working_memory() / 2
    }

    /// Its weights, with any that a basis gives.
    fn expanded_size(&self) -> usize {
        self.output.size() * (self.activation.branches() + 1)
    }

    /// Whether a GPU has room for it as it is stored, which saves sending it again for each batch.
    fn fits_as_stored(&self, device: &Device) -> bool {
        let each: u64 =
            [&self.input, &self.output].into_iter().flat_map(|side| side.parts_of(0..1)).map(Matrix::bytes).sum();
        device.is_gpu() && each * self.input.count as u64 <= device.working_memory() / 4
    }

    /// One side's weights for a run of experts.
    fn projection(&self, run: &Run, own: &Linear, experts: Range<usize>) -> Result<Arc<Projection>> {
        let basis = self.basis.as_ref().filter(|_| own.id == self.input.id);
        let basis = basis.map(|basis| Basis { matrices: run.resolve(&basis.matrices).clone(), ..basis.clone() });
        let (linear, device) = (run.resolve(own), run.device);
        let by_runs = !self.stays_packed(run) && self.goes_by_runs(device);
        let load = || match &basis {
            Some(basis) => {
                let list: Vec<_> = experts.clone().collect();
                let whole = basis.expand(device, linear.load(device, &list)?.view(), &list)?;
                Projection::new(device.prepare(whole)?, linear, experts.clone())
            }
            None if by_runs => Projection::new(linear.hold(device, experts.clone())?, linear, experts.clone()),
            None => run.projection(linear, experts.clone()),
        };
        if by_runs && (basis.is_some() || linear.id != own.id || !self.fits_as_stored(device)) {
            return load().map(Arc::new);
        }
        run.keep((linear.id, [experts.start as u64, basis.as_ref().map_or(0, |basis| basis.matrices.id.0)]), load)
    }

    fn stays_packed(&self, run: &Run) -> bool {
        run.resident.keeps_packed && self.basis.is_none()
    }

    fn apply(&self, run: &Run, x: View, experts: Range<usize>, dispatch: Option<&Dispatch>) -> Result<Tensor> {
        let routed = |rows| dispatch.map(|dispatch| (dispatch, rows));
        let inner =
            self.projection(run, &self.input, experts.clone())?.apply(run.device, x, routed(InputRows::Tokens))?;
        let activated = run.device.activate(inner.view(), self.activation)?;
        drop(inner);
        self.projection(run, &self.output, experts)?.apply(run.device, activated.view(), routed(InputRows::Dispatched))
    }

    /// Every token through the bank's only MLP.
    pub(crate) fn forward(&self, run: &Run, x: View) -> Result<Tensor> {
        run.observe(&self.input, x, None)?;
        self.apply(run, x, 0..1, None)
    }

    /// The weighted sum of each token's experts.
    pub(crate) fn forward_routed(&self, run: &Run, x: View, routing: &Routing) -> Result<Tensor> {
        run.observe(&self.input, x, Some(routing))?;
        let (device, count) = (run.device, self.input.count);
        let fitting = device.working_memory() as usize / 64 / (self.expanded_size() / count);
        let at_once = if self.stays_packed(run) { count } else { fitting.max(1) };
        let mut total: Option<Tensor> = None;
        for experts in (0..count).step_by(at_once).map(|start| start..count.min(start + at_once)) {
            let Some(dispatch) = device.dispatch(routing, experts.clone())? else { continue };
            let part = device.combine(self.apply(run, x, experts, Some(&dispatch))?.view(), &dispatch)?;
            match &mut total {
                Some(total) => device.add(total.view_mut(), 1.0, part.view())?,
                None => total = Some(part),
            }
        }
        Ok(total.expect("every token has an expert"))
    }
}
