//! Block-scaled number formats: rounding, packing and decoding.
//!
//! A weight is `element × scale / divisor`. Elements lie on a small [`Grid`], a block of them along a row
//! shares a scale, and the divisor belongs to a row or a matrix. In GGUF's formats a scale is a multiple of a unit
//! that several blocks share, and Q4_K subtracts an offset. This crate knows no files and no models.

mod element;
mod format;
pub mod ggml;
mod levels;
mod multiples;
mod nearest;
mod packed;
pub mod recast;
pub mod registers;
mod rounding;
mod scalar;
mod scaling;
pub mod simd;
mod stored;

pub use element::{Element, Grid};
pub use format::Format;
pub use levels::UNEVEN_LEVELS;
pub use multiples::{MultipleRule, UnitRule};
pub use nearest::{nearest_scales, round_activations, round_to_nearest};
pub use packed::{Layout, Packed, encode_codes};
pub use rounding::{Feedback, Frames, LANES, Lanes, MAX_BLOCK, Rounding, ScaleRule, Search};
pub use scalar::Scalar;
pub use scaling::Scaling;
pub use stored::Stored;
