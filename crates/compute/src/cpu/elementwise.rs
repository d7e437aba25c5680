//! Operations in which each result needs only a few inputs.

use latentq_codec::simd::{max, min, vectorized};
use ndarray::parallel::prelude::*;
use ndarray::{ArrayViewMut1, Axis, Zip};

use super::host::{TASK, from_rows};
use super::math::{sigmoid, silu, softplus, tanh};
use super::rows;
use crate::{Activation, Function, Gather, Tensor, Update, View, ViewMut};

fn for_each_row(out: ViewMut, work: impl Fn(usize, usize, ArrayViewMut1<f32>) + Sync + Send) {
    let least = TASK.div_ceil(out.width());
    Zip::indexed(out.array().lanes_mut(Axis(2))).into_par_iter().with_min_len(least).for_each(
        |((matrix, row), values)| {
            vectorized(
                #[inline(always)]
                || work(matrix, row, values),
            );
        },
    );
}

pub fn update(out: ViewMut, update: Update, function: Function, operand: View) {
    match function {
        Function::Times(factor) => update_with(
            out,
            update,
            operand,
            #[inline(always)]
            move |x| x * factor,
        ),
        Function::Sigmoid(factor) => update_with(
            out,
            update,
            operand,
            #[inline(always)]
            move |x| sigmoid(x) * factor,
        ),
        Function::Silu => update_with(out, update, operand, silu),
        Function::Tanh => update_with(out, update, operand, tanh),
        Function::Softplus(low, high) => {
            update_with(
                out,
                update,
                operand,
                #[inline(always)]
                move |x| min(high, max(low, softplus(x))),
            );
        }
    }
}

fn update_with(out: ViewMut, update: Update, operand: View, function: impl Fn(f32) -> f32 + Copy + Sync + Send) {
    let adjacent = (operand.strides[2] > 1).then(|| rows::gather(operand, Gather::default()));
    let operand = adjacent.as_ref().map_or(operand, Tensor::view).broadcast(out.shape);
    let (values, strides) = (operand.values(), operand.strides);
    for_each_row(
        out,
        #[inline(always)]
        move |matrix, row, mut out| {
            let operand = &values[matrix * strides[0] + row * strides[1]..];
            match (out.as_slice_mut(), strides[2]) {
                (Some(out), 0) => {
                    let repeated = function(operand[0]);
                    merge(update, out.iter_mut().map(|out| (out, repeated)), |x| x);
                }
                (Some(out), _) => merge(update, out.iter_mut().zip(operand.iter().copied()), function),
                (None, step) => {
                    merge(update, out.iter_mut().enumerate().map(|(at, out)| (out, operand[at * step])), function)
                }
            }
        },
    );
}

#[inline(always)]
fn merge<'a>(update: Update, pairs: impl Iterator<Item = (&'a mut f32, f32)>, function: impl Fn(f32) -> f32) {
    for (out, operand) in pairs {
        *out = match update {
            Update::Assign => function(operand),
            Update::Add => *out + function(operand),
            Update::Multiply => *out * function(operand),
        };
    }
}

pub fn activate(x: View, activation: Activation) -> Tensor {
    match activation {
        Activation::Swiglu => gated(
            x,
            2,
            #[inline(always)]
            |gate, up| silu(gate) * up,
        ),
        Activation::ReluSquared => gated(
            x,
            1,
            #[inline(always)]
            |x, _| max(0.0, x) * max(0.0, x),
        ),
        Activation::Situ { gate_cap, up_cap } => gated(
            x,
            2,
            #[inline(always)]
            move |gate, up| {
                let up = if let Some(cap) = up_cap { cap * tanh(up * cap.recip()) } else { up };
                gate_cap * tanh(gate * gate_cap.recip()) * sigmoid(gate) * up
            },
        ),
    }
}

fn gated(x: View, branches: usize, function: impl Fn(f32, f32) -> f32 + Copy + Sync) -> Tensor {
    let width = x.width() / branches;
    from_rows(
        [x.shape[0], x.shape[1], width],
        #[inline(always)]
        |matrix, row, out| {
            let (inputs, function) = (x.row(matrix, row), function);
            for ((out, gate), up) in out.iter_mut().zip(inputs).zip(&inputs[inputs.len() - width..]) {
                *out = function(*gate, *up);
            }
        },
    )
}

pub fn convolve(x: View, taps: View, pasts: Vec<ViewMut>) -> Tensor {
    let ([sequences, length, channels], span) = (x.shape, taps.shape[1] - 1);
    assert!(taps.width() == channels && [0, sequences].contains(&pasts.len()));
    let mut pasts: Vec<_> = pasts.into_iter().map(|past| past.array().into_slice().expect("a dense past")).collect();
    assert!(pasts.iter().all(|past| past.len() == (span - 1) * channels));
    let out = from_rows(
        x.shape,
        #[inline(always)]
        |sequence, position, out| {
            out.copy_from_slice(taps.row(0, 0));
            for age in (0..span).rev() {
                let inputs = match (position.checked_sub(age), pasts.get(sequence)) {
                    (Some(earlier), _) => x.row(sequence, earlier),
                    (None, Some(past)) => &past[(span - 1 + position - age) * channels..],
                    (None, None) => continue,
                };
                for ((out, input), tap) in out.iter_mut().zip(inputs).zip(taps.row(0, span - age)) {
                    *out = input.mul_add(*tap, *out);
                }
            }
            for out in out {
                *out = silu(*out);
            }
        },
    );
    for (sequence, past) in pasts.iter_mut().enumerate() {
        past.rotate_left(length.min(span - 1) * channels);
        for (row, position) in past.rchunks_exact_mut(channels).zip((0..length).rev()) {
            row.copy_from_slice(x.row(sequence, position));
        }
    }
    out
}

pub fn rotate(x: ViewMut, table: View) {
    let [_, length, span] = table.shape;
    for_each_row(
        x.columns(0..span),
        #[inline(always)]
        |token, _, head| {
            let (cosines, sines) = table.row(0, token % length).split_at(span / 2);
            let (first, second) = head.into_slice().expect("adjacent values").split_at_mut(span / 2);
            for ((a, b), (cosine, sine)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
                (*a, *b) = (*a * cosine - *b * sine, *b * cosine + *a * sine);
            }
        },
    );
}
