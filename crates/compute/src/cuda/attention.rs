//! Launches of attention: fused where the widths allow, in bands elsewhere, and in spans for single tokens.

use anyhow::Result;
use latentq_kernels::Source;

use super::Cuda;
use super::arguments::{ByValue, RawView, batch, blocks, volume, warp_per_row};
use crate::{Backend, Gather, Product, Tensor, View};

/// The scores that exist at one time.
const BAND_SCORES: usize = 1 << 27;
/// Queries in a block of the fused kernels.
const QUERIES: usize = 128;

/// The kernels' `Attention`.
#[derive(Clone, Copy)]
#[repr(C)]
struct RawAttention {
    views: [RawView; 3],
    length: i32,
    past: i32,
    scale: f32,
}

impl Cuda {
    /// Turns `[tokens, heads, width]` into a matrix for each key head and sequence, with a row for each token and head.
    fn by_key_head(&self, x: View, key_heads: usize, length: usize) -> Result<Tensor> {
        let [tokens, heads, width] = x.shape;
        let dense = (!x.is_dense() && heads > key_heads).then(|| self.gather(x, Gather::default())).transpose()?;
        let x = dense.as_ref().map_or(x, Tensor::view);
        let x = if heads > key_heads { x.reshaped([tokens, key_heads, heads / key_heads * width]) } else { x };
        Ok(self.gather(x.regrouped(), Gather::default())?.reshaped([
            key_heads * tokens / length,
            length * heads / key_heads,
            width,
        ]))
    }

    pub(super) fn attend_causally(
        &self,
        queries: View,
        keys: View,
        values: View,
        length: usize,
        scale: f32,
    ) -> Result<Tensor> {
        let ([tokens, heads, _], widths) = (queries.shape, [keys.width(), values.width()]);
        let past = keys.shape[0] - tokens;
        assert!(queries.width() == widths[0] && tokens.is_multiple_of(length) && heads.is_multiple_of(keys.shape[1]));
        assert!(values.shape[0] == keys.shape[0] && (past == 0 || tokens == length));
        let suit = |step: usize| widths.iter().all(|width| width.is_multiple_of(step) && *width <= 256);
        if !self.is_fast() || !suit(16) {
            return self.attend_in_bands(queries, keys, values, length, scale);
        }
        // Two tiles each of keys and values; on Hopper also the queries, and room to align them.
        let (source, shared_bytes) = match self.gpu.capability == 90 && suit(64) {
            true => (Source::HopperAttention(widths), 2 * QUERIES * widths[0] + 320 * (widths[0] + widths[1]) + 1024),
            false => (Source::Attention(widths), 128 * (widths[0] + widths[1] + 16)),
        };
        let out = self.blank_result([tokens, heads, widths[1]])?;
        let config = blocks([tokens / length * heads, length.div_ceil(QUERIES)], [32, 8], shared_bytes / 4);
        self.with_type([queries, keys, values], true, |views| {
            let all = RawAttention { views: views.map(|x| x.raw()), length: length as i32, past: past as i32, scale };
            self.gpu.launch(source, "attend", config, &[&out.raw(), &ByValue(all)])
        })?;
        Ok(out)
    }

    /// Through cuBLAS, for full precision and for any widths.
    fn attend_in_bands(&self, queries: View, keys: View, values: View, length: usize, scale: f32) -> Result<Tensor> {
        let ([tokens, heads, _], [_, key_heads, width]) = (queries.shape, values.shape);
        let past = keys.shape[0] - tokens;
        let [queries, keys, values] =
            [(queries, 0), (keys, past), (values, past)].map(|(x, past)| self.by_key_head(x, key_heads, past + length));
        let (queries, keys, values, group) = (queries?, keys?, values?, heads / key_heads);
        let mut out = self.gpu.blank([queries.shape[0], length * group, width])?;
        let band = (BAND_SCORES / ((past + tokens) * heads)).clamp(1, 512).next_multiple_of(32);
        for start in (0..length).step_by(band) {
            let end = length.min(start + band);
            let (rows, seen) = (start * group..end * group, past + end);
            let mut scores = self.gpu.blank([queries.shape[0], rows.len(), seen])?;
            let (queries, keys) = (queries.view().rows(rows.clone()), keys.view().rows(0..seen));
            self.multiply(scores.view_mut(), queries, keys.transposed(), Product::ASSIGN.scaled(scale))?;
            self.gpu.launch(
                Source::Rows,
                "causal_softmax",
                warp_per_row(scores.lines(), 0),
                &[&scores.raw(), &((past + start) as i32), &(group as i32)],
            )?;
            self.multiply(out.view_mut().rows(rows), scores.view(), values.view().rows(0..seen), Product::ASSIGN)?;
        }
        let by_token = out.view().reshaped([key_heads, tokens, group * width]).regrouped();
        Ok(self.gather(by_token, Gather::default())?.reshaped([tokens, heads, width]))
    }

    pub(super) fn attend_in_spans(&self, queries: View, pasts: &[[View; 2]], scale: f32) -> Result<Tensor> {
        let ([sequences, heads, _], width) = (queries.shape, pasts[0][1].width());
        assert!(pasts.len() == sequences && pasts.iter().all(|[keys, values]| keys.shape[..2] == values.shape[..2]));
        assert!(pasts[0][0].width() == queries.width() && heads.is_multiple_of(pasts[0][0].shape[1]));
        let longest = pasts.iter().map(|[keys, _]| keys.shape[0]).max().unwrap_or(0);
        let span: usize = if longest * sequences > 8192 { 128 } else { 32 };
        let [keys, values] = [0, 1].map(|side| batch(pasts.iter().map(|past| past[side].raw())));
        let parts = self.blank([sequences * heads, longest.div_ceil(span), width.next_multiple_of(4) + 4])?;
        let config = volume([parts.shape[1], heads.div_ceil(8), sequences], [32, heads.min(8), 1]);
        let (out, span) = (self.blank_result([sequences, heads, width])?, span as i32);
        self.gpu.launch(
            Source::Latest,
            "attend_spans",
            config,
            &[&parts.raw(), &queries.raw(), &keys, &values, &span, &scale],
        )?;
        let config = blocks([sequences * heads, width.div_ceil(32)], [32, 8], 0);
        self.gpu.launch(Source::Latest, "merge_spans", config, &[&out.raw(), &parts.raw(), &keys, &span])?;
        Ok(out)
    }
}
