//! The operations of the forward pass and the solver, on CPU and CUDA.
//!
//! [`Backend`] lists them. They work on a three-dimensional [`Tensor`] or a strided [`View`] of one.

mod backend;
mod cholesky;
mod cpu;
mod cuda;
mod device;
mod operands;
mod panels;
mod routing;
mod tensor;

pub use backend::{Backend, MAX_BATCH};
pub use cholesky::Cholesky;
pub use cuda::compile::{
    cache_folder as kernel_cache, compile as compile_kernels, is_available as can_compile_kernels,
};
pub use cuda::survey::{Requirement, gpu_count, gpu_requirements};
pub use device::{Device, DeviceChoice, OutOfMemory, Precision};
pub use operands::{
    Activation, Divergence, Function, Gather, Groups, Lender, Product, Reduction, Scan, Update, Weights,
};
pub use panels::*;
pub use routing::{Dispatch, InputRows, Placement, Routes, Routing, Selection};
pub use tensor::{Shape, Strided, Tensor, View, ViewMut};
