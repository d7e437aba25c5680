//! Measuring sensitivity as a job of its own.

use anyhow::Result;
use latentq_codec::Format;
use latentq_compute::Precision;
use latentq_model::Model;

use super::exact::swap_and_rerun;
use super::{Sample, Sensitivity, Sweep, fitting, predict};
use crate::forward::pass::shrinking;
use crate::forward::text::calibration_windows;
use crate::{CalibrationOptions, DeviceOptions, Events};

/// What `analyze` can be told.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct Analysis {
    /// Swap each unit in each format and rerun, instead of predicting
    #[arg(long)]
    pub exact: bool,
    /// Only this format; repeatable [default: all]
    #[arg(long = "format", value_name = "FORMAT")]
    pub formats: Vec<Format>,
    /// Tokens of the calibration text to take KL on [default: to suit the device and the model]
    #[arg(long, value_name = "TOKENS")]
    pub sample: Option<usize>,
    /// What to calibrate on.
    #[command(flatten)]
    pub data: CalibrationOptions,
    /// Where to compute.
    #[command(flatten)]
    pub compute: DeviceOptions,
}

/// Measures every unit of a model.
pub fn analyze(model: &Model, options: &Analysis, events: Events) -> Result<Sensitivity> {
    let device = options.compute.open(Precision::Fast, events)?;
    let (seed, method) = (options.compute.seed.unwrap_or(0), options.data.method.unwrap_or_default());
    let (windows, _) = calibration_windows(model, &device, &options.data, 0, seed, events)?;
    let sample = &Sample::new(model, &device, &windows, options.sample);
    let spill_folder = &options.data.spill_folder.clone().unwrap_or_else(std::env::temp_dir);
    let formats: Vec<_> =
        Format::every().filter(|format| options.formats.is_empty() || options.formats.contains(format)).collect();
    let units: Vec<_> = model.inventory.units.iter().filter(|unit| fitting(unit, &formats).next().is_some()).collect();
    let measure = if options.exact { swap_and_rerun } else { predict };
    let found = shrinking(&device, events, |device| {
        measure(&Sweep { model, device, sample, units: &units, method, spill_folder, events }, &formats)
    })?;
    Ok(Sensitivity { source_fingerprint: model.inventory.checkpoint.fingerprint(), ..found })
}
