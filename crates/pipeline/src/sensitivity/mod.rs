//! How much each unit's rounding costs in KL, in each format.

mod analyze;
mod exact;
mod predict;
mod response;
mod sample;
mod stand_ins;
mod sweep;

use std::path::Path;

use anyhow::{Result, ensure};
use latentq_checkpoint::read_json;
use latentq_codec::Format;
use latentq_model::{Inventory, Role, Unit};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::analyze::{Analysis, analyze};
pub(crate) use self::predict::predict;
pub use self::response::Response;
pub(crate) use self::sample::Sample;
pub(crate) use self::sweep::Sweep;
use crate::Method;
use crate::solver::{UnitFormat, is_recast};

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
