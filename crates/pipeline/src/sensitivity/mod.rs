//! How much each unit's rounding costs in KL, in each format.

mod predict;
mod response;
mod sample;
mod stand_ins;
mod sweep;

use std::path::Path;

use anyhow::{Result, ensure};
use latentq_checkpoint::read_json;
use latentq_codec::Format;
use latentq_compute::{Device, Precision};
use latentq_model::{Inventory, Model, Role, Unit};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(crate) use self::predict::predict;
pub use self::response::Response;
pub(crate) use self::sample::Sample;
use self::sweep::{Sweep, Trial};
use crate::forward::pass::shrinking;
use crate::forward::text::Texts;
use crate::solver::{UnitFormat, is_recast};
use crate::{CalibrationOptions, DeviceOptions, Events, Method};

/// The result of `analyze`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Sensitivity {
    /// The version of this file's format.
    pub format_version: u32,
    /// The hash of the model's config and tensors.
    pub source_fingerprint: String,
    /// The rounding that the figures are for.
    pub method: Method,
    /// Whether every figure was measured by swapping and rerunning, and not predicted.
    pub exact: bool,
    /// The tokens that KL was taken on.
    pub tokens: usize,
    /// How the KL of several units together follows from that of each.
    pub response: Response,
    /// The units, in the order of the forward pass.
    pub units: Vec<UnitCosts>,
}

/// One unit's costs.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct UnitCosts {
    /// The unit.
    pub unit: String,
    /// Its layer, unless it is outside the layers.
    pub layer: Option<usize>,
    /// What it does.
    pub role: Role,
    /// Its size in the source.
    pub source_bytes: u64,
    /// Each format that its width allows, with that format's fallback in a projection that needs it.
    pub formats: Vec<Cost>,
    /// The down projection's share of the damage, where a plan for GGUF may give it a format of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_share: Option<f64>,
}

/// What one format does to a unit.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Cost {
    /// The format.
    pub format: Format,
    /// The unit's size in it.
    pub bytes: u64,
    /// The model's KL with this unit alone in it.
    pub kl: f64,
}

impl UnitCosts {
    fn new(inventory: &Inventory, unit: &Unit, costs: impl Iterator<Item = (Format, f64)>) -> Self {
        let cost = |(format, kl)| {
            let fitted = UnitFormat::fitting(unit, format)?;
            let kl = if is_recast(unit, fitted) { 0.0 } else { kl };
            Some(Cost { format, bytes: fitted.bytes(unit, inventory.scalar()), kl })
        };
        let formats = costs.filter_map(cost).collect();
        Self {
            unit: unit.name.clone(),
            layer: unit.layer,
            role: unit.role,
            source_bytes: unit.bytes(),
            formats,
            last_share: None,
        }
    }
}

/// Those of `formats` whose blocks fit the unit's rows.
fn fitting<'a>(unit: &'a Unit, formats: &'a [Format]) -> impl Iterator<Item = Format> + 'a {
    formats.iter().copied().filter(|&format| UnitFormat::fitting(unit, format).is_some())
}

impl Sensitivity {
    const VERSION: u32 = 1;

    fn new(method: Method, sample: &Sample, response: Response, units: Vec<UnitCosts>) -> Self {
        Self {
            format_version: Self::VERSION,
            source_fingerprint: String::new(),
            method,
            exact: false,
            tokens: sample.probes.len(),
            response,
            units,
        }
    }

    /// Reads a file, which must be about this checkpoint.
    pub fn read(path: &Path, inventory: &Inventory) -> Result<Self> {
        let (found, file): (Self, _) = (read_json(path)?, path.display());
        ensure!(
            found.format_version <= Self::VERSION,
            "{file} has format version {}; upgrade latentq to read it",
            found.format_version
        );
        let is_sound =
            found.response.flips >= 0.0 && found.units.iter().flat_map(|unit| &unit.formats).all(|cost| cost.kl >= 0.0);
        ensure!(is_sound, "{file} has a negative `kl` or `flips`; run `latentq analyze` again");
        let mut shares = found.units.iter().filter_map(|unit| unit.last_share);
        ensure!(
            shares.all(|share| (0.0..=1.0).contains(&share)),
            "{file} has a `last_share` outside 0 to 1; run `latentq analyze` again"
        );
        ensure!(
            found.source_fingerprint == inventory.checkpoint.fingerprint(),
            "{file} is about another checkpoint; run `latentq analyze` on this one"
        );
        Ok(found)
    }
}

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
    let texts = Texts::read(model, &device, &options.data, &[], options.compute.seed.unwrap_or(0), events)?;
    let (sample, method) =
        (Sample::new(model, &device, &texts.calibration, options.sample), options.data.method.unwrap_or_default());
    let formats: Vec<_> =
        Format::every().filter(|format| options.formats.is_empty() || options.formats.contains(format)).collect();
    let units: Vec<_> = model.inventory.units.iter().filter(|unit| fitting(unit, &formats).next().is_some()).collect();
    let measure = if options.exact { swap_and_rerun } else { predict };
    let found = shrinking(&device, events, |device| measure(model, device, &sample, method, &units, &formats, events))?;
    Ok(Sensitivity { source_fingerprint: model.inventory.checkpoint.fingerprint(), ..found })
}

fn swap_and_rerun(
    model: &Model,
    device: &Device,
    sample: &Sample,
    method: Method,
    units: &[&Unit],
    formats: &[Format],
    events: Events,
) -> Result<Sensitivity> {
    let mut trials: Vec<Trial> =
        units.iter().flat_map(|&unit| fitting(unit, formats).map(move |format| vec![(unit, format)])).collect();
    let in_first_format = |trial: &Trial| {
        trial[0].0.role == model.inventory.bulk_role() && fitting(trial[0].0, formats).next() == Some(trial[0].1)
    };
    trials.push(trials.iter().filter(|trial| in_first_format(trial)).flatten().copied().collect());
    let sweep = Sweep { model, device, sample, watched: units, calibrates: method == Method::Calibrated, events };
    let mut kls = sweep.run(
        &trials,
        &mut |stage, unit, format| stage.solver(unit).and_then(|solver| solver.swaps(solver.experts(), format)),
        &mut |_| Ok(()),
    )?;
    let whole = kls.pop().unwrap_or_default();
    let parts: Vec<_> =
        trials.iter().zip(&kls).filter(|(trial, _)| in_first_format(trial)).map(|(_, kl)| *kl).collect();
    let mut kls = kls.into_iter();
    let costs =
        units.iter().map(|unit| UnitCosts::new(&model.inventory, unit, fitting(unit, formats).zip(&mut kls))).collect();
    Ok(Sensitivity { exact: true, ..Sensitivity::new(method, sample, Response::fit(&parts, whole), costs) })
}
