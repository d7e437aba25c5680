//! The ways in which checkpoints store quantized modules.
//!
//! Modules are found in the compressed-tensors layout only. Other dialects' tensors are translated to it on opening.

mod compressed_tensors;
pub mod modelopt;
mod quantization;
mod translation;

pub(crate) use compressed_tensors::{find, implied_shape};
pub use compressed_tensors::{input_scale_tensor, layout_specs, packed_specs, packed_tensors};
pub use quantization::{Dialect, Quantization};
pub(crate) use translation::translate;
