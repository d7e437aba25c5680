//! Rounding with no knowledge of a matrix's inputs.

use crate::simd::{amax, vectorized};
use crate::{Element, Format, LANES, Lanes, MAX_BLOCK, Packed, Rounding, Scalar, Scaling, encode_codes};

/// Fills the lanes of one tile after another, with values that each serve an equal share of `blocks`.
fn for_each_block(mut values: &[f32], blocks: usize) -> impl FnMut(&mut Lanes) {
    let each = blocks / values.len().max(1);
    let mut left = each;
    move |lanes| {
        let mut lanes = &mut lanes[..];
        while let ([value, rest @ ..], false) = (values, lanes.is_empty()) {
            let (run, after) = lanes.split_at_mut(left.min(lanes.len()));
            run.fill(*value);
            (lanes, left) = (after, left - run.len());
            if left == 0 {
                (values, left) = (rest, each);
            }
        }
    }
}

/// For each block of a row-major matrix, the scale and the offset under which nearest rounding loses least.
fn nearest_frames(rounding: &Rounding, values: &[f32], divisors: &[f32], units: &[f32]) -> [Vec<f32>; 2] {
    let block = rounding.block as usize;
    let count = values.len() / block;
    let (mut scales, mut offsets) = (Vec::with_capacity(count), Vec::new());
    let (mut divisors, mut units) = (for_each_block(divisors, count), for_each_block(units, count));
    let (mut weights, mut errors) = ([[0.0; LANES]; MAX_BLOCK], [[0.0; LANES]; MAX_BLOCK]);
    vectorized(
        #[inline(always)]
        || {
            for values in values.chunks(LANES * block) {
                let (mut lane_divisors, mut lane_units, lanes) = ([1.0; LANES], [1.0; LANES], values.len() / block);
                divisors(&mut lane_divisors);
                units(&mut lane_units);
                for (lane, values) in values.chunks_exact(block).enumerate() {
                    for (column, value) in weights.iter_mut().zip(values) {
                        column[lane % LANES] = *value;
                    }
                }
                let best =
                    rounding.best_frames(&weights[..block], [&lane_divisors, &lane_units], None, &mut errors[..block]);
                scales.extend_from_slice(&best.scales[..lanes]);
                if rounding.has_offsets() {
                    offsets.extend_from_slice(&best.offsets[..lanes]);
                }
            }
        },
    );
    [scales, offsets]
}

/// For each block of a row-major matrix in a folder's format, the scale under which nearest rounding loses least.
pub fn nearest_scales(rounding: &Rounding, values: &[f32], divisors: &[f32]) -> Vec<f32> {
    assert!(rounding.unit_rule().is_none());
    let [scales, _] = nearest_frames(rounding, values, divisors, &[]);
    scales
}

/// Each weight's element, in whole blocks of a format whose rows have no divisors.
fn elements(rounding: &Rounding, values: &[f32], [scales, offsets]: [&[f32]; 2]) -> Vec<f32> {
    let mut elements = values.to_vec();
    elements.resize(values.len().next_multiple_of(LANES), 0.0);
    vectorized(
        #[inline(always)]
        || {
            for (at, (block, scale)) in elements.chunks_exact_mut(rounding.block as usize).zip(scales).enumerate() {
                let offset = offsets.get(at).copied().unwrap_or(0.0);
                for run in block.as_chunks_mut::<16>().0 {
                    *run = std::array::from_fn(|lane| (run[lane] + offset) / scale);
                }
            }
            for lanes in elements.as_chunks_mut().0 {
                rounding.snap(lanes);
            }
        },
    );
    elements.truncate(values.len());
    elements
}

/// Rounds a row-major matrix with a scale search, given a divisor for each row.
pub fn round_to_nearest(format: Format, model: Scalar, values: &[f32], divisors: &[f32]) -> Packed {
    let rounding = format.rounding(model);
    let spans = |rule: crate::UnitRule| values.chunks(rule.span).map(|span| rule.unit(amax(span))).collect();
    let units: Vec<_> = rounding.unit_rule().map(spans).unwrap_or_default();
    let [scales, offsets] = nearest_frames(&rounding, values, divisors, &units);
    let codes = match rounding.unit_rule() {
        Some(_) => {
            encode_codes(format.element(), &elements(&rounding, values, [&scales, &offsets]), divisors, divisors)
        }
        None => encode_codes(format.element(), values, &scales, divisors),
    };
    Packed::encode(format, model, codes, Scaling { scales: &scales, offsets: &offsets, units: &units, divisors })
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
