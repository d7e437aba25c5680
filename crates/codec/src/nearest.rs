//! Rounding with no knowledge of a matrix's inputs.

use crate::simd::{amax, vectorized};
use crate::{Element, Format, LANES, MAX_BLOCK, Rounding};

/// For each block of a row-major matrix, the scale under which nearest rounding has the least squared error.
pub fn nearest_scales(rounding: &Rounding, values: &[f32], divisors: &[f32]) -> Vec<f32> {
    let block = rounding.block as usize;
    let mut scales = vec![0.0; values.len() / block];
    let blocks_in_row = scales.len() / divisors.len();
    let (mut weights, mut errors) = ([[0.0; LANES]; MAX_BLOCK], [[0.0; LANES]; MAX_BLOCK]);
    vectorized(
        #[inline(always)]
        || {
            for (tile, (scales, values)) in scales.chunks_mut(LANES).zip(values.chunks(LANES * block)).enumerate() {
                let mut lane_divisors = [1.0; LANES];
                for (lane, values) in values.chunks_exact(block).enumerate() {
                    lane_divisors[lane] = divisors[(tile * LANES + lane) / blocks_in_row];
                    for (column, value) in weights.iter_mut().zip(values) {
                        column[lane % LANES] = *value;
                    }
                }
                let best = rounding.best_scales(&weights[..block], &lane_divisors, None, &mut errors[..block]);
                scales.copy_from_slice(&best[..scales.len()]);
            }
        },
    );
    scales
}

/// Rounds activations to NVFP4 as engines do: each block's scale is its largest magnitude over six, unsearched.
#[inline(always)]
pub fn round_activations(values: &mut [f32], divisor: f32) {
    let (elements, scales) = (Element::E2m1.grid(), Element::E4m3.grid());
    for block in values.as_chunks_mut::<{ Format::Nvfp4.block() }>().0 {
        let step = scales.snap(amax(block) / elements.max * divisor) / divisor;
        for value in block {
            *value = if step > 0.0 { elements.snap(*value / step) * step } else { 0.0 };
        }
    }
}
