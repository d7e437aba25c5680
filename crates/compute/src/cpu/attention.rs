//! Causal attention, a band of queries at a time.

use latentq_codec::simd::vectorized;
use ndarray::{ArrayViewMut2, Axis, CowArray, s};
use rayon::prelude::*;

use super::host::blank;
use super::math::exponentiate;
use super::matmul::gemm;
use crate::{Product, Tensor, View};

const BAND: usize = 64;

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
