//! Matrix products through cuBLAS, which is column-major and so gets each problem transposed.

use std::ffi::c_void;
use std::ptr;

use anyhow::Result;
use cudarc::cublas::sys::{
    self, cublasComputeType_t as Compute, cublasOperation_t as Operation, cudaDataType_t as Type,
};
use cudarc::driver::CudaSlice;
use latentq_kernels::Source;

use super::Cuda;
use super::arguments::{RawView, address, four_per_thread, optional};
use super::gpu::lock;
use crate::{Backend, Gather, Groups, Precision, Product, Tensor, View, ViewMut, Weights};

/// Rows in one product of a grouped projection.
pub const GROUP_TILE: usize = 128;
const ALGORITHM: sys::cublasGemmAlgo_t = sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT;

/// Dense matrices in the type that products read.
enum Operand {
    Wide(Tensor),
    Narrow(CudaSlice<u16>),
}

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
        Self { data: view.data, kind: Type::CUDA_R_32F, operation, leading: leading as i32, matrix_stride }
    }
}

impl Operand {
    /// The side, and the bytes in one of its rows.
    fn side(&self, width: usize, operation: Operation) -> (Side, usize) {
        let (data, kind, size) = match self {
            Self::Wide(tensor) => (tensor.raw().data, Type::CUDA_R_32F, 4),
            Self::Narrow(memory) => (address(memory), Type::CUDA_R_16BF, 2),
        };
        (Side { data, kind, operation, leading: width as i32, matrix_stride: 0 }, width * size)
    }
}

fn pointer(value: &f32) -> *const c_void {
    ptr::from_ref(value).cast()
}

impl Cuda {
    fn gemm(&self, name: &'static str, out: RawView, [a, b]: [Side; 2], depth: usize, product: Product) -> Result<()> {
        let rounds = a.kind == Type::CUDA_R_32F && self.precision == Precision::Fast && !product.exact;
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

    /// Dense BF16 rows.
    pub(super) fn narrow(&self, x: View, gather: Gather) -> Result<CudaSlice<u16>> {
        let (shape, mut source) = (gather.shape(x.shape), x.raw());
        let (picks, factors) = (self.gpu.upload_optional(gather.rows)?, self.gpu.upload_optional(gather.factors)?);
        let (out, config) = (self.gpu.allocate(shape.iter().product())?, four_per_thread(shape, x));
        source.shape[1] = shape[1] as i32;
        self.gpu.launch(
            Source::Codec,
            "narrow",
            config,
            &[&address(&out), &source, &optional(&picks), &optional(&factors)],
        )?;
        Ok(out)
    }

    pub(super) fn add_gram_of_rows(&self, out: ViewMut, x: View, gather: Gather) -> Result<()> {
        let [count, rows, width] = gather.shape(x.shape);
        assert!(out.shape == [count, width, width] && gather.columns.is_none());
        let operand = if self.precision == Precision::Fast {
            Operand::Narrow(self.narrow(x, gather)?)
        } else {
            Operand::Wide(self.gather(x, gather)?)
        };
        let side = |operation| Side { matrix_stride: (rows * width) as i64, ..operand.side(width, operation).0 };
        self.gemm("Hessian", out.raw(), [Operation::CUBLAS_OP_T, Operation::CUBLAS_OP_N].map(side), rows, Product::ADD)
    }

    pub(super) fn prepare_weights(&self, weights: Tensor) -> Result<Weights> {
        let shape = weights.shape;
        let form = if self.precision == Precision::Fast {
            Operand::Narrow(self.narrow(weights.view(), Gather::default())?)
        } else {
            Operand::Wide(weights)
        };
        Ok(Weights { shape, form: Box::new(form) })
    }

    pub(super) fn project_rows(&self, x: View, weights: &Weights, groups: Option<Groups>) -> Result<Tensor> {
        let (form, [count, outputs, inputs]) =
            (weights.form.downcast_ref().expect("weights prepared on the GPU"), weights.shape);
        assert_eq!([x.shape[0], groups.map_or(1, |groups| groups.ends.len()), x.width()], [1, count, inputs]);
        let picks = groups.and_then(|groups| groups.sources);
        let gathered = match form {
            Operand::Narrow(_) => Some(Operand::Narrow(self.narrow(x, Gather { rows: picks, ..Gather::default() })?)),
            Operand::Wide(_) if picks.is_none() => None,
            Operand::Wide(_) => Some(Operand::Wide(self.gather(x, Gather { rows: picks, ..Gather::default() })?)),
        };
        let (a, a_row) = match &gathered {
            Some(gathered) => gathered.side(inputs, Operation::CUBLAS_OP_N),
            None => (Side::of(x.raw_rows()), x.strides[1] * size_of::<f32>()),
        };
        let (b, b_row) = form.side(inputs, Operation::CUBLAS_OP_T);
        let out = self.gpu.blank([1, picks.map_or(x.shape[1], <[u32]>::len), outputs])?;
        let Some(Groups { ends, .. }) = groups else {
            self.gemm("projection", out.raw(), [a, b], inputs, Product::ASSIGN.exact())?;
            return Ok(out);
        };

        // One batched call over equal tiles of rows, each pointing at its group's matrix.
        assert!(ends.last() == Some(&out.shape[1]) && ends.iter().all(|end| end.is_multiple_of(GROUP_TILE)));
        let tiles = || (0..out.shape[1]).step_by(GROUP_TILE);
        let matrices = tiles().map(|row| b.data + (ends.partition_point(|&end| end <= row) * outputs * b_row) as u64);
        let (results, c_row) = (out.raw().data, outputs * size_of::<f32>());
        let rows =
            tiles().map(|row| a.data + (row * a_row) as u64).chain(tiles().map(|row| results + (row * c_row) as u64));
        let table = self.gpu.upload(&matrices.chain(rows).collect::<Vec<_>>())?;
        let list = |index: usize| address(&table) + (index * tiles().len() * size_of::<u64>()) as u64;
        self.gpu.timed("grouped projection", || {
            // SAFETY: each pointer of the table starts a whole tile or matrix of memory that this function holds.
            let status = unsafe {
                sys::cublasGemmBatchedEx(
                    *lock(&self.gpu.blas).handle(),
                    b.operation,
                    a.operation,
                    outputs as i32,
                    GROUP_TILE as i32,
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
                    Type::CUDA_R_32F,
                    outputs as i32,
                    tiles().len() as i32,
                    Compute::CUBLAS_COMPUTE_32F,
                    ALGORITHM,
                )
            };
            Ok(status.result()?)
        })?;
        Ok(out)
    }
}
