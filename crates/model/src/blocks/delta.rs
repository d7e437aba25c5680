//! The gated delta rule: Kimi's KDA and Qwen's Gated DeltaNet.

use anyhow::Result;
use latentq_compute::{Function, Gather, Scan, Tensor, Update, View};

use super::recurrent::recur;
use super::{Convolution, Decay, Norm};
use crate::cache::Sequences;
use crate::{Id, Linear, Run};

/// Under the square root when queries and keys are scaled to unit length.
const UNIT_LENGTH_EPSILON: f32 = 1e-6;

/// How a family projects the recurrence's inputs.
pub enum DeltaInputs {
    /// A decay for each key channel, and a sigmoid gate on the result.
    Kimi {
        /// Queries, keys, values, the gate if it has full rank, the compressed decays, and the write strengths.
        input: Linear,
        /// Expands the decays.
        decay: Linear,
        /// The two factors of a low-rank gate.
        gate: Option<[Linear; 2]>,
    },
    /// A decay for each head, and a SiLU gate on the result.
    Qwen {
        /// Queries, keys, values and the gate.
        input: Linear,
        /// Write strengths and decays.
        rates: Linear,
        /// Whether both projections list all of one key head's outputs before the next one's.
        by_key_head: bool,
    },
}

/// Linear attention whose state forgets, and overwrites what it holds for each key.
pub struct Delta {
    /// The input projections.
    pub inputs: DeltaInputs,
    /// On queries, keys and values.
    pub convolution: Convolution,
    /// The rate of forgetting.
    pub decay: Decay,
    /// The least logarithm of a decay. It selects the sigmoid form.
    pub decay_floor: Option<f32>,
    /// On each head's result.
    pub norm: Norm,
    /// The output projection.
    pub output: Linear,
    /// Value heads.
    pub heads: usize,
    /// Query and key heads.
    pub key_heads: usize,
    /// The width of a query or a key.
    pub key_width: usize,
    /// The width of a value.
    pub value_width: usize,
    pub(crate) id: Id,
}

impl Delta {
    pub(crate) fn forward(&self, run: &Run, x: View, sequences: &mut Sequences) -> Result<Tensor> {
        let (channels, inner) = (self.convolution.channels(), self.heads * self.value_width);
        match &self.inputs {
            DeltaInputs::Kimi { input, decay, gate } => {
                let projected = run.project(input, x)?;
                let [mixed, full_gate, decays, strengths] = projected.view().split([
                    channels,
                    if gate.is_some() { 0 } else { inner },
                    decay.inputs(),
                    self.heads,
                ]);
                let decays = run.project_precisely(decay, decays)?;
                let gate = gate.as_ref().map(|[down, up]| run.project(up, run.project(down, x)?.view())).transpose()?;
                let gate = (Function::Sigmoid(1.0), gate.as_ref().map_or(full_gate, Tensor::view));
                self.mix(run, mixed, [strengths, decays.view()], gate, sequences)
            }
            DeltaInputs::Qwen { input, rates, by_key_head } => {
                let (mut projected, mut rates) = (run.project(input, x)?, run.project_precisely(rates, x)?);
                if *by_key_head {
                    let (shared, values) = (self.heads / self.key_heads, inner / self.key_heads);
                    projected = self.ungroup(run, &projected, &[self.key_width, self.key_width, values, values])?;
                    rates = self.ungroup(run, &rates, &[shared, shared])?;
                }
                let [mixed, gate] = projected.view().split([channels, inner]);
                self.mix(run, mixed, rates.view().split([self.heads; 2]), (Function::Silu, gate), sequences)
            }
        }
    }

    /// Turns a run of fields for each key head into each field for all key heads.
    fn ungroup(&self, run: &Run, x: &Tensor, fields: &[usize]) -> Result<Tensor> {
        let (stride, mut start, mut columns) = (x.width() / self.key_heads, 0, Vec::new());
        for field in fields {
            columns.extend(
                (0..self.key_heads)
                    .flat_map(|head| head * stride + start..head * stride + start + field)
                    .map(|at| at as u32),
            );
            start += field;
        }
        run.device.gather(x.view(), Gather { columns: Some(&columns), ..Gather::default() })
    }

    fn mix(
        &self,
        run: &Run,
        mixed: View,
        [strengths, decays]: [View; 2],
        gate: (Function, View),
        sequences: &mut Sequences,
    ) -> Result<Tensor> {
        let (device, key_heads, width) = (run.device, self.key_heads, self.key_width as f32);
        let convolved = self.convolution.apply(run, mixed, sequences)?;
        let [probes, values] = convolved.view().split([2 * key_heads * self.key_width, self.heads * self.value_width]);
        // Unit length is an RMS norm over the root of the width. Queries are divided by that root once more.
        let gains = run.constant(self.id, 2 * key_heads, || {
            Ok([width.recip(), width.sqrt().recip()].map(|gain| vec![gain; key_heads * self.key_width]).concat())
        })?;
        let probes = device.normalize(probes.heads(self.key_width), gains.view(), UNIT_LENGTH_EPSILON / width)?;
        let log_decay = self.decay.logarithm(run, decays.heads(decays.width() / self.heads), self.decay_floor)?;
        let strengths = device.apply(Function::Sigmoid(1.0), strengths)?;
        let scan = Scan {
            queries: probes.view().rows(0..key_heads),
            keys: probes.view().rows(key_heads..2 * key_heads),
            values: values.heads(self.value_width),
            log_decay: log_decay.view(),
            strength: Some(strengths.view().heads(1)),
            length: sequences.length,
        };
        let mut results = self.norm.apply(run, recur(run, scan, sequences)?.view())?.joined();
        device.update(results.view_mut(), Update::Multiply, gate.0, gate.1)?;
        run.project(&self.output, results.view())
    }
}
