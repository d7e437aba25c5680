//! The jobs: inspect, measure sensitivity, plan, solve, write, validate and evaluate.
//!
//! Each returns values and reports [`Event`]s. Nothing here prints.

mod bench;
mod calibrate;
mod canary;
mod card;
pub mod conversion;
mod destination;
mod evaluate;
mod events;
mod footprint;
mod gguf_output;
mod inspect;
mod memory;
mod nearest;
mod output;
mod parts;
mod pass;
mod plan;
mod produce;
mod quantize;
mod recipe;
pub mod regression;
mod resources;
mod rounding;
mod sensitivity;
pub mod slurm;
mod solver;
mod spill;
mod staging;
mod step;
mod streams;
mod subject;
mod supervisor;
mod text;
mod validate;
mod work;

pub use evaluate::{Score, logits};
pub use events::{Event, Events};
pub use inspect::{Inspection, inspect};
pub use memory::MemoryOption;
pub use quantize::{Outcome, check_request, quantize, quantize_step};
pub use recipe::{Activations, Bytes, CalibrationOptions, DeviceOptions, Method, Recipe, Rule};
pub use sensitivity::{Analysis, Response, Sensitivity, analyze};
pub use staging::write_atomically;
pub use step::Step;
pub use subject::Subject;
pub use supervisor::{Halt, supervise};
pub use text::evaluation_windows;
pub use validate::{Validation, validate, validate_for};
pub use work::how_to_resume;

/// This program, as the files that it writes name it.
const PRODUCER: &str = concat!("latentq ", env!("CARGO_PKG_VERSION"));
