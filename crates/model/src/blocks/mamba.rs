//! Mamba-2.

use anyhow::Result;
use latentq_compute::{Function, Scan, Tensor, Update, View};

use super::recurrent::recur;
use super::{Convolution, Decay, Norm};
use crate::cache::Sequences;
use crate::{Linear, Run, Vector};

/// A selective state space with one rate of decay for each head.
pub struct Mamba {
    /// The gate; the inputs, `B` and `C`; the time steps.
    pub input: Linear,
    /// On the inputs, `B` and `C`.
    pub convolution: Convolution,
    /// The rate of forgetting.
    pub decay: Decay,
    /// The least and the greatest time step.
    pub step_bounds: (f32, f32),
    /// `D`: how much of its input each head passes on directly.
    pub skip: Vector,
    /// On each group's gated result.
    pub norm: Norm,
    /// The output projection.
    pub output: Linear,
    /// The number of heads.
    pub heads: usize,
    /// The width of each.
    pub head_width: usize,
    /// Runs of heads that share `B` and `C`.
    pub groups: usize,
    /// The width of `B` and of `C`.
    pub state_width: usize,
}

impl Mamba {
    pub(crate) fn forward(&self, run: &Run, x: View, sequences: &mut Sequences) -> Result<Tensor> {
        let (device, projected) = (run.device, run.project(&self.input, x)?);
        let (inner, shared) = (self.heads * self.head_width, self.groups * self.state_width);
        let [gate, mixed, steps] = projected.view().split([inner, inner + 2 * shared, self.heads]);
        let mut convolved = self.convolution.apply(run, mixed, sequences)?;
        let [inputs, keys, queries] = convolved.view().split([inner, shared, shared]);

        let steps = self.decay.step(run, steps.heads(1), self.step_bounds)?;
        let mut values = device.copy(inputs.heads(self.head_width))?;
        device.scale(values.view_mut(), steps.view())?;
        let log_decay = self.decay.times_rate(run, steps, -1.0)?;
        let (queries, keys) = (queries.heads(self.state_width), keys.heads(self.state_width));
        let scan = Scan {
            queries,
            keys,
            values: values.view(),
            log_decay: log_decay.view(),
            strength: None,
            length: sequences.length,
        };
        let mut results = recur(run, scan, sequences)?.joined();

        device.scale(
            convolved.view_mut().columns(0..inner).heads(self.head_width),
            run.vector(&self.skip, self.heads)?.view(),
        )?;
        device.add(results.view_mut(), 1.0, convolved.view().columns(0..inner))?;
        device.update(results.view_mut(), Update::Multiply, Function::Silu, gate)?;
        run.project(&self.output, self.norm.apply(run, results.view().heads(inner / self.groups))?.view().joined())
    }
}
