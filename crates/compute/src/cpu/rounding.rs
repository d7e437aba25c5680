//! Rounding with error feedback, with neighbouring outputs in the lanes of a register.

use latentq_codec::simd::vectorized;
use latentq_codec::{Feedback, Frames, LANES, Lanes, Rounding};
use ndarray::{ArrayView2, ArrayViewMut2, Axis};
use rayon::prelude::*;

use super::math::add_scaled;
use crate::{Panel, Refinement, Tensor};

/// A panel's factor, with each diagonal block also in the form that the codec reads.
struct Factor {
    /// `Lᵀ`, row by row.
    upper: Vec<f32>,
    shares: Vec<f32>,
    costs: Vec<f32>,
}

impl Factor {
    fn new(lower: ArrayView2<f32>, block: usize) -> Self {
        let share = |to: usize, within: usize| lower[(to - to % block + within, to)] / lower[(to, to)];
        Self {
            upper: lower.t().iter().copied().collect(),
            shares: (0..lower.nrows() * block).map(|at| share(at / block, at % block)).collect(),
            costs: lower.diag().iter().map(|pivot| pivot * pivot).collect(),
        }
    }
}

fn read_lanes(tile: ArrayView2<f32>, padding: f32) -> Vec<Lanes> {
    let mut lanes = vec![[padding; LANES]; tile.nrows()];
    for (lanes, row) in lanes.iter_mut().zip(tile.outer_iter()) {
        lanes[..row.len()].copy_from_slice(row.as_slice().expect("adjacent values"));
    }
    lanes
}

fn write_lanes(mut tile: ArrayViewMut2<f32>, lanes: &[Lanes]) {
    let width = tile.ncols();
    for (lanes, row) in lanes.iter().zip(tile.outer_iter_mut()) {
        row.into_slice().expect("adjacent values").copy_from_slice(&lanes[..width]);
    }
}

pub fn round_panel(panel: Panel) {
    let [count, ..] = panel.shape();
    let (factors, divisors) = (panel.factor.array(), panel.divisors.array());
    let mut outputs = [panel.weights, panel.carry, panel.rounded, panel.scales, panel.offsets].map(|view| view.array());
    for matrix in 0..count {
        let factor = Factor::new(factors.index_axis(Axis(0), matrix), panel.rounding.block as usize);
        let mut outputs = outputs.each_mut().map(|all| all.index_axis_mut(Axis(0), matrix));
        let [weights, carry, rounded, scales, offsets] =
            outputs.each_mut().map(|one| one.axis_chunks_iter_mut(Axis(1), LANES));
        let divisors = divisors.index_axis(Axis(0), matrix);
        let tiles =
            (weights, carry, rounded, scales, offsets, divisors.axis_chunks_iter(Axis(1), LANES)).into_par_iter();
        tiles.for_each(|(weights, carry, rounded, scales, offsets, divisors)| {
            let mut lanes = [&weights, &carry].map(|tile| read_lanes(tile.view(), 0.0));
            let (divisors, units) = (read_lanes(divisors, 1.0)[0], read_lanes(scales.view(), 1.0));
            let [errors, left] = &mut lanes;
            let (values, frames) = vectorized(
                #[inline(always)]
                || round_lanes(&panel.rounding, &factor, &divisors, &units, errors, left),
            );
            let (chosen, shifts): (Vec<_>, Vec<_>) =
                frames.iter().map(|frames| (frames.scales, frames.offsets)).unzip();
            for (tile, lanes) in
                [(weights, &*errors), (carry, left), (rounded, &values), (scales, &chosen), (offsets, &shifts)]
            {
                write_lanes(tile, lanes);
            }
        });
    }
}

/// Returns the rounded weights, and the frames of each block.
#[inline(always)]
fn round_lanes(
    rounding: &Rounding,
    factor: &Factor,
    divisors: &Lanes,
    units: &[Lanes],
    weights: &mut [Lanes],
    carry: &mut [Lanes],
) -> (Vec<Lanes>, Vec<Frames>) {
    let (size, block) = (weights.len(), rounding.block as usize);
    let mut rounded = vec![[0.0; LANES]; size];
    let mut frames = vec![Frames { scales: [0.0; LANES], offsets: [0.0; LANES] }; size / block];
    let (mut ideal, mut scratch) = (vec![[0.0; LANES]; block], vec![[0.0; LANES]; block]);
    for (index, frames) in frames.iter_mut().enumerate().rev() {
        let (start, end) = (index * block, (index + 1) * block);
        let feedback =
            Feedback { shares: &factor.shares[start * block..end * block], costs: &factor.costs[start..end] };

        // The unrounded weights that would cancel the carry: the block is rounded as if they were its own.
        for input in (0..block).rev() {
            let inverse_pivot = factor.upper[(start + input) * (size + 1)].recip();
            let shift = feedback.target(input, &carry[start + input].map(|value| value * inverse_pivot), &scratch);
            scratch[input] = shift.map(|value| -value);
            ideal[input] = std::array::from_fn(|lane| weights[start + input][lane] + shift[lane]);
        }
        *frames = rounding.best_frames(&ideal, [divisors, &units[index]], Some(feedback), &mut scratch);
        rounding.replay(&ideal, frames, divisors, Some(feedback), &mut scratch, |input, values| {
            rounded[start + input] = *values
        });

        for input in start..end {
            weights[input] = std::array::from_fn(|lane| weights[input][lane] - rounded[input][lane]);
        }
        for (input, carry) in carry[..end].iter_mut().enumerate() {
            *carry = weighted_sum(*carry, &factor.upper[input * size..][start..end], &weights[start..end]);
        }
    }
    (rounded, frames)
}

pub fn refine_panel(panel: Refinement) {
    let ([count, size, _], rounding) = (panel.shape(), panel.rounding);
    let (mut errors, mut rounded) = (panel.errors.array(), panel.rounded.array());
    for matrix in 0..count {
        let hessian: Vec<_> = (0..size).map(|row| panel.hessian.row(matrix, row)).collect();
        let inputs = [panel.gradient.view(), panel.scales, panel.offsets, panel.divisors]
            .map(|view| view.array().index_axis_move(Axis(0), matrix));
        let mut outputs = [&mut errors, &mut rounded].map(|all| all.index_axis_mut(Axis(0), matrix));
        let [gradient, scales, offsets, divisors] = inputs.each_ref().map(|one| one.axis_chunks_iter(Axis(1), LANES));
        let [errors, rounded] = outputs.each_mut().map(|one| one.axis_chunks_iter_mut(Axis(1), LANES));
        (gradient, scales, offsets, divisors, errors, rounded).into_par_iter().for_each(
            |(gradient, scales, offsets, divisors, errors, rounded)| {
                let [mut moves, mut left, mut values] =
                    [gradient.view(), errors.view(), rounded.view()].map(|tile| read_lanes(tile, 0.0));
                let (scales, offsets, divisors) =
                    (read_lanes(scales, 1.0), read_lanes(offsets, 0.0), read_lanes(divisors, 1.0)[0]);
                vectorized(
                    #[inline(always)]
                    || {
                        // An input's gradient gives way to its move, which the inputs before it then see.
                        for (input, row) in hessian.iter().enumerate().rev() {
                            let slope = weighted_sum(moves[input], &row[input + 1..], &moves[input + 1..]);
                            let (block, inverse) = (input / rounding.block as usize, row[input].recip());
                            let (scales, offsets, [mut step, mut elements]) =
                                (&scales[block], &offsets[block], [[0.0; LANES]; 2]);
                            for lane in 0..LANES {
                                step[lane] = scales[lane] / divisors[lane];
                                elements[lane] =
                                    (slope[lane].mul_add(inverse, values[input][lane]) + offsets[lane]) / step[lane];
                            }
                            rounding.snap(&mut elements);
                            for lane in 0..LANES {
                                let (old, new) =
                                    (values[input][lane], elements[lane].mul_add(step[lane], -offsets[lane]));
                                (moves[input][lane], values[input][lane]) = (old - new, new);
                                left[input][lane] += old - new;
                            }
                        }
                    },
                );
                write_lanes(errors, &left);
                write_lanes(rounded, &values);
            },
        );
    }
}

/// `start + Σ share · term`, in four chains so that the additions need not wait for each other.
#[inline(always)]
fn weighted_sum(start: Lanes, shares: &[f32], terms: &[Lanes]) -> Lanes {
    let (mut sums, (shares, last_shares), (terms, last_terms)) =
        ([start, [0.0; LANES], [0.0; LANES], [0.0; LANES]], shares.as_chunks::<4>(), terms.as_chunks::<4>());
    for (shares, terms) in shares.iter().zip(terms) {
        for chain in 0..4 {
            add_scaled(&mut sums[chain], shares[chain], &terms[chain]);
        }
    }
    for (share, term) in last_shares.iter().zip(last_terms) {
        add_scaled(&mut sums[0], *share, term);
    }
    std::array::from_fn(|lane| (sums[0][lane] + sums[1][lane]) + (sums[2][lane] + sums[3][lane]))
}

pub fn round_activations(x: &mut Tensor, divisors: &[f32]) {
    assert_eq!(x.lines(), divisors.len());
    let width = x.width();
    x.dense_mut().par_chunks_mut(width).zip(divisors).with_min_len(16).for_each(|(row, &divisor)| {
        vectorized(
            #[inline(always)]
            || latentq_codec::round_activations(row, divisor),
        );
    });
}
