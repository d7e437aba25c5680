//! Multi-head latent attention with no position embedding.

use anyhow::Result;
use latentq_compute::{Function, Tensor, Update, View};

use super::Norm;
use crate::{Linear, Run};

/// Attention whose keys and values are expanded from one short vector for each token.
pub struct LatentAttention {
    /// The queries or their compressed form; the compressed keys and values; the shared key; the gate, if any.
    pub input: Linear,
    /// The norm and the projection that expand compressed queries.
    pub query: Option<(Norm, Linear)>,
    /// The norm on the compressed keys and values.
    pub norm: Norm,
    /// Gives each head's key, then its value.
    pub expand: Linear,
    /// The output projection.
    pub output: Linear,
    /// The number of heads.
    pub heads: usize,
    /// The width of a head's own part of its key.
    pub key_width: usize,
    /// The width of the part of the key that all heads share.
    pub shared_key_width: usize,
    /// Whether a sigmoid gates the result.
    pub gated: bool,
}

impl LatentAttention {
    pub(crate) fn forward(&self, run: &Run, x: View, length: usize) -> Result<Tensor> {
        let (device, projected, width) =
            (run.device, run.project(&self.input, x)?, self.key_width + self.shared_key_width);
        let gate_width = if self.gated { self.output.inputs() } else { 0 };
        let [queries, compressed, shared_key, gate] = projected.view().split([
            self.input.parts()[0].rows,
            self.expand.inputs(),
            self.shared_key_width,
            gate_width,
        ]);
        let expanded_queries = match &self.query {
            Some((norm, expand)) => Some(run.project(expand, norm.apply(run, queries)?.view())?),
            None => None,
        };
        let queries = expanded_queries.as_ref().map_or(queries, Tensor::view).heads(width);

        let expanded = run.project(&self.expand, self.norm.apply(run, compressed)?.view())?;
        let value_width = self.output.inputs() / self.heads;
        let [own_keys, values] =
            expanded.view().heads(self.key_width + value_width).split([self.key_width, value_width]);
        let mut keys = device.blank(queries.shape())?;
        device.assign(keys.view_mut().columns(0..self.key_width), own_keys)?;
        device.assign(keys.view_mut().columns(self.key_width..width), shared_key.heads(self.shared_key_width))?;

        let mut attended = device.attend(queries, keys.view(), values, length, (width as f32).sqrt().recip())?.joined();
        if self.gated {
            device.update(attended.view_mut(), Update::Multiply, Function::Sigmoid(1.0), gate)?;
        }
        run.project(&self.output, attended.view())
    }
}
