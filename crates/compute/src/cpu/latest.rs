//! Attention for the latest token of each sequence. Spans of its cache are taken apart, and then merged.

use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::host::from_rows;
use super::lanes::prefetch;
use super::math::{add_scaled, exp, exponentiate};
use crate::{Tensor, View};

/// Cached tokens in one task.
const SPAN: usize = 32;
/// Tokens that share each reading of a query or of a sum.
const TOGETHER: usize = 4;

/// One sequence's queries, and some of its keys and values.
struct Span<'a> {
    queries: View<'a>,
    past: [View<'a>; 2],
    scale: f32,
}

/// What a span gave each head.
struct Part {
    /// The values, weighted by their odds.
    sums: Vec<f32>,
    /// The top score, and the sum of the odds.
    totals: Vec<(f32, f32)>,
}

/// A head's rows from token `first` on, where the last token stands in for those past the end. Asks for the next ones.
#[inline(always)]
fn rows<'a, S: Simd>(side: View<'a>, first: usize, head: usize) -> [(&'a [S::f32s], &'a [f32]); TOGETHER] {
    let mut rows = [(&[][..], &[][..]); TOGETHER];
    for (token, own) in (first..).zip(&mut rows) {
        let row = side.row(token.min(side.shape[0] - 1), head);
        for at in 0..row.len().div_ceil(16) {
            prefetch(row.as_ptr().wrapping_add(16 * at + TOGETHER * side.strides[0]));
        }
        *own = S::as_simd_f32s(row);
    }
    rows
}

impl WithSimd for Span<'_> {
    type Output = Part;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Part {
        let ([keys, values], heads) = (self.past, self.queries.shape[1]);
        let [count, key_heads, width] = values.shape;
        let (mut odds, group) = (vec![[0.0; SPAN]; heads], heads / key_heads);
        for first in (0..count).step_by(TOGETHER) {
            for (key_head, odds) in odds.chunks_exact_mut(group).enumerate() {
                let keys = rows::<S>(keys, first, key_head);
                for (head, odds) in (key_head * group..).zip(odds) {
                    let ((query, rest), mut sums) =
                        (S::as_simd_f32s(self.queries.row(0, head)), [simd.splat_f32s(0.0); TOGETHER]);
                    for (at, &query) in query.iter().enumerate() {
                        for (sum, (key, _)) in sums.iter_mut().zip(keys) {
                            *sum = simd.mul_add_e_f32s(query, key[at], *sum);
                        }
                    }
                    for ((score, sum), (_, key)) in odds[first..first + TOGETHER].iter_mut().zip(sums).zip(keys) {
                        *score = self.scale
                            * rest.iter().zip(key).fold(simd.reduce_sum_f32s(sum), |sum, (a, b)| sum + a * b);
                    }
                }
            }
        }
        let mut part = Part { sums: vec![0.0; heads * width], totals: Vec::with_capacity(heads) };
        for odds in &mut odds {
            odds[count..].fill(f32::NEG_INFINITY);
            part.totals.push(exponentiate(odds));
        }
        for first in (0..count).step_by(TOGETHER) {
            for (key_head, sums) in part.sums.chunks_exact_mut(group * width).enumerate() {
                let values = rows::<S>(values, first, key_head);
                for (sums, odds) in sums.chunks_exact_mut(width).zip(&odds[key_head * group..]) {
                    let ((sums, rest), odds) = (S::as_mut_simd_f32s(sums), &odds[first..first + TOGETHER]);
                    for (at, sum) in sums.iter_mut().enumerate() {
                        let mut own = *sum;
                        for token in 0..TOGETHER {
                            own = simd.mul_add_e_f32s(simd.splat_f32s(odds[token]), values[token].0[at], own);
                        }
                        *sum = own;
                    }
                    for token in (0..TOGETHER).take_while(|_| !values[0].1.is_empty()) {
                        add_scaled(rest, odds[token], values[token].1);
                    }
                }
            }
        }
        part
    }
}

pub fn attend(queries: View, pasts: &[[View; 2]], scale: f32) -> Tensor {
    let ([sequences, heads, _], width) = (queries.shape, pasts[0][1].width());
    assert_eq!(pasts.len(), sequences);
    let spans = |(sequence, past): (usize, &[View; 2])| {
        let (queries, count) = (queries.matrices(sequence..sequence + 1), past[0].shape[0]);
        let span = |start: usize| Span {
            queries,
            past: past.map(|side| side.matrices(start..count.min(start + SPAN))),
            scale,
        };
        (0..count)
            .into_par_iter()
            .step_by(SPAN)
            .map(|start| pulp::Arch::new().dispatch(span(start)))
            .collect::<Vec<_>>()
    };
    let parts: Vec<_> = pasts.par_iter().enumerate().map(spans).collect();
    from_rows(
        [sequences, heads, width],
        #[inline(always)]
        |sequence, head, out| {
            let top = parts[sequence].iter().fold(f32::NEG_INFINITY, |top, part| top.max(part.totals[head].0));
            let mut total = 0.0;
            out.fill(0.0);
            for Part { sums, totals } in &parts[sequence] {
                let share = exp(totals[head].0 - top);
                total += share * totals[head].1;
                add_scaled(out, share, &sums[head * width..]);
            }
            out.iter_mut().for_each(|value| *value /= total);
        },
    )
}
