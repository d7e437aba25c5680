//! Block-scaled number formats: rounding, packing and decoding.
//!
//! A weight is `element × scale / divisor`. Elements lie on a small [`Grid`], a block of them along a row
//! shares a scale, and the divisor belongs to a row or a matrix. This crate knows no files and no models.

mod element;
mod format;
pub mod ggml;
mod nearest;
mod packed;
pub mod recast;
mod rounding;
mod scalar;
pub mod simd;
mod stored;

pub use element::{Element, Grid};
pub use format::Format;
pub use nearest::{nearest_scales, round_activations};
pub use packed::{Layout, Packed, encode_codes};
pub use rounding::{Feedback, LANES, Lanes, MAX_BLOCK, Rounding, ScaleRule};
pub use scalar::Scalar;
pub use stored::Stored;
