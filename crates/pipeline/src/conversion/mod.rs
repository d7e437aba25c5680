//! Changes a checkpoint's layout and keeps its values.

mod folder;
pub(crate) mod gguf;
mod job;
mod loss;
mod route;
mod source;

use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};
use latentq_codec::Format;
use latentq_export::Verdict;
use serde::Serialize;

pub use loss::Loss;

use self::source::Source;
use crate::host::staging::Staging;
use crate::{Bytes, Events, Subject};

/// What a checkpoint can be converted to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Layout {
    /// A folder for vLLM, SGLang and transformers
    CompressedTensors,
    /// A folder as NVIDIA's ModelOpt writes them
    Modelopt,
    /// One file for llama.cpp
    Gguf,
    /// A folder with nothing quantized
    Bf16,
}

impl fmt::Display for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The options of a conversion.
#[derive(Clone, Debug, clap::Args)]
pub struct ConversionOptions {
    /// The layout to write
    #[arg(long, value_name = "LAYOUT", ignore_case = true)]
    pub to: Layout,
    /// `nvfp4` recasts MXFP4 matrices as NVFP4, which ModelOpt's layout always does
    #[arg(long, value_name = "FORMAT")]
    pub format: Option<Format>,
    /// Go on even if weights change or tensors are left out
    #[arg(long)]
    pub allow_lossy: bool,
    /// The most data in one weight file of a folder [default: 5GB]
    #[arg(long, value_name = "BYTES")]
    pub shard_size: Option<Bytes>,
    /// Replace an earlier output
    #[arg(long)]
    pub force: bool,
}

impl ConversionOptions {
    fn check(&self) -> Result<()> {
        let is_packed_folder = [Layout::CompressedTensors, Layout::Modelopt].contains(&self.to);
        ensure!(
            self.format.is_none_or(|format| format == Format::Nvfp4 && is_packed_folder),
            "--format takes only nvfp4, for compressed-tensors or ModelOpt; `latentq quantize` rounds to other formats"
        );
        ensure!(self.shard_size.is_none() || self.to != Layout::Gguf, "GGUF is one file; leave out --shard-size");
        ensure!(self.shard_size.is_none_or(|size| size.0 > 0), "--shard-size must be above zero");
        Ok(())
    }
}

/// What `convert` did.
#[derive(Clone, Debug, Serialize)]
pub struct Conversion {
    /// The source's dialect.
    pub from: String,
    /// The output's layout.
    pub to: Layout,
    /// The size of the output's weight files.
    pub bytes: u64,
    /// The size of the source's.
    pub source_bytes: u64,
    /// Whether every weight has its value, and no tensor was left out.
    pub lossless: bool,
    /// What was lost.
    pub loss: Loss,
    /// What else changed.
    pub notes: Vec<String>,
    /// What each engine makes of the output.
    pub engines: Vec<Verdict>,
}

/// Converts the checkpoint at `source` into a new folder or file, `target`.
pub fn convert(source: &Path, target: &Path, options: &ConversionOptions, events: Events) -> Result<Conversion> {
    options.check()?;
    let check = || match options.to {
        Layout::Gguf => Staging::check_gguf(target, source, options.force),
        _ => Staging::check(target, source, options.force),
    };
    let source = Source::open(source)?;
    check()?;
    let (staging, mut notes) = (Staging::new(target)?, Vec::new());
    let loss = match options.to {
        Layout::Gguf => gguf::write(&source, &staging.file()?, options, &mut notes, events)?,
        _ => folder::write(&source, &staging.folder(), options, &mut notes, events)?,
    };
    let written = Subject::open(&staging.folder())?;
    if let Some(problem) = latentq_export::disagreements(written.inventory())?.first() {
        anyhow::bail!("the output failed validation and was removed: {problem}; --to bf16 stores any checkpoint");
    }
    let engines = written.verdicts(target, 1)?;
    let (bytes, checkpoint) = (written.inventory().checkpoint.bytes(), &source.inventory().checkpoint);
    drop(written);
    checkpoint.check_unchanged()?;
    check()?;
    staging.publish()?;
    Ok(Conversion {
        from: checkpoint.quantization.dialect.to_string(),
        to: options.to,
        bytes,
        source_bytes: checkpoint.bytes(),
        lossless: loss.is_none(),
        loss,
        notes,
        engines,
    })
}
