//! What the planner expects each choice to cost.

use std::collections::HashMap;

use anyhow::{Context, Result};
use latentq_codec::{Format, Scalar};
use latentq_model::{Role, Unit};

use crate::Sensitivity;
use crate::sensitivity::UnitCosts;
use crate::solver::UnitFormat;
use crate::solver::nearest::relative_error;

/// The last projection's share of a unit's damage, where that was not measured.
const EVEN_SHARE: f64 = 0.5;

/// The damage of a unit whose projections differ, from that of the whole unit in the format of each.
fn blend([first, last]: [f64; 2], last_share: f64) -> f64 {
    first + last_share * (last - first)
}

/// By a unit's name.
type KlTable<'a> = HashMap<&'a str, &'a UnitCosts>;

/// Damage, which adds up across units: from KL where that was measured, and a rounding error where not.
pub struct Costs<'a> {
    measured: Option<(&'a Sensitivity, KlTable<'a>)>,
    /// Each format's error on bell-shaped weights.
    typical: HashMap<Format, f64>,
}

impl<'a> Costs<'a> {
    pub fn new(sensitivity: Option<&'a Sensitivity>) -> Self {
        let table = |found: &'a Sensitivity| found.units.iter().map(|unit| (unit.unit.as_str(), unit)).collect();
        // The logistic distribution's quantiles, in a scattered order.
        let uniform = |at: u64| {
            (at.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 41) as f32
        };
        let sample: Vec<_> = (1..=8192).map(|at| ((uniform(at) + 0.5) / (8_388_607.5 - uniform(at))).ln()).collect();
        let typical =
            Format::every().map(|format| (format, relative_error(&sample, 1024, format, Scalar::Bf16))).collect();
        Self { measured: sensitivity.map(|found| (found, table(found))), typical }
    }

    /// The KL that the unit alone would cause, if that was measured.
    pub fn kl(&self, unit: &Unit, format: UnitFormat) -> Option<f64> {
        let (found, table) = self.measured.as_ref()?;
        let (costs, UnitFormat { first, last }) = (table.get(unit.name.as_str())?, format);
        let kl = |format: Format| Some(costs.formats.iter().find(|cost| cost.format == format)?.kl);
        // A format is measured together with its fallback.
        match [first, last].into_iter().find(|&one| first == last || UnitFormat::fitting(unit, one) == Some(format)) {
            Some(measured) => kl(measured),
            None => {
                let damages = [kl(first)?, kl(last)?].map(|kl| found.response.damage(kl));
                Some(found.response.kl(blend(damages, costs.last_share.unwrap_or(EVEN_SHARE))))
            }
        }
    }

    pub fn damage(&self, unit: &Unit, format: Option<UnitFormat>) -> Result<f64> {
        let Some(format) = format else { return Ok(0.0) };
        if self.measured.is_none() {
            // An MLP has two matrices in turn, and the experts of a layer together do the work of one MLP.
            return Ok(blend([self.typical[&format.first], self.typical[&format.last]], EVEN_SHARE)
                * if unit.role == Role::Experts { 1.0 } else { 2.0 * unit.linears().len() as f64 });
        }
        let kl = self.kl(unit, format).with_context(|| {
            format!("the sensitivity file lacks `{}` in {format}; run `latentq analyze` with every format", unit.name)
        })?;
        Ok(self.damage_of(kl))
    }

    pub fn damage_of(&self, kl: f64) -> f64 {
        self.measured.as_ref().map_or(kl, |(found, _)| found.response.damage(kl))
    }

    /// The KL of several choices together, if all were measured.
    pub fn joint_kl(&self, kls: impl Iterator<Item = Option<f64>>) -> Option<f64> {
        Some(self.measured.as_ref()?.0.response.joint_kl(kls.collect::<Option<Vec<_>>>()?.into_iter()))
    }
}
