//! Causal attention: a band of queries at a time or, for single tokens, a span of the cache at a time.

use latentq_codec::simd::{dot, vectorized};
use ndarray::{ArrayViewMut2, Axis, CowArray, s};
use rayon::prelude::*;

use super::host::{blank, from_rows};
use super::lanes::prefetch;
use super::math::{add_scaled, exp, exponentiate};
use super::matmul::gemm;
use crate::{Product, Tensor, View};

const BAND: usize = 64;
/// Cached tokens in one task.
const SPAN: usize = 32;

pub fn attend(queries: View, keys: View, values: View, length: usize, scale: f32) -> Tensor {
    let [tokens, heads, _] = queries.shape;
    let (group, past) = (heads / keys.shape[1], keys.shape[0] - tokens);
    assert!(past == 0 || tokens == length);
    let mut out = blank([tokens, heads, values.width()]);
    let (queries, keys, values) = (queries.array(), keys.array(), values.array());
    let mut results = out.view_mut().array();
    results.axis_chunks_iter_mut(Axis(0), length).into_par_iter().enumerate().for_each(|(sequence, mut out)| {
        let span = sequence * length..past + (sequence + 1) * length;
        out.axis_chunks_iter_mut(Axis(1), group).into_par_iter().enumerate().for_each(|(key_head, mut out)| {
            // Compact copies: a head's rows are far apart, and every band reads them again.
            let keys = keys.slice(s![span.clone(), key_head, ..]);
            let (keys, values) = (keys.t(), values.slice(s![span.clone(), key_head, ..]));
            let compact = |x: ndarray::ArrayView2<f32>| x.as_standard_layout().into_owned();
            let [keys, values] =
                [keys, values].map(|x| if group == heads { CowArray::from(x) } else { compact(x).into() });
            let bands = out.axis_chunks_iter_mut(Axis(0), BAND).into_par_iter().enumerate();
            bands.for_each_init(Vec::new, |scores, (band, mut out)| {
                let (start, rows) = (band * BAND, out.len_of(Axis(0)));
                let seen = past + start + rows;
                scores.resize(rows * seen, 0.0);
                for (member, mut out) in out.axis_iter_mut(Axis(1)).enumerate() {
                    let queries =
                        queries.slice(s![span.start + start..span.start + start + rows, key_head * group + member, ..]);
                    let mut scores = ArrayViewMut2::from_shape((rows, seen), scores).expect("resized to fit");
                    gemm(scores.view_mut(), queries, keys.slice(s![.., ..seen]), Product::ASSIGN.scaled(scale));
                    causal_softmax(scores.as_slice_mut().expect("dense"), past + start, seen);
                    gemm(out.view_mut(), scores.view(), values.slice(s![..seen, ..]), Product::ASSIGN);
                }
            });
        });
    });
    out
}

fn causal_softmax(scores: &mut [f32], first_position: usize, width: usize) {
    vectorized(
        #[inline(always)]
        || {
            for (position, row) in (first_position..).zip(scores.chunks_exact_mut(width)) {
                row[position + 1..].fill(f32::NEG_INFINITY);
                let factor = exponentiate(row).1.recip();
                row.iter_mut().for_each(|score| *score *= factor);
            }
        },
    );
}

/// Whole cache lines, for a head's values and two more numbers.
fn part_width(width: usize) -> usize {
    (width + 2).next_multiple_of(16)
}

/// For each head, the values weighted by their odds, then the top score and the odds' sum.
#[inline(always)]
fn attend_span<'a>(queries: View, [keys, values]: [View<'a>; 2], scale: f32) -> Vec<f32> {
    let ([count, key_heads, width], heads) = (values.shape, queries.shape[1]);
    let (mut odds, mut parts, group) =
        (vec![0.0; heads * count], vec![0.0; heads * part_width(width)], heads / key_heads);
    // Tokens go in order, with the next one's row on its way, since the cache comes from memory.
    let row = |side: View<'a>, token: usize, key_head: usize| {
        let row = side.row(token, key_head);
        (0..row.len()).step_by(16).for_each(|at| prefetch(row.as_ptr().wrapping_add(at + side.strides[0])));
        row
    };
    let queries: Vec<_> = (0..heads).map(|head| queries.row(0, head)).collect();
    for token in 0..count {
        for (key_head, queries) in queries.chunks_exact(group).enumerate() {
            let key = row(keys, token, key_head);
            for (head, query) in (key_head * group..).zip(queries) {
                odds[head * count + token] = scale * dot(query, key);
            }
        }
    }
    for (odds, part) in odds.chunks_exact_mut(count).zip(parts.chunks_exact_mut(part_width(width))) {
        (part[width], part[width + 1]) = exponentiate(odds);
    }
    for token in 0..count {
        for key_head in 0..key_heads {
            let value = row(values, token, key_head);
            for head in key_head * group..(key_head + 1) * group {
                add_scaled(&mut parts[head * part_width(width)..][..width], odds[head * count + token], value);
            }
        }
    }
    parts
}

pub fn attend_latest(queries: View, pasts: &[[View; 2]], scale: f32) -> Tensor {
    let ([sequences, heads, _], width) = (queries.shape, pasts[0][1].width());
    assert_eq!(pasts.len(), sequences);
    let spans = |(sequence, past): (usize, &[View; 2])| {
        let (queries, count) = (queries.matrices(sequence..sequence + 1), past[0].shape[0]);
        let span = |start: usize| {
            vectorized(
                #[inline(always)]
                || attend_span(queries, past.map(|side| side.matrices(start..count.min(start + SPAN))), scale),
            )
        };
        (0..count).into_par_iter().step_by(SPAN).map(span).collect::<Vec<_>>()
    };
    let parts: Vec<_> = pasts.par_iter().enumerate().map(spans).collect();
    from_rows(
        [sequences, heads, width],
        #[inline(always)]
        |sequence, head, out| {
            let parts = || parts[sequence].iter().map(|all| &all[head * part_width(width)..][..width + 2]);
            let top = parts().fold(f32::NEG_INFINITY, |top, part| top.max(part[width]));
            let total: f32 = parts().map(|part| exp(part[width] - top) * part[width + 1]).sum();
            out.fill(0.0);
            for part in parts() {
                add_scaled(out, exp(part[width] - top) / total, part);
            }
        },
    )
}
