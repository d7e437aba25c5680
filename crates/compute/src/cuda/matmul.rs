//! Matrix products through cuBLAS, which is column-major and so gets each problem transposed.

use std::ffi::c_void;
use std::ptr;

use anyhow::Result;
use cudarc::cublas::sys::{
    self, cublasComputeType_t as Compute, cublasOperation_t as Operation, cudaDataType_t as Type,
};

use super::Cuda;
use super::arguments::{RawView, address};
use super::gpu::lock;
use crate::{Gather, Product, View, ViewMut};

const ALGORITHM: sys::cublasGemmAlgo_t = sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT;

#[derive(Clone, Copy)]
struct Side {
    data: u64,
    kind: Type,
    operation: Operation,
    leading: i32,
    matrix_stride: i64,
}

impl Side {
    fn of(view: RawView) -> Self {
        let ([matrix_stride, row_stride, column_stride], [_, rows, columns]) = (view.strides, view.shape);
        let (operation, leading) = if column_stride == 1 || columns == 1 {
            (Operation::CUBLAS_OP_N, row_stride.max(columns.into()))
        } else {
            assert!(row_stride == 1 || rows == 1, "an operand has adjacent values along one axis");
            (Operation::CUBLAS_OP_T, column_stride.max(rows.into()))
        };
        let kind = if view.narrow == 0 { Type::CUDA_R_32F } else { Type::CUDA_R_16BF };
        Self { data: view.data, kind, operation, leading: leading as i32, matrix_stride }
    }

    /// Dense `[outputs, inputs]` weights at `data`, transposed, of the same type as this operand.
    fn weights(self, data: u64, inputs: usize) -> Self {
        Self { data, operation: Operation::CUBLAS_OP_T, leading: inputs as i32, matrix_stride: 0, ..self }
    }

    fn row_bytes(self) -> usize {
        self.leading as usize * if self.kind == Type::CUDA_R_32F { 4 } else { 2 }
    }
}

fn pointer(value: &f32) -> *const c_void {
    ptr::from_ref(value).cast()
}

impl Cuda {
    fn gemm(&self, name: &'static str, out: RawView, [a, b]: [Side; 2], depth: usize, product: Product) -> Result<()> {
        let rounds = a.kind == Type::CUDA_R_32F && self.is_fast() && !product.exact;
        let compute = if rounds { Compute::CUBLAS_COMPUTE_32F_FAST_TF32 } else { Compute::CUBLAS_COMPUTE_32F };
        let ([count, rows, columns], c, keep) = (out.shape, Side::of(out), f32::from(product.accumulate));
        assert!(c.operation == Operation::CUBLAS_OP_N);
        self.gpu.timed(name, || {
            // SAFETY: the callers checked that the shapes fit, and hold all three operands.
            let status = unsafe {
                sys::cublasGemmStridedBatchedEx(
                    *lock(&self.gpu.blas).handle(),
                    b.operation,
                    a.operation,
                    columns,
                    rows,
                    depth as i32,
                    pointer(&product.scale),
                    b.data as _,
                    b.kind,
                    b.leading,
                    b.matrix_stride,
                    a.data as _,
                    a.kind,
                    a.leading,
                    a.matrix_stride,
                    pointer(&keep),
                    c.data as _,
                    c.kind,
                    c.leading,
                    c.matrix_stride,
                    count,
                    compute,
                    ALGORITHM,
                )
            };
            Ok(status.result()?)
        })
    }

    pub(super) fn multiply_views(&self, out: ViewMut, a: View, b: View, product: Product) -> Result<()> {
        let (a, b) = Product::operands(&out, a, b);
        let name = if product.exact { "exact product" } else { "product" };
        self.gemm(name, out.raw(), [Side::of(a.raw()), Side::of(b.raw())], a.width(), product)
    }

    pub(super) fn add_gram_of_rows(&self, out: ViewMut, x: View, gather: Gather) -> Result<()> {
        let picks = gather.rows.is_some() || gather.factors.is_some();
        let is_ready = !picks && self.is_fast() && x.suits_tensor_cores();
        let gathered = (!is_ready).then(|| self.gather_as(x, gather, self.is_fast())).transpose()?;
        let x = gathered.as_ref().map_or(x, crate::Tensor::view);
        assert!(out.shape == [x.shape[0], x.width(), x.width()] && gather.columns.is_none());
        self.gemm("Hessian", out.raw(), [Side::of(x.transposed().raw()), Side::of(x.raw())], x.shape[1], Product::ADD)
    }

    /// `out = x · weightsᵀ`, for dense weights of the type of `x`.
    pub(super) fn multiply_by_weights(&self, out: RawView, x: View, weights: u64) -> Result<()> {
        let a = Side::of(x.raw());
        self.gemm("projection", out, [a, a.weights(weights, x.width())], x.width(), Product::ASSIGN.exact())
    }

    /// The same for a stack, in one batched call over tiles of rows, each of which points at its run's matrix.
    pub(super) fn multiply_in_tiles(
        &self,
        out: RawView,
        x: View,
        weights: u64,
        ends: &[usize],
        tile: usize,
    ) -> Result<()> {
        let ([_, rows, inputs], outputs) = (x.shape, out.shape[2] as usize);
        assert!(ends.last() == Some(&rows) && ends.iter().all(|end| end.is_multiple_of(tile)));
        let (a, c, tiles) = (Side::of(x.raw()), Side::of(out), || (0..rows).step_by(tile));
        let b = a.weights(weights, inputs);
        let matrices =
            tiles().map(|row| b.data + (ends.partition_point(|&end| end <= row) * outputs * b.row_bytes()) as u64);
        let starts = |side: Side| tiles().map(move |row| side.data + (row * side.row_bytes()) as u64);
        let table = self.gpu.upload(&matrices.chain(starts(a)).chain(starts(c)).collect::<Vec<_>>())?;
        let list = |index: usize| address(&table) + (index * tiles().len() * size_of::<u64>()) as u64;
        self.gpu.timed("grouped projection", || {
            // SAFETY: each pointer of the table starts a whole tile or matrix of memory that the caller holds.
            let status = unsafe {
                sys::cublasGemmBatchedEx(
                    *lock(&self.gpu.blas).handle(),
                    b.operation,
                    a.operation,
                    outputs as i32,
                    tile as i32,
                    inputs as i32,
                    pointer(&1.0),
                    list(0) as _,
                    b.kind,
                    b.leading,
                    list(1) as _,
                    a.kind,
                    a.leading,
                    pointer(&0.0),
                    list(2) as _,
                    c.kind,
                    c.leading,
                    tiles().len() as i32,
                    Compute::CUBLAS_COMPUTE_32F,
                    ALGORITHM,
                )
            };
            Ok(status.result()?)
        })
    }
}
