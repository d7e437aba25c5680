//! The jobs: inspect, measure sensitivity, plan, solve, write, validate and evaluate.
//!
//! Each returns values and reports [`Event`]s. Nothing here prints.

mod calibrate;
mod canary;
pub mod conversion;
mod destination;
mod evaluate;
mod events;
mod gguf_output;
mod inspect;
mod nearest;
mod output;
mod pass;
mod plan;
mod quantize;
mod recipe;
pub mod regression;
mod rounding;
mod sensitivity;
mod solver;
mod staging;
mod subject;
mod text;
mod validate;

pub use evaluate::{Score, compare, logits};
pub use events::{Event, Events};
pub use inspect::{Inspection, inspect};
pub use quantize::{Outcome, quantize};
pub use recipe::{Activations, Bytes, CalibrationOptions, DeviceOptions, Method, Recipe, Rule};
pub use sensitivity::{Analysis, Response, Sensitivity, analyze};
pub use staging::write_atomically;
pub use subject::Subject;
pub use text::evaluation_windows;
pub use validate::{Validation, validate, validate_for};
