//! The chunked scan: within a chunk, tokens interact through small matrices; across chunks, through the state.
//!
//! Decays are only ever multiplied, never divided, so any rate of forgetting is safe.

use latentq_codec::simd::vectorized;
use ndarray::{Array2, ArrayViewMut2, Axis, aview2, s};
use rayon::prelude::*;

use super::host::{TASK, blank};
use super::math::{add_scaled, exp};
use super::matmul::gemm;
use crate::{Product, Scan, Tensor, ViewMut};

const CHUNK: usize = 16;

pub fn scan(scan: Scan, states: &mut Tensor) -> Tensor {
    assert_eq!(states.shape, scan.state_shape());
    let (mut out, heads) = (blank(scan.values.shape), scan.values.shape[1]);
    let (mut results, mut states) = (out.view_mut().array(), states.view_mut().array());
    let sequences = results.axis_chunks_iter_mut(Axis(0), scan.length).into_par_iter();
    sequences.zip(states.axis_chunks_iter_mut(Axis(0), heads)).enumerate().for_each(
        |(sequence, (mut out, mut states))| {
            let pairs = out.axis_iter_mut(Axis(1)).into_par_iter().zip(states.outer_iter_mut());
            pairs.enumerate().for_each(|(head, (mut out, mut state))| {
                let mut chunk = Chunk::new(scan.keys.width(), scan.values.width());
                for (index, out) in out.axis_chunks_iter_mut(Axis(0), CHUNK).enumerate() {
                    vectorized(
                        #[inline(always)]
                        || chunk.run(&scan, sequence * scan.length + index * CHUNK, head, &mut state, out),
                    );
                }
            });
        },
    );
    out
}

pub fn step(scan: Scan, states: Vec<ViewMut>) -> Tensor {
    let ([lines, key_width, width], heads) = (scan.state_shape(), scan.values.shape[1]);
    let states = states.into_iter().map(|state| state.array().into_slice().expect("a dense state"));
    let states: Vec<_> = states.flat_map(|state| state.chunks_exact_mut(key_width * width)).collect();
    assert!(scan.length == 1 && states.len() == lines);
    let mut out = blank(scan.values.shape);
    let pairs = out.dense_mut().par_chunks_mut(width).zip(states).with_min_len(TASK.div_ceil(key_width * width));
    pairs.enumerate().for_each(|(line, (out, state))| {
        vectorized(
            #[inline(always)]
            || step_head(&scan, line / heads, line % heads, state, out),
        );
    });
    out
}

#[inline(always)]
fn step_head(scan: &Scan, token: usize, head: usize, state: &mut [f32], out: &mut [f32]) {
    let (key_head, width) = (head / (scan.values.shape[1] / scan.keys.shape[1]), out.len());
    let (query, key) = (scan.queries.row(token, key_head), scan.keys.row(token, key_head));
    let (mut decays, mut written) = (scan.log_decay.row(token, head).to_vec(), scan.values.row(token, head).to_vec());
    for decay in &mut decays {
        *decay = flushed(exp(*decay));
    }
    if let Some(strength) = scan.strength {
        for ((row, key), decay) in state.chunks_exact(width).zip(key).zip(decays.iter().cycle()) {
            add_scaled(&mut written, -key * decay, row);
        }
        let strength = strength.row(token, head)[0];
        written.iter_mut().for_each(|value| *value *= strength);
    }
    out.fill(0.0);
    for (((row, key), query), decay) in state.chunks_exact_mut(width).zip(key).zip(query).zip(decays.iter().cycle()) {
        for ((value, written), out) in row.iter_mut().zip(&written).zip(out.iter_mut()) {
            *value = key.mul_add(*written, *value * decay);
            *out = query.mul_add(*value, *out);
        }
    }
}

/// Scratch for one head.
struct Chunk {
    /// Each token's query, then each token's key, decayed from the chunk's start.
    probes: Array2<f32>,
    /// What each probe reads from the state at the chunk's start.
    reads: Array2<f32>,
    /// For each channel, each token's key decayed up to the latest token.
    faded: Vec<[f32; CHUNK]>,
    /// The latest token's decay, and the product of all since the chunk's start.
    decay: [Vec<f32>; 2],
    written: Array2<f32>,
}

/// Zero in place of a value so small that later products would be subnormal.
#[inline(always)]
fn flushed(value: f32) -> f32 {
    if value.abs() < 1e-12 { 0.0 } else { value }
}

impl Chunk {
    fn new(key_width: usize, value_width: usize) -> Self {
        Self {
            probes: Array2::zeros((2 * CHUNK, key_width)),
            reads: Array2::zeros((2 * CHUNK, value_width)),
            faded: vec![[0.0; CHUNK]; key_width],
            decay: [vec![0.0; key_width], vec![0.0; key_width]],
            written: Array2::zeros((CHUNK, value_width)),
        }
    }

    /// Returns how much each token's query, and its key, overlaps each key so far.
    #[inline(always)]
    fn overlaps(&mut self, scan: &Scan, first: usize, count: usize, head: usize) -> [[[f32; CHUNK]; CHUNK]; 2] {
        let (key_head, width) = (head / (scan.values.shape[1] / scan.keys.shape[1]), scan.keys.width());
        let (mut overlaps, [decay, total]) = ([[[0.0; CHUNK]; CHUNK]; 2], &mut self.decay);
        let (query_probes, key_probes) = self.probes.as_slice_mut().expect("dense").split_at_mut(CHUNK * width);
        self.faded.fill([0.0; CHUNK]);
        total.fill(1.0);
        for token in 0..count {
            let (query, key) = (scan.queries.row(first + token, key_head), scan.keys.row(first + token, key_head));
            match scan.log_decay.row(first + token, head) {
                &[shared] => decay.fill(flushed(exp(shared))),
                each => decay.iter_mut().zip(each).for_each(
                    #[inline(always)]
                    |(decay, log)| *decay = flushed(exp(*log)),
                ),
            }
            total.iter_mut().zip(&*decay).for_each(|(total, decay)| *total = flushed(*total * decay));
            for (probes, vector) in [(&mut *query_probes, query), (&mut *key_probes, key)] {
                for ((probe, value), total) in probes[token * width..].iter_mut().zip(vector).zip(&*total) {
                    *probe = value * total;
                }
            }
            let this_token: [f32; CHUNK] = std::array::from_fn(|lane| f32::from(lane == token));
            let (mut by_query, mut by_key) = ([0.0; CHUNK], [0.0; CHUNK]);
            for (((faded, &decay), &query), &key) in self.faded.iter_mut().zip(&*decay).zip(query).zip(key) {
                let mut lanes = *faded;
                for lane in 0..CHUNK {
                    lanes[lane] = this_token[lane].mul_add(key, flushed(lanes[lane] * decay));
                    by_query[lane] = lanes[lane].mul_add(query, by_query[lane]);
                    by_key[lane] = lanes[lane].mul_add(key, by_key[lane]);
                }
                *faded = lanes;
            }
            (overlaps[0][token], overlaps[1][token]) = (by_query, by_key);
        }
        overlaps
    }

    #[inline(always)]
    fn run(
        &mut self,
        scan: &Scan,
        first: usize,
        head: usize,
        state: &mut ArrayViewMut2<f32>,
        mut out: ArrayViewMut2<f32>,
    ) {
        let (count, width) = out.dim();
        let [by_query, by_key] = self.overlaps(scan, first, count, head);
        let probes = if scan.strength.is_some() { 2 * CHUNK } else { CHUNK };
        gemm(
            self.reads.slice_mut(s![..probes, ..]),
            self.probes.slice(s![..probes, ..]),
            state.view(),
            Product::ASSIGN,
        );

        let (reads, written) = (self.reads.as_slice().expect("dense"), self.written.as_slice_mut().expect("dense"));
        for token in 0..count {
            let (earlier, rest) = written.split_at_mut(token * width);
            let row = &mut rest[..width];
            row.copy_from_slice(scan.values.row(first + token, head));
            if let Some(strength) = scan.strength {
                add_scaled(row, -1.0, &reads[(CHUNK + token) * width..]);
                for (earlier, overlap) in earlier.chunks_exact(width).zip(by_key[token]) {
                    add_scaled(row, -overlap, earlier);
                }
                let strength = strength.row(first + token, head)[0];
                row.iter_mut().for_each(|value| *value *= strength);
            }
        }
        let written = self.written.slice(s![..count, ..]);
        out.assign(&self.reads.slice(s![..count, ..]));
        gemm(out, aview2(&by_query).slice(s![..count, ..count]), written, Product::ADD);
        for (row, total) in state.as_slice_mut().expect("dense").chunks_exact_mut(width).zip(&self.decay[1]) {
            row.iter_mut().for_each(|value| *value *= total);
        }
        gemm(state.view_mut(), aview2(&self.faded).slice(s![.., ..count]), written, Product::ADD);
    }
}
