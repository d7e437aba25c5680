//! Quantizes, validates, compares and runs hybrid language models.
//!
//! The `latentq` program is a thin layer over what is exported here. To check a packed model and generate from it:
//!
//! ```no_run
//! use latentq::{Cache, Device, DeviceChoice, Precision, Prompt, Runtime, Settings};
//!
//! let device = Device::open(DeviceChoice::Auto, Precision::Fast)?;
//! let mut runtime = Runtime::open("granite-4bit".as_ref(), device)?;
//! let prompt = Prompt::text(&runtime.tokenizer, "Once upon a time")?;
//! let logits = runtime.decoder.logits(&prompt.tokens, &mut Cache::default())?;
//! let completions = runtime.generate(&[prompt], &Settings::default())?;
//! println!("{}", completions[0].text);
//! # anyhow::Ok(())
//! ```

pub use latentq_codec::Format;
pub use latentq_compute::{Device, DeviceChoice, Precision};
pub use latentq_export::{Engine, Status, Verdict};
pub use latentq_hub as hub;
pub use latentq_model::{Cache, Model, Role};
pub use latentq_pipeline::*;
pub use latentq_report as report;
pub use latentq_runtime::{Completion, Decoder, Finish, Prompt, Runtime, Sampling, Settings, Stats, Workload};
pub use latentq_text::Tokenizer;
