//! Multi-head latent attention with no position embedding.

use anyhow::Result;
use latentq_compute::{Function, Product, Tensor, Update, View};

use super::Norm;
use crate::cache::{Sequences, attend_to_pasts};
use crate::{Linear, Run};

/// From this many queries on, expanding the cache costs less than attending in the compressed space.
const LEAST_TO_EXPAND: usize = 64;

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
    pub(crate) fn forward(&self, run: &Run, x: View, sequences: &mut Sequences) -> Result<Tensor> {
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

        let (compressed, length) = (self.norm.apply(run, compressed)?, sequences.length);
        let attended = if sequences.pasts.is_empty() {
            let (keys, expanded) = self.expand(run, [compressed.view(), shared_key])?;
            device.attend(queries, keys.view(), self.values(&expanded), length, self.scale())?
        } else {
            self.attend_to_cache(run, queries, &sequences.remember(device, [compressed.view(), shared_key])?)?
        };
        let mut attended = attended.joined();
        if self.gated {
            device.update(attended.view_mut(), Update::Multiply, Function::Sigmoid(1.0), gate)?;
        }
        run.project(&self.output, attended.view())
    }

    fn scale(&self) -> f32 {
        ((self.key_width + self.shared_key_width) as f32).sqrt().recip()
    }

    /// Whole keys, and each head's own key and value.
    fn expand(&self, run: &Run, [compressed, shared_key]: [View; 2]) -> Result<(Tensor, Tensor)> {
        let (device, own, width) = (run.device, self.key_width, self.key_width + self.shared_key_width);
        let expanded = run.project(&self.expand, compressed)?.heads(self.expand.outputs() / self.heads);
        let mut keys = device.blank_result([compressed.lines(), self.heads, width])?;
        device.assign(keys.view_mut().columns(0..own), expanded.view().columns(0..own))?;
        device.assign(keys.view_mut().columns(own..width), shared_key.heads(self.shared_key_width))?;
        Ok((keys, expanded))
    }

    fn values<'a>(&self, expanded: &'a Tensor) -> View<'a> {
        expanded.view().columns(self.key_width..expanded.width())
    }

    /// Each sequence has a row of compressed values and shared key for every token.
    fn attend_to_cache(&self, run: &Run, queries: View, rows: &[View]) -> Result<Tensor> {
        let (device, [tokens, heads, width], rank) = (run.device, queries.shape(), self.expand.inputs());
        let room = device.working_memory() as usize / if device.is_gpu() { 8 } else { 1024 };
        let fits = rows[0].lines() * (self.expand.outputs() + heads * width) * size_of::<f32>() <= room;
        // An engine that rounds the expansion's inputs has to expand too.
        if fits && tokens / rows.len() >= LEAST_TO_EXPAND || self.expand.parts()[0].has_input_scale() {
            let expand = |rows: &View| self.expand(run, rows.split([rank, self.shared_key_width]));
            let expanded = rows.iter().map(expand).collect::<Result<Vec<_>>>()?;
            let pasts: Vec<_> = expanded.iter().map(|(keys, expanded)| [keys.view(), self.values(expanded)]).collect();
            return attend_to_pasts(device, queries, &pasts, self.scale());
        }
        // Queries go into the compressed space and results come out of it, so all heads read the same short rows.
        let (linear, each) = (run.resolve(&self.expand), self.expand.outputs() / heads);
        let matrices =
            run.keep((linear.id, [u64::MAX; 2]), || Ok(linear.load(device, &[0])?.reshaped([heads, each, rank])))?;
        let [own, shared] = queries.split([self.key_width, self.shared_key_width]);
        let (mut absorbed, exact) = (device.blank([tokens, heads, rows[0].width()])?, Product::ASSIGN.exact());
        let to_keys = matrices.view().rows(0..self.key_width);
        device.multiply(absorbed.view_mut().columns(0..rank).regrouped(), own.regrouped(), to_keys, exact)?;
        device.assign(absorbed.view_mut().columns(rank..rows[0].width()), shared)?;
        let pasts: Vec<_> =
            rows.iter().map(|rows| [rows.heads(rows.width()), rows.columns(0..rank).heads(rank)]).collect();
        let mixed = attend_to_pasts(device, absorbed.view(), &pasts, self.scale())?;
        let (mut out, to_values) =
            (device.blank([tokens, heads, each - self.key_width])?, matrices.view().rows(self.key_width..each));
        device.multiply(out.view_mut().regrouped(), mixed.view().regrouped(), to_values.transposed(), exact)?;
        Ok(out)
    }
}
