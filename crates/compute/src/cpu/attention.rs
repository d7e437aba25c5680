//! Causal attention: a band of queries meets a tile of keys at a time, under a running softmax.

use latentq_codec::simd::{largest, max, sum, vectorized};
use ndarray::{Array2, ArrayView2, ArrayViewMut2, ArrayViewMut3, Axis, s};
use rayon::prelude::*;

use super::host::blank;
use super::math::exp;
use super::matmul::gemm;
use crate::{Product, Tensor, View};

/// The most tokens in a band, and about the most rows: one for each of its tokens and each head that shares a key.
const BAND_TOKENS: usize = 64;
const BAND_ROWS: usize = 256;
/// Keys in a tile, whose scores stay in the second-level cache.
const TILE: usize = 512;

pub fn attend(queries: View, keys: View, values: View, length: usize, scale: f32) -> Tensor {
    let [tokens, heads, _] = queries.shape;
    let (group, past) = (heads / keys.shape[1], keys.shape[0] - tokens);
    assert!(past == 0 || tokens == length);
    let (mut out, band) = (blank([tokens, heads, values.width()]), (BAND_ROWS / group).clamp(1, BAND_TOKENS));
    let mut results = out.view_mut().array();
    results.axis_chunks_iter_mut(Axis(0), length).into_par_iter().enumerate().for_each(|(sequence, mut out)| {
        out.axis_chunks_iter_mut(Axis(1), group).into_par_iter().enumerate().for_each(|(key_head, mut out)| {
            out.axis_chunks_iter_mut(Axis(0), band).into_par_iter().enumerate().for_each(|(index, out)| {
                let (first, start, count) = (sequence * length, index * band, out.len_of(Axis(0)));
                let own = queries
                    .matrices(first + start..first + start + count)
                    .rows(key_head * group..(key_head + 1) * group);
                let seen = [keys, values]
                    .map(|side| side.matrices(first..first + past + start + count).rows(key_head..key_head + 1));
                attend_band(out, own, seen, scale);
            });
        });
    });
    out
}

/// A view's rows side by side. A head's rows are far apart, which would thrash the cache in a product.
fn compact<'a>(x: View, buffer: &'a mut Vec<f32>) -> ArrayView2<'a, f32> {
    buffer.clear();
    (0..x.lines()).for_each(|line| buffer.extend_from_slice(x.row(line / x.shape[1], line % x.shape[1])));
    ArrayView2::from_shape((x.lines(), x.width()), buffer).expect("whole rows")
}

/// The last keys are those of the queries' own tokens.
fn attend_band(mut out: ArrayViewMut3<f32>, queries: View, [keys, values]: [View; 2], scale: f32) {
    let ([count, group, _], seen, rows) = (queries.shape, keys.shape[0], queries.lines());
    let (mut own, mut tile, mut all_scores) = (Vec::new(), Vec::new(), vec![0.0; rows * TILE.min(seen)]);
    let (queries, mut sums) = (compact(queries, &mut own), Array2::<f32>::zeros((rows, values.width())));
    let mut softmaxes = vec![(f32::MIN, 0.0); rows];
    for start in (0..seen).step_by(TILE) {
        let (span, width) = (start..seen.min(start + TILE), TILE.min(seen - start));
        let mut scores = ArrayViewMut2::from_shape((rows, width), &mut all_scores[..rows * width]).expect("whole rows");
        gemm(
            scores.view_mut(),
            queries,
            compact(keys.matrices(span.clone()), &mut tile).t(),
            Product::ASSIGN.scaled(scale),
        );
        let (odds, so_far) = (scores.as_slice_mut().expect("dense"), sums.as_slice_mut().expect("dense"));
        vectorized(
            #[inline(always)]
            || {
                let all = odds.chunks_exact_mut(width).zip(so_far.chunks_exact_mut(values.width())).zip(&mut softmaxes);
                for (row, ((odds, so_far), (top, total))) in all.enumerate() {
                    let visible = (seen - count + row / group + 1).saturating_sub(start).min(width);
                    odds[visible..].fill(f32::NEG_INFINITY);
                    let raised = max(largest(odds), *top);
                    for odds in odds.iter_mut() {
                        *odds = exp(*odds - raised);
                    }
                    let kept = exp(*top - raised);
                    so_far.iter_mut().for_each(|value| *value *= kept);
                    (*top, *total) = (raised, *total * kept + sum(odds));
                }
            },
        );
        gemm(sums.view_mut(), scores.view(), compact(values.matrices(span), &mut tile), Product::ADD);
    }
    for (row, (sums, (_, total))) in sums.outer_iter().zip(softmaxes).enumerate() {
        out.slice_mut(s![row / group, row % group, ..]).zip_mut_with(&sums, |out, sum| *out = sum / total);
    }
}
