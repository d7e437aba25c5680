//! The jobs: inspect, measure sensitivity, plan, solve, write, validate and evaluate.
//!
//! Each returns values and reports [`Event`]s. Nothing here prints.
//!
//! A module uses only those before it: `host`, `forward`, `solver`, `sensitivity`, `conversion`, `output`, `plan` and
//! `quantize`. `regression` needs only the first two.

mod bytes;
mod card;
pub mod conversion;
mod events;
mod forward;
mod host;
mod inspect;
mod options;
mod output;
mod plan;
mod quantize;
mod recipe;
pub mod regression;
mod sensitivity;
mod solver;
mod subject;
mod validate;

pub use bytes::Bytes;
pub use events::{Event, Events};
pub use forward::compare::Score;
pub use forward::logits::logits;
pub use host::files::write_atomically;
pub use host::memory::MemoryOption;
pub use host::supervisor::{Halt, supervise};
pub use inspect::{Inspection, inspect};
pub use options::{CalibrationOptions, DeviceOptions, Method};
pub use quantize::{Outcome, Step, check_request, how_to_resume, quantize, quantize_step, slurm};
pub use recipe::{Activations, Recipe, Rule};
pub use sensitivity::{Analysis, Response, Sensitivity, analyze};
pub use subject::Subject;
pub use validate::{Validation, validate, validate_for};

/// This program, as the files that it writes name it.
const PRODUCER: &str = concat!("latentq ", env!("CARGO_PKG_VERSION"));
