//! What the planner expects each choice to cost.

use std::collections::HashMap;

use anyhow::{Context, Result};
use latentq_checkpoint::packed_specs;
use latentq_codec::{Format, Scalar};
use latentq_model::{Role, Unit};

use crate::Sensitivity;
use crate::nearest::relative_error;

/// The size of a unit's tensors in a format.
pub fn packed_bytes(unit: &Unit, format: Format, model: Scalar) -> u64 {
    let first_expert = unit.linears().into_iter().flat_map(|linear| linear.parts_of(0..1));
    let bytes: u64 = first_expert
        .flat_map(|matrix| packed_specs(matrix, format.layout(matrix.columns, model)))
        .map(|spec| spec.bytes())
        .sum();
    bytes * unit.linears()[0].count as u64
}

/// By a unit's name and a format.
type KlTable<'a> = HashMap<(&'a str, Format), f64>;

/// Damage, which adds up across units: from KL where that was measured, and a rounding error where not.
pub struct Costs<'a> {
    measured: Option<(&'a Sensitivity, KlTable<'a>)>,
    /// Each format's error on bell-shaped weights.
    typical: HashMap<Format, f64>,
}

impl<'a> Costs<'a> {
    pub fn new(sensitivity: Option<&'a Sensitivity>) -> Self {
        let table = |found: &'a Sensitivity| {
            found
                .units
                .iter()
                .flat_map(|unit| unit.formats.iter().map(|cost| ((unit.unit.as_str(), cost.format), cost.kl)))
                .collect()
        };
        // The logistic distribution's quantiles, in a scattered order.
        let uniform = |at: u64| {
            (at.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 41) as f32
        };
        let sample: Vec<_> = (1..=8192).map(|at| ((uniform(at) + 0.5) / (8_388_607.5 - uniform(at))).ln()).collect();
        let typical = Format::ALL.map(|format| (format, relative_error(&sample, 1024, format, Scalar::Bf16))).into();
        Self { measured: sensitivity.map(|found| (found, table(found))), typical }
    }

    /// The KL that the unit alone would cause, if that was measured.
    pub fn kl(&self, unit: &Unit, format: Format) -> Option<f64> {
        self.measured.as_ref()?.1.get(&(unit.name.as_str(), format)).copied()
    }

    pub fn damage(&self, unit: &Unit, format: Option<Format>) -> Result<f64> {
        let Some(format) = format else { return Ok(0.0) };
        if self.measured.is_none() {
            // An MLP has two matrices in turn, and the experts of a layer together do the work of one MLP.
            return Ok(self.typical[&format]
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
