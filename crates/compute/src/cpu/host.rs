//! Tensors in host memory, as slices and as ndarray views.

use latentq_codec::Stored;
use latentq_codec::simd::vectorized;
use ndarray::{ArrayView3, ArrayViewMut3, ShapeBuilder};
use rayon::prelude::*;

use crate::tensor::Storage;
use crate::{Shape, Tensor, View, ViewMut};

/// Values in one task: enough to hide rayon's overhead, few enough to stay in cache.
pub const TASK: usize = 1 << 15;
const ON_HOST: &str = "a GPU tensor was given to the CPU";

pub fn zeros(shape: Shape) -> Tensor {
    Tensor::new(Storage::Host(vec![0.0; shape.iter().product()]), shape)
}

pub fn blank(shape: Shape) -> Tensor {
    zeros(shape)
}

pub fn load(shape: Shape, pieces: &[Stored]) -> Tensor {
    let (mut out, width) = (blank(shape), shape[2]);
    let mut rest = out.dense_mut();
    let parts: Vec<_> =
        pieces.iter().map(|piece| rest.split_off_mut(..piece.size()).expect("too many values")).collect();
    assert!(rest.is_empty(), "too few values for {shape:?}");
    let rows = TASK.div_ceil(width);
    parts.into_par_iter().zip(pieces).for_each(|(part, piece)| {
        part.par_chunks_mut(rows * width).enumerate().for_each(|(task, values)| {
            piece.rows(task * rows..task * rows + values.len() / width, width).decode(values);
        });
    });
    out
}

/// A new tensor whose rows are written in parallel by `fill(matrix, row, values)`, which is vectorized if inlined.
pub fn from_rows(shape: Shape, fill: impl Fn(usize, usize, &mut [f32]) + Sync) -> Tensor {
    let (mut out, [_, rows, width]) = (blank(shape), shape);
    let lines = TASK.div_ceil(width);
    out.dense_mut().par_chunks_mut(lines * width).enumerate().for_each(|(task, values)| {
        vectorized(
            #[inline(always)]
            || {
                for (line, values) in (task * lines..).zip(values.chunks_exact_mut(width)) {
                    fill(line / rows, line % rows, values);
                }
            },
        );
    });
    out
}

impl<'a> View<'a> {
    /// The storage from this view's first value on.
    pub(super) fn values(&self) -> &'a [f32] {
        let Storage::Host(values) = self.storage else { panic!("{ON_HOST}") };
        &values[self.offset..]
    }

    pub(super) fn dense(&self) -> &'a [f32] {
        assert!(self.is_dense());
        &self.values()[..self.size()]
    }

    #[inline(always)]
    pub(super) fn row(&self, matrix: usize, row: usize) -> &'a [f32] {
        assert!((self.strides[2] == 1 || self.width() == 1) && matrix < self.shape[0] && row < self.shape[1]);
        &self.values()[matrix * self.strides[0] + row * self.strides[1]..][..self.width()]
    }

    pub(super) fn array(&self) -> ArrayView3<'a, f32> {
        ArrayView3::from_shape(self.shape.strides(self.strides), self.values()).expect("a view lies within its tensor")
    }
}

impl<'a> ViewMut<'a> {
    pub(super) fn array(self) -> ArrayViewMut3<'a, f32> {
        let Storage::Host(values) = self.storage else { panic!("{ON_HOST}") };
        ArrayViewMut3::from_shape(self.shape.strides(self.strides), &mut values[self.offset..])
            .expect("rows do not overlap")
    }
}

impl Tensor {
    pub(super) fn dense_mut(&mut self) -> &mut [f32] {
        self.view_mut().array().into_slice().expect("a dense tensor")
    }
}
