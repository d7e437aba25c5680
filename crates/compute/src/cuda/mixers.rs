//! The operations that cross tokens: attention and the chunked scan.

use anyhow::{Result, ensure};
use latentq_kernels::Source;

use super::Cuda;
use super::arguments::{ByValue, RawView, address, blocks, warp_per_row};
use crate::{Backend, Gather, Precision, Product, Scan, Tensor, View};

/// The scores that exist at one time.
const BAND_SCORES: usize = 1 << 27;
const CHUNK: usize = 16;
/// A warp keeps its part of the state in registers.
const MAX_KEY_WIDTH: usize = 224;

/// The kernels' `Scan`.
#[derive(Clone, Copy)]
#[repr(C)]
struct RawScan {
    views: [RawView; 5],
    length: i32,
    chunks: i32,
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
        let ([tokens, heads, _], key_heads, widths) = (queries.shape, keys.shape[1], [keys.width(), values.width()]);
        assert!(queries.width() == widths[0] && tokens.is_multiple_of(length) && heads.is_multiple_of(key_heads));
        if self.precision == Precision::Exact || widths.iter().any(|width| !width.is_multiple_of(16) || *width > 256) {
            return self.attend_in_bands(queries, keys, values, length, scale);
        }
        let (keys, values) = (self.narrow(keys, Gather::default())?, self.narrow(values, Gather::default())?);
        let out = self.gpu.blank([tokens, heads, widths[1]])?;
        // Two tiles of 32 padded keys and values, in BF16.
        let config =
            blocks([tokens / length * heads, length.div_ceil(128)], [32, 8], 32 * (widths[0] + widths[1] + 16));
        self.gpu.launch(
            Source::Attention(widths),
            "attend",
            config,
            &[
                &out.raw(),
                &queries.raw_rows(),
                &address(&keys),
                &address(&values),
                &(key_heads as i32),
                &(length as i32),
                &scale,
            ],
        )?;
        Ok(out)
    }

    /// Through cuBLAS, for full precision and for any widths.
    fn attend_in_bands(&self, queries: View, keys: View, values: View, length: usize, scale: f32) -> Result<Tensor> {
        let ([tokens, heads, _], [_, key_heads, width]) = (queries.shape, values.shape);
        let [queries, keys, values] = [queries, keys, values].map(|x| self.by_key_head(x, key_heads, length));
        let (queries, keys, values, group) = (queries?, keys?, values?, heads / key_heads);
        let mut out = self.gpu.blank([queries.shape[0], length * group, width])?;
        let band = (BAND_SCORES / (tokens * heads)).clamp(1, 512).next_multiple_of(32);
        for start in (0..length).step_by(band) {
            let seen = length.min(start + band);
            let rows = start * group..seen * group;
            let mut scores = self.gpu.blank([queries.shape[0], rows.len(), seen])?;
            let (queries, keys) = (queries.view().rows(rows.clone()), keys.view().rows(0..seen));
            self.multiply(scores.view_mut(), queries, keys.transposed(), Product::ASSIGN.scaled(scale))?;
            self.gpu.launch(
                Source::Rows,
                "causal_softmax",
                warp_per_row(scores.lines(), 0),
                &[&scores.raw(), &(start as i32), &(group as i32)],
            )?;
            self.multiply(out.view_mut().rows(rows), scores.view(), values.view().rows(0..seen), Product::ASSIGN)?;
        }
        let by_token = out.view().reshaped([key_heads, tokens, group * width]).regrouped();
        Ok(self.gather(by_token, Gather::default())?.reshaped([tokens, heads, width]))
    }

    pub(super) fn scan_chunks(&self, scan: Scan, states: &mut Tensor) -> Result<Tensor> {
        assert_eq!(states.shape, scan.state_shape());
        let ([tokens, heads, value_width], key_width) = (scan.values.shape, scan.keys.width().next_multiple_of(16));
        ensure!(key_width <= MAX_KEY_WIDTH, "recurrent keys wider than {MAX_KEY_WIDTH} need --device cpu");
        let source = Source::Scan { key_width, exact: self.precision == Precision::Exact };
        let (sequences, chunks) = (tokens / scan.length, scan.length.div_ceil(CHUNK));
        let mut log_decay = scan.log_decay.raw_rows();
        log_decay.strides[2] = (scan.log_decay.width() > 1).into();
        let strength = scan.strength.map_or_else(RawView::default, |strength| strength.raw());
        let views = [scan.queries.raw_rows(), scan.keys.raw_rows(), scan.values.raw_rows(), log_decay, strength];
        let raw = ByValue(RawScan { views, length: scan.length as i32, chunks: chunks as i32 });

        let mixings = self.gpu.allocate::<f32>(sequences * chunks * heads * 2 * CHUNK * CHUNK)?;
        self.gpu.launch(
            source,
            "mix_chunks",
            blocks([sequences * chunks, heads], [CHUNK, CHUNK], 0),
            &[&address(&mixings), &raw],
        )?;
        let (out, warps) = (self.gpu.blank(scan.values.shape)?, value_width.div_ceil(16).min(8));
        let shared = 2 * CHUNK * (key_width + 8) + key_width * (CHUNK + 3) + 2 * CHUNK * CHUNK;
        let config = blocks([sequences * heads, value_width.div_ceil(16 * warps)], [32, warps], shared);
        self.gpu.launch(source, "run_chunks", config, &[&out.raw(), &states.raw(), &address(&mixings), &raw])?;
        Ok(out)
    }
}
