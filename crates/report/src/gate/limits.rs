//! Holds a report to absolute limits.

use super::{Check, Limits};
use crate::statistics::largest;
use crate::{ProbeStatus, Report};

type Compare = fn(&str, f64, f64) -> Check;

pub fn check(report: &Report, limits: &Limits) -> Vec<Check> {
    let (overall, mut checks) = (&report.overall, Vec::new());
    // Each figure comes with what it is about, and the worst one stands for its key.
    let mut hold = |key: &str, limit: Option<f64>, compare: Compare, figures: Vec<(f64, String)>| {
        let name = format!("limits.{key}");
        checks.extend(limit.map(|limit| {
            let each = figures.into_iter().map(|(value, subject)| compare(&name, value, limit).about(subject));
            Check::worst(&name, limit, each)
        }));
    };
    let one = |value: f64| vec![(value, String::new())];
    let routings = || report.layers.iter().filter_map(|layer| Some((layer, layer.routing.as_ref()?)));

    hold("max-kl", limits.max_kl, Check::at_most, one(overall.kl));
    hold("max-kl-p99", limits.max_kl_p99, Check::at_most, one(overall.kl_p99));
    let domains = report.domains.iter().map(|domain| (domain.figures.kl, domain.name.clone()));
    hold("max-domain-kl", limits.max_domain_kl, Check::at_most, domains.collect());
    let spans = report.context.spans.iter().map(|span| (span.kl, format!("positions {} to {}", span.start, span.end)));
    hold("max-context-kl", limits.max_context_kl, Check::at_most, spans.collect());
    hold("min-top1", limits.min_top1, Check::at_least, one(overall.top1));
    let increase = overall.perplexity / overall.source_perplexity - 1.0;
    hold("max-perplexity-increase", limits.max_perplexity_increase, Check::at_most, one(increase));

    let states = report.context.states.iter();
    let states = states.map(|state| (largest(state.errors.iter().copied()), format!("layer {}", state.layer)));
    hold("max-state-error", limits.max_state_error, Check::at_most, states.collect());
    let units = report.layers.iter().flat_map(|layer| &layer.units).map(|unit| (unit.worst_error, unit.unit.clone()));
    hold("max-weight-error", limits.max_weight_error, Check::at_most, units.collect());
    let agreements = routings().map(|(layer, routing)| (routing.agreement, layer.name.clone()));
    hold("min-routing-agreement", limits.min_routing_agreement, Check::at_least, agreements.collect());

    let unreached = routings().filter_map(|(_, routing)| Some(routing.unreached_experts.as_ref()?.len() as f64));
    let unreached = unreached.reduce(|a, b| a + b).map(one).unwrap_or_default();
    hold("max-unreached-experts", limits.max_unreached_experts.map(f64::from), Check::at_most, unreached);
    let fallbacks = report.layers.iter().filter_map(|layer| Some(layer.failed_factorizations? as f64));
    let fallbacks = fallbacks.reduce(|a, b| a + b).map(one).unwrap_or_default();
    hold("max-failed-factorizations", limits.max_failed_factorizations.map(f64::from), Check::at_most, fallbacks);
    let with = |status| report.probes.iter().filter(move |probe| probe.status == status);
    let failed: Vec<_> = with(ProbeStatus::Failed).map(|probe| probe.name.as_str()).collect();
    let is_informed = with(ProbeStatus::Uninformative).count() < report.probes.len();
    let failed = is_informed.then(|| (failed.len() as f64, failed.join(", "))).into_iter().collect();
    hold("max-failed-probes", limits.max_failed_probes.map(f64::from), Check::at_most, failed);
    hold("max-bytes", limits.max_bytes.map(|bytes| bytes as f64), Check::at_most, one(report.candidate.bytes as f64));
    checks
}
