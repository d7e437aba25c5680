//! Turns the formats that were chosen into a plan, with the reason for each and what the target may not like.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use latentq_checkpoint::manifest::Choice;

use super::costs::Costs;
use super::policy::Latitude;
use super::{Plan, Planner};
use crate::solver::UnitFormat;

impl Planner<'_> {
    pub(super) fn explain(
        &self,
        formats: Vec<Option<UnitFormat>>,
        latitudes: &[Latitude],
        costs: &Costs,
    ) -> Result<Plan> {
        let (inventory, pairs) = (self.policy.inventory, || self.units().iter().zip(formats.iter().copied()));
        let remedy = match self.size_limit {
            Some(_) => "the source already fits the budget, so lower it",
            None => "no unit fits the formats that are allowed; see --dry-run with another --format",
        };
        ensure!(
            self.leaves_any_quantized(&formats),
            "no tensor of {} would be quantized: {remedy}",
            inventory.checkpoint.folder.display()
        );

        let choices = pairs().zip(latitudes).map(|((unit, format), latitude)| {
            let spent = match format.map(UnitFormat::bits) {
                _ if latitude.options.len() == 1 => "",
                Some(_) if format.is_some_and(|format| format.first.bits() != format.last.bits()) => {
                    "one projection is worth more bytes than the other"
                }
                Some(4) => "the budget is better spent elsewhere",
                Some(6) => "6 bits are worth their bytes here",
                Some(_) => "8 bits are worth their bytes here",
                None => "the budget has room for its source bytes",
            };
            let fallback = format.and_then(|format| self.policy.fallback(unit, latitude, format)).unwrap_or_default();
            let reasons: Vec<_> =
                [latitude.reason.as_str(), spent, &fallback].into_iter().filter(|reason| !reason.is_empty()).collect();
            Choice {
                unit: unit.name.clone(),
                layer: unit.layer,
                role: unit.role.to_string(),
                format: format.map_or_else(|| self.policy.kept_name(unit), |format| format.to_string()),
                copied: format.is_none(),
                bytes: self.tensor_bytes(unit, format),
                predicted_kl: format.and_then(|format| costs.kl(unit, format)),
                reason: if reasons.is_empty() { "no other format fits it".into() } else { reasons.join("; ") },
            }
        });
        let mut objections = BTreeMap::<_, Vec<_>>::new();
        for ((unit, format), latitude) in pairs().zip(latitudes) {
            let Some(format) = format else { continue };
            let objection = self.policy.rules.objection(inventory, unit, format.first).map(|found| found.reason);
            if let Some(reason) = objection.or_else(|| self.policy.fallback(unit, latitude, format)) {
                objections.entry(reason).or_default().push(&unit.name);
            }
        }
        Ok(Plan {
            choices: choices.collect(),
            bytes: self.size(&formats)?,
            predicted_kl: costs.joint_kl(pairs().filter_map(|(unit, format)| Some(costs.kl(unit, format?)))),
            warnings: objections
                .into_iter()
                .map(|(reason, units)| format!("{reason} ({} units, such as `{}`)", units.len(), units[0]))
                .chain(self.policy.destination.gguf.iter().flat_map(|gguf| gguf.warnings.clone()))
                .collect(),
            formats,
        })
    }
}
