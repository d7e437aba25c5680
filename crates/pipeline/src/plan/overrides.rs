//! Which units a recipe's rules fix.

use anyhow::{Context, Result, anyhow, bail, ensure};
use latentq_checkpoint::Matrix;
use latentq_codec::Format;
use latentq_model::{Inventory, Role, Unit};
use regex::Regex;

use crate::Rule;

/// A unit's format, or none for the source's bytes, and the number of the rule that says so.
pub type Override = (Option<Format>, usize);

fn is_named(pattern: &Regex, matrix: &Matrix) -> bool {
    pattern.is_match(&matrix.module)
        || pattern.is_match(&format!("{}.weight", matrix.module))
        || matrix.tensors().any(|tensor| pattern.is_match(tensor.name()))
}

/// For each unit, what the last rule that matches it says.
pub fn resolve(inventory: &Inventory, rules: &[Rule]) -> Result<Vec<Option<Override>>> {
    let mut overrides = vec![None; inventory.units.len()];
    for (number, rule) in (1..).zip(rules) {
        apply(inventory, rule, &mut |unit, format| overrides[unit] = Some((format, number)))
            .with_context(|| format!("rule {number} of the recipe cannot be followed"))?;
    }
    Ok(overrides)
}

fn apply(inventory: &Inventory, rule: &Rule, set: &mut dyn FnMut(usize, Option<Format>)) -> Result<()> {
    let format = (!rule.format.eq_ignore_ascii_case("source")).then(|| rule.format.parse()).transpose();
    let format = format.map_err(|problem: String| anyhow!("{problem}, or source"))?;
    ensure!(
        rule.tensors.is_some() || rule.role.is_some() || rule.layers.is_some(),
        "it needs `tensors`, `role` or `layers`"
    );
    let pattern = rule
        .tensors
        .as_ref()
        .map(|glob| Regex::new(&format!("^{}$", regex::escape(glob).replace(r"\*", ".*"))))
        .transpose()?;
    let depth = inventory.units.iter().filter_map(|unit| unit.layer).max().map_or(0, |last| last as i64 + 1);
    let layers = rule
        .layers
        .as_ref()
        .map(|layers| layers.iter().map(|&layer| if layer < 0 { layer + depth } else { layer }).collect::<Vec<_>>());
    if let Some(layer) = layers.iter().flatten().find(|layer| !(0..depth).contains(layer)) {
        bail!("the model has {depth} layers, so layer {layer} matches nothing");
    }
    // Layers alone mean their experts: routers and the like are lowered only when they are named.
    let role = rule.role.or((pattern.is_none() && format.is_some()).then(|| inventory.bulk_role()));
    let in_scope = |unit: &Unit| {
        role.is_none_or(|role| role == unit.role)
            && layers.as_ref().is_none_or(|layers| unit.layer.is_some_and(|layer| layers.contains(&(layer as i64))))
    };

    let mut matched = false;
    for (index, unit) in inventory.units.iter().enumerate().filter(|(_, unit)| in_scope(unit)) {
        if let Some(pattern) = pattern.as_ref().filter(|pattern| !pattern.is_match(&unit.name)) {
            let Some(named) = unit.matrices().find(|matrix| is_named(pattern, matrix)) else { continue };
            if let Some(left) = unit.matrices().find(|matrix| !is_named(pattern, matrix)) {
                bail!(
                    "it names `{}` but not `{}`, and the two must share a format; name `{}`",
                    named.module,
                    left.module,
                    unit.name
                );
            }
        }
        let is_protected = matches!(unit.role, Role::Router | Role::SharedBasis | Role::Small);
        ensure!(
            !is_protected || format.is_none() || pattern.is_some(),
            "`{}` is quantized only by a rule that names it in `tensors`",
            unit.name
        );
        set(index, format);
        matched = true;
    }
    // What belongs to no unit is copied anyway, so a rule that asks for that is met.
    let copied = |pattern: &Regex| {
        inventory.checkpoint.tensors().any(|tensor| {
            pattern.is_match(tensor.name()) || pattern.is_match(tensor.name().trim_end_matches(".weight"))
        })
    };
    let is_met = format.is_none() && rule.role.is_none() && layers.is_none() && pattern.as_ref().is_some_and(copied);
    let what = rule.tensors.as_ref().map_or_else(|| "it".into(), |glob| format!("`{glob}`"));
    ensure!(matched || is_met, "{what} matches nothing that can be quantized; `--dry-run` lists the units");
    Ok(())
}
