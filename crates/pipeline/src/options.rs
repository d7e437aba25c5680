//! Options that several jobs share.

use std::error::Error;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use latentq_compute::{Device, DeviceChoice, Precision};
use serde::{Deserialize, Serialize};

use crate::{Bytes, Events, MemoryOption};

/// How weights are rounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// With error feedback, from the activations on calibration text.
    #[default]
    Calibrated,
    /// Each block on its own, with a scale search. It needs no text and no forward pass.
    Nearest,
}

/// Where and how to compute.
#[derive(Args, Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[command(next_help_heading = "Computing")]
pub struct DeviceOptions {
    /// auto, cpu, cuda or cuda:N [default: auto]
    #[arg(long)]
    pub device: Option<String>,
    /// CPU threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub threads: Option<u16>,
    /// For sampling tokens and windows of text; 0 takes text from its start [default: 0]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// The accuracy of matrix products [default: exact for scores, otherwise fast]
    #[arg(long, ignore_case = true)]
    pub precision: Option<Precision>,
    /// The cap on host memory.
    #[command(flatten)]
    #[serde(flatten)]
    pub host: MemoryOption,
    /// The GPU memory to size batches for [default: what is free]
    #[arg(long, value_name = "BYTES")]
    pub gpu_memory: Option<Bytes>,
}

/// Batches decide the last bits of sums, so they must not follow every small change in a GPU's free memory.
fn rounded_down(bytes: u64) -> u64 {
    let step = 1 << bytes.max(8).ilog2() >> 3;
    bytes / step * step
}

impl DeviceOptions {
    /// Makes the memory cap and the threads those of this process. One that already has rayon's threads keeps them.
    pub fn apply(&self) -> Result<()> {
        self.host.apply();
        let pool =
            self.threads.map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads.into()).build_global());
        match pool {
            Some(Err(error)) if error.source().is_some() => {
                Err(error).context("cannot start the threads; lower --threads")
            }
            _ => Ok(()),
        }
    }

    /// Opens the device and says which it is.
    pub fn open(&self, default: Precision, events: Events) -> Result<Device> {
        self.apply()?;
        let choice = self.device.as_deref().map_or(Ok(DeviceChoice::Auto), str::parse).map_err(anyhow::Error::msg)?;
        let mut device = Device::open(choice, self.precision.unwrap_or(default))?;
        if device.is_gpu() {
            device = device.limited(self.gpu_memory.map_or(rounded_down(device.working_memory()), |given| given.0));
        }
        let why = match (device.why_no_gpu(), choice) {
            (Some(why), _) => format!(", because {why}"),
            (None, DeviceChoice::Auto) => ", the first GPU".into(),
            _ => String::new(),
        };
        events.note(format!("Device: {}{why}", device.describe()));
        Ok(device)
    }
}

/// What to calibrate on.
#[derive(Args, Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[command(next_help_heading = "Calibration")]
pub struct CalibrationOptions {
    /// How to round [default: calibrated]
    #[arg(long, ignore_case = true)]
    pub method: Option<Method>,
    /// Text, JSONL or Parquet, repeatable; or `self`, for text that the model writes [default: the built-in corpus]
    #[arg(long, value_name = "FILE")]
    #[serde(default)]
    pub calibration: Vec<PathBuf>,
    /// Calibration windows [default: to suit the device and the model]
    #[arg(long, value_name = "N")]
    pub windows: Option<usize>,
    /// Tokens in each window [default: 2048 on a GPU, 512 on a CPU]
    #[arg(long, value_name = "N")]
    pub length: Option<usize>,
    /// Where activations go that do not fit in memory [default: beside the output, or the temporary folder]
    #[arg(long, value_name = "DIR")]
    pub spill_folder: Option<PathBuf>,
}
