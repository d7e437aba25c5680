//! Lays two profiles side by side, part by part.

use latentq_checkpoint::manifest::Manifest;
use latentq_model::{Model, Role};
use latentq_report::{Layer, Routing, UnitDrift};

use super::profile::Profile;
use super::{trace, weights};
use crate::Events;

/// The candidate's own account of how it was made, if latentq made it from this source.
fn manifest(candidate: &Model, source: &Profile, events: Events) -> Option<Manifest> {
    let found = Manifest::find(&candidate.inventory.checkpoint.folder);
    let found = found.inspect_err(|error| events.note(format!("No predictions are shown: {error:#}")));
    found.ok()?.filter(|manifest| manifest.source_fingerprint == source.identity.fingerprint)
}

/// The two models must be built alike. `damage` has a figure for each part.
pub fn compare(profiles: [&Profile; 2], candidate: &Model, damage: Option<&[f64]>, events: Events) -> Vec<Layer> {
    let manifest = manifest(candidate, profiles[0], events);
    let each = trace::parts(candidate).into_iter().enumerate().map(|(part, stages)| {
        let sublayers: Vec<_> = stages.clone().filter_map(|stage| candidate.sublayer(stage)).collect();
        let layer = sublayers.first().map(|sublayer| sublayer.layer);
        let own = candidate.inventory.units.iter().enumerate().filter(|(_, unit)| stages.contains(&unit.stage));
        let units: Vec<_> =
            own.map(|(at, unit)| weights::compare(profiles.map(|profile| &profile.weights[at]), unit)).collect();

        let choices = manifest.iter().flat_map(|manifest| &manifest.plan);
        let choices = choices.filter(|choice| units.iter().any(|unit| unit.unit == choice.unit));
        let experts = units.iter().find(|unit| unit.role == Role::Experts.to_string());
        let coverage_of = |unit: &UnitDrift| manifest.as_ref()?.calibration.as_ref()?.units.get(&unit.unit);
        let (coverage, solved) = (experts.and_then(coverage_of), units.iter().filter_map(coverage_of));
        let traces = profiles.map(|profile| &profile.traces[part]);
        let routing = sublayers.iter().find_map(|sublayer| trace::routing(traces, &sublayer.block));
        let unreached_experts = coverage.map(|coverage| coverage.unreached_experts.clone());
        Layer {
            name: layer.map_or_else(|| if part == 0 { "embedding" } else { "head" }.into(), |at| format!("layer {at}")),
            layer,
            blocks: sublayers.iter().map(|sublayer| sublayer.block.kind().into()).collect(),
            hidden_error: trace::hidden_error(traces),
            predicted_kl: choices.filter_map(|choice| choice.predicted_kl).reduce(|a, b| a + b),
            observed_kl: damage.map(|damage| damage[part]),
            failed_factorizations: solved.map(|unit| unit.failed_factorizations).reduce(|a, b| a + b),
            routing: routing.map(|routing| Routing { unreached_experts, ..routing }),
            units,
        }
    });
    each.collect()
}
