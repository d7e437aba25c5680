//! Launches of the recurrent layers' kernels: the convolution, the chunked scan and the single step.

use anyhow::{Result, ensure};
use latentq_kernels::Source;

use super::Cuda;
use super::arguments::{ByValue, RawView, address, batch, blocks, four_per_thread};
use crate::{Backend, Scan, Tensor, View, ViewMut};

const CHUNK: usize = 16;
/// A warp keeps its part of the state in registers.
const MAX_KEY_WIDTH: usize = 224;
const MAX_WARPS: usize = 8;
/// Warps beside those, which only fetch.
const LOADERS: usize = 2;
/// The prepared chunks that exist at one time.
const PREPARED_BYTES: usize = 512 << 20;

/// The kernels' `Scan`.
#[derive(Clone, Copy)]
#[repr(C)]
struct RawScan {
    views: [RawView; 5],
    length: i32,
    start: i32,
    chunks: i32,
}

fn raw(scan: &Scan, start: usize, chunks: usize) -> ByValue<RawScan> {
    let views = [Some(scan.queries), Some(scan.keys), Some(scan.values), Some(scan.log_decay), scan.strength];
    let views = views.map(|view| view.map_or_else(RawView::default, |view| view.raw()));
    ByValue(RawScan { views, length: scan.length as i32, start: start as i32, chunks: chunks as i32 })
}

impl Cuda {
    pub(super) fn convolve_runs(&self, x: View, taps: View, pasts: &[ViewMut]) -> Result<Tensor> {
        let ([sequences, length, channels], span) = (x.shape, taps.shape[1] - 1);
        assert!(taps.width() == channels && [0, sequences].contains(&pasts.len()));
        assert!(pasts.iter().all(|past| past.shape == [1, span - 1, channels]));
        let (out, pasts) = (self.blank_result(x.shape)?, batch(pasts.iter().map(ViewMut::raw)));
        let config = four_per_thread([sequences, length.div_ceil(span.max(8)), channels], x);
        self.gpu.launch(Source::Convolution(span), "convolve", config, &[&out.raw(), &x.raw(), &taps.raw(), &pasts])?;
        Ok(out)
    }

    /// The kernels for a scan, and the bytes of one of their `Chunk`s with some tiles of values.
    fn scan_source(&self, scan: &Scan) -> Result<(Source, impl Fn(usize) -> usize)> {
        let (key_width, exact) = (scan.keys.width().next_multiple_of(16), !self.is_fast());
        let bytes =
            move |tiles: usize| (3 * key_width / 16 + 2 + tiles) * if exact { 1024 } else { 512 } + 4 * key_width;
        let stages = (self.gpu.shared_bytes / bytes(MAX_WARPS)).min(if exact { 2 } else { 4 });
        ensure!(key_width <= MAX_KEY_WIDTH && stages > 1, "recurrent keys of width {key_width} need --device cpu");
        Ok((Source::Scan { key_width, exact, stages }, bytes))
    }

    pub(super) fn scan_chunks(&self, scan: Scan, states: &mut Tensor) -> Result<Tensor> {
        assert_eq!(states.shape, scan.state_shape());
        let ((source, bytes), [tokens, heads, value_width]) = (self.scan_source(&scan)?, scan.values.shape);
        let Source::Scan { stages, .. } = source else { unreachable!("a scan's source") };
        let (sequences, tiles, all) = (tokens / scan.length, value_width.div_ceil(16), scan.length.div_ceil(CHUNK));
        // Chunks follow one another, so a few long sequences are spread over as many processors as can be.
        let warps = (sequences * heads * tiles)
            .div_ceil(self.gpu.processors)
            .next_power_of_two()
            .clamp(2, MAX_WARPS)
            .min(tiles);
        let at_once = (PREPARED_BYTES / (sequences * heads * bytes(tiles))).max(8).min(all);
        let prepared = self.gpu.allocate::<u8>(at_once * sequences * heads * bytes(tiles))?;
        let out = self.blank_result(scan.values.shape)?;
        for first in (0..all).step_by(at_once) {
            let chunks = at_once.min(all - first);
            let (scan, config) =
                (raw(&scan, first * CHUNK, chunks), blocks([chunks * heads, sequences], [CHUNK, CHUNK], 0));
            self.gpu.launch(source, "prepare_chunks", config, &[&address(&prepared), &scan])?;
            let config = blocks(
                [sequences * heads * tiles.div_ceil(warps), 1],
                [32, warps + LOADERS],
                stages * bytes(warps) / 4,
            );
            self.gpu.launch(source, "run_chunks", config, &[&out.raw(), &states.raw(), &address(&prepared), &scan])?;
        }
        Ok(out)
    }

    pub(super) fn step_states(&self, scan: Scan, states: &[ViewMut]) -> Result<Tensor> {
        let ([lines, key_width, value_width], heads) = (scan.state_shape(), scan.values.shape[1]);
        assert!(scan.length == 1 && lines == states.len() * heads);
        assert!(states.iter().all(|state| state.shape == [heads, key_width, value_width]));
        let (out, states) = (self.blank_result(scan.values.shape)?, batch(states.iter().map(ViewMut::raw)));
        let config = blocks([value_width.div_ceil(32), lines], [32, 8], 0);
        self.gpu.launch(self.scan_source(&scan)?.0, "step", config, &[&out.raw(), &states, &raw(&scan, 0, 0)])?;
        Ok(out)
    }
}
