//! Which parts of a model most likely caused its drift.

use crate::render::{percent, significant};
use crate::{Layer, Report, Suspect, UnitDrift};

const NAMED: usize = 3;
/// Eight bits leave a weight error of about 0.006, and four about 0.1.
pub(crate) const SLIGHT_ERROR: f64 = 0.02;
/// More than any 4-bit rounding leaves, even with error feedback.
const BROKEN_ERROR: f64 = 0.45;
/// How many times a baseline's weight error, or that of the rest of the unit, is out of the ordinary.
const UNUSUAL_GROWTH: f64 = 2.0;

/// Given a report's parts and its baseline's, how much speaks against one of them, and what.
type Evidence = fn(&[Layer], Option<&[Layer]>, usize) -> Option<(f64, String)>;

/// The parts with unusual weights, then those that do the most damage: outright, or beyond a baseline's.
pub fn suspects(report: &Report, baseline: Option<&Report>) -> Vec<Suspect> {
    let before = baseline.map(|baseline| &baseline.layers[..]).filter(|before| before.len() == report.layers.len());
    let ranked = |evidence: Evidence| {
        let each = report.layers.iter().enumerate();
        let found = each.filter_map(|(part, layer)| Some((layer, evidence(&report.layers, before, part)?)));
        let mut found: Vec<_> = found.filter(|(_, (weight, _))| *weight > 0.0).collect();
        found.sort_by(|(_, (a, _)), (_, (b, _))| b.total_cmp(a));
        found.into_iter().map(|(layer, (_, reason))| Suspect { name: layer.name.clone(), reason })
    };
    let mut suspects = Vec::<Suspect>::new();
    for suspect in ranked(unusual_weights).chain(ranked(damage)) {
        if suspects.len() < NAMED && suspects.iter().all(|known| known.name != suspect.name) {
            suspects.push(suspect);
        }
    }
    suspects
}

fn describe(unit: &UnitDrift) -> String {
    let expert = unit.worst_expert.map(|expert| format!(", at worst in expert {expert}")).unwrap_or_default();
    format!("{} weights ({}) are {} off{expert}", unit.role, unit.format, percent(unit.worst_error))
}

fn unusual_weights(layers: &[Layer], before: Option<&[Layer]>, part: usize) -> Option<(f64, String)> {
    let excesses = layers[part].units.iter().enumerate().map(|(at, unit)| {
        let usual = match before.and_then(|before| before[part].units.get(at)) {
            Some(before) => before.worst_error * UNUSUAL_GROWTH + SLIGHT_ERROR,
            None if unit.is_protected() => SLIGHT_ERROR,
            None => BROKEN_ERROR.min(unit.error * UNUSUAL_GROWTH + SLIGHT_ERROR),
        };
        (unit.worst_error - usual, unit)
    });
    excesses.max_by(|(a, _), (b, _)| a.total_cmp(b)).map(|(excess, unit)| (excess, describe(unit)))
}

fn damage(layers: &[Layer], before: Option<&[Layer]>, part: usize) -> Option<(f64, String)> {
    match (layers[part].observed_kl, before.map(|before| before[part].observed_kl)) {
        (Some(kl), None) => Some((kl, format!("KL {} on its own", significant(kl)))),
        (Some(kl), Some(Some(was))) => {
            Some((kl - was, format!("KL {} on its own, from {}", significant(kl), significant(was))))
        }
        // A reference file gives no damage. The next best is where changed weights add most to the hidden error.
        _ => {
            let ends = |layers: &[Layer]| {
                [layers[..part].last().map_or(0.0, |last| last.hidden_error), layers[part].hidden_error]
            };
            let growth = |layers: &[Layer]| ends(layers)[1].powi(2) - ends(layers)[0].powi(2);
            let ([entering, leaving], is_changed) =
                (ends(layers).map(percent), layers[part].units.iter().any(|unit| unit.error > 0.0));
            let reason = format!("hidden-state error goes from {entering} to {leaving}");
            is_changed.then(|| (growth(layers) - before.map_or(0.0, growth), reason))
        }
    }
}
