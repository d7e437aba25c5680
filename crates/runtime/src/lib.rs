//! Generates text from weights as they are stored, through the same forward pass that measures them.
//!
//! A [`Decoder`] turns tokens into logits and keeps each sequence's past in a cache. A [`Runtime`] adds the tokenizer,
//! sampling, batching and the reuse of prefixes.

mod bench;
mod decoder;
mod generate;
mod prefixes;
mod prompts;
mod reply;
mod runtime;
mod sampling;
mod settings;
mod stats;

pub use bench::{Measurement, Workload};
pub use decoder::Decoder;
pub use prompts::Prompt;
pub use reply::{Completion, Finish};
pub use runtime::{Runtime, open_checked};
pub use sampling::Sampling;
pub use settings::Settings;
pub use stats::{DecodeRate, ExpertLoad, Footprint, Latency, Stats};
