//! Quantizes, validates and compares hybrid language models.
//!
//! The `latentq` program is a thin layer over what is exported here.

pub use latentq_codec::Format;
pub use latentq_compute::{Device, DeviceChoice, Precision};
pub use latentq_model::Model;
pub use latentq_pipeline::*;
