//! Operations that reduce, pick or mix whole rows.

use latentq_codec::simd::{amax, dot, largest, vectorized};
use rayon::prelude::*;

use super::host::{TASK, blank, from_rows};
use super::math::{add_scaled, exponentiate};
use crate::{Divergence, Gather, Reduction, Tensor, View};

#[inline(always)]
fn inverse_rms(row: &[f32], epsilon: f32) -> f32 {
    (dot(row, row) / row.len() as f32 + epsilon).sqrt().recip()
}

pub fn normalize(x: View, weight: View, epsilon: f32) -> Tensor {
    let weight = weight.broadcast(x.shape);
    from_rows(
        x.shape,
        #[inline(always)]
        |matrix, row, out| {
            let factor = inverse_rms(x.row(matrix, row), epsilon);
            for ((out, value), weight) in out.iter_mut().zip(x.row(matrix, row)).zip(weight.row(matrix, row)) {
                *out = value * factor * weight;
            }
        },
    )
}

pub fn reduce(x: View, reduction: Reduction) -> Vec<f32> {
    let adjacent = (x.strides[2] != 1).then(|| gather(x, Gather::default()));
    let x = adjacent.as_ref().map_or(x, Tensor::view);
    let lines = (0..x.lines()).into_par_iter().with_min_len(TASK.div_ceil(x.width()));
    let reduce_row = |row: &[f32]| {
        vectorized(
            #[inline(always)]
            || match reduction {
                Reduction::Energy => dot(row, row),
                Reduction::Amax => amax(row),
            },
        )
    };
    lines.map(|line| reduce_row(x.row(line / x.shape[1], line % x.shape[1]))).collect()
}

pub fn gather(x: View, gather: Gather) -> Tensor {
    // Rows go in bands, so that reading a transposed view uses every value of each cache line.
    const BAND: usize = 16;
    let [count, rows, width] = gather.shape(x.shape);
    let (mut out, values) = (blank([count, rows, width]), x.values());
    out.dense_mut().par_chunks_mut(rows * width).enumerate().for_each(|(matrix, out)| {
        let pick = |list: Option<&[u32]>, size, at| list.map_or(at, |list| list[matrix * size + at] as usize);
        let offsets: Vec<_> = (0..width).map(|column| pick(gather.columns, width, column) * x.strides[2]).collect();
        out.par_chunks_mut(BAND * width).with_min_len(TASK.div_ceil(BAND * width)).enumerate().for_each(
            |(band, out)| {
                let run = if x.strides[2] == 1 { width } else { BAND };
                for start in (0..width).step_by(run) {
                    for (row, out) in (band * BAND..).zip(out.chunks_exact_mut(width)) {
                        let source = &values[matrix * x.strides[0] + pick(gather.rows, rows, row) * x.strides[1]..];
                        let factor = gather.factors.map_or(1.0, |factors| factors[matrix * rows + row]);
                        if x.strides[2] == 1 && gather.columns.is_none() {
                            out.iter_mut().zip(source).for_each(|(out, value)| *out = value * factor);
                        } else {
                            let pairs = out[start..].iter_mut().zip(&offsets[start..]).take(run);
                            pairs.for_each(|(out, &offset)| *out = source[offset] * factor);
                        }
                    }
                }
            },
        );
    });
    out
}

/// The first place of a value that is there.
#[inline(always)]
fn place_of(row: &[f32], wanted: f32) -> u32 {
    let has_it = |run: &[f32]| run.iter().fold(false, |found, &value| found | (value == wanted));
    let start = row.chunks(256).position(has_it).unwrap_or(0) * 256;
    (start + row[start..].iter().position(|&value| value == wanted).unwrap_or(0)) as u32
}

pub fn find_largest(x: View) -> Vec<Option<u32>> {
    let find = |line: usize| {
        let row = x.row(line / x.shape[1], line % x.shape[1]);
        vectorized(
            #[inline(always)]
            || row.iter().fold(true, |all, value| all & value.is_finite()).then(|| place_of(row, largest(row))),
        )
    };
    (0..x.lines()).into_par_iter().map(find).collect()
}

pub fn mix_depths(sources: &[View], query: View, epsilon: f32) -> Tensor {
    from_rows(
        sources[0].shape,
        #[inline(always)]
        |matrix, row, out| {
            let mut scores = Vec::with_capacity(sources.len());
            for source in sources {
                let source = source.row(matrix, row);
                scores.push(dot(source, query.row(0, 0)) * inverse_rms(source, epsilon));
            }
            let (_, total) = exponentiate(&mut scores);
            out.fill(0.0);
            for (source, score) in sources.iter().zip(scores) {
                add_scaled(out, score / total, source.row(matrix, row));
            }
        },
    )
}

pub fn compare(logits: [View; 2], targets: &[u32]) -> Vec<Divergence> {
    assert!(logits.iter().all(|side| side.shape == [1, targets.len(), logits[0].width()]));
    let scratch = || [vec![0.0; logits[0].width()], vec![0.0; logits[0].width()]];
    let rows = targets.par_iter().enumerate().with_min_len(8);
    rows.map_init(scratch, |scratch, (row, &target)| {
        vectorized(
            #[inline(always)]
            || compare_row(logits.map(|side| side.row(0, row)), target as usize, scratch),
        )
    })
    .collect()
}

#[inline(always)]
fn compare_row(logits: [&[f32]; 2], target: usize, scratch: &mut [Vec<f32>; 2]) -> Divergence {
    let (mut result, mut tops, mut totals) = (Divergence::default(), [0.0; 2], [0.0; 2]);
    for side in 0..2 {
        scratch[side].copy_from_slice(logits[side]);
        (tops[side], totals[side]) = exponentiate(&mut scratch[side]);
        result.log_probability[side] = logits[side][target] - tops[side] - totals[side].ln();
        result.top[side] = place_of(logits[side], tops[side]);
    }
    let [odds, gaps] = scratch;
    for ((gap, a), b) in gaps.iter_mut().zip(logits[0]).zip(logits[1]) {
        *gap = (a - tops[0]) - (b - tops[1]);
    }
    let [first, second] = totals.map(f64::from);
    result.kl = (f64::from(dot(odds, gaps)) / first + (second / first).ln()) as f32;
    result
}
