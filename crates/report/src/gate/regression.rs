//! Holds a report to its baseline, window by window.

use std::collections::BTreeSet;

use super::{Check, Regression};
use crate::blame::SLIGHT_ERROR;
use crate::statistics::margin;
use crate::{ProbeStatus, Report, Window, mean, significant};

/// A rise in KL is a share of at least this, since a baseline near zero is all rounding noise.
const LEAST_KL: f64 = 1e-4;
/// Noise may double an allowance and no more, or a few uneven windows would excuse anything.
/// A smaller allowance than these counts as these, for KL and for the other figures.
const LEAST_KL_NOISE: f64 = 0.1;
const LEAST_NOISE: f64 = 0.01;

/// Fails if the mean change is above what is allowed by more than its 95% margin of error.
fn paired(name: &str, changes: &[f64], allowed: f64, least_noise: f64) -> Check {
    let noise = margin(changes).unwrap_or(0.0).min(allowed.max(least_noise));
    Check::at_most(name, mean(changes.iter().copied()), allowed + noise)
}

fn kl_rise(name: &str, pairs: &[[f64; 2]], allowed: f64, subject: &str) -> Check {
    let [now, before] = [0, 1].map(|side| mean(pairs.iter().map(|pair| pair[side])));
    let changes: Vec<_> = pairs.iter().map(|[now, was]| (now - was) / before.max(LEAST_KL)).collect();
    let detail = format!("{subject}{}, from {}", significant(now), significant(before));
    paired(name, &changes, allowed, LEAST_KL_NOISE).about(detail)
}

fn weight_errors(name: &str, report: &Report, baseline: &Report, allowed: f64) -> Check {
    let [units, before] =
        [report, baseline].map(|report| report.layers.iter().flat_map(|layer| &layer.units).collect::<Vec<_>>());
    let pairs = units.iter().zip(&before).filter(|_| units.len() == before.len());
    let each = pairs.map(|(unit, was)| {
        Check::at_most(name, unit.worst_error, was.worst_error * (1.0 + allowed) + SLIGHT_ERROR).about(format!(
            "{}, from {}",
            unit.unit,
            significant(was.worst_error)
        ))
    });
    Check::worst(name, allowed, each)
}

fn routing_agreements(name: &str, report: &Report, baseline: &Report, allowed: f64) -> Check {
    let each = report.layers.iter().zip(&baseline.layers).filter_map(|(layer, was)| {
        let now = layer.routing.as_ref().map_or(f64::NAN, |routing| routing.agreement);
        Some(Check::at_most(name, was.routing.as_ref()?.agreement - now, allowed).about(&layer.name))
    });
    Check::worst(name, allowed, each)
}

fn lost_probes(name: &str, report: &Report, baseline: &Report, allowed: u32) -> Check {
    let passed = || baseline.probes.iter().zip(&report.probes).filter(|(was, _)| was.status == ProbeStatus::Passed);
    let lost = passed().filter(|(_, now)| now.status == ProbeStatus::Failed);
    let lost: Vec<_> = lost.map(|(_, now)| now.name.as_str()).collect();
    let count = if report.probes.len() == baseline.probes.len() { lost.len() as f64 } else { f64::NAN };
    let names = if lost.is_empty() { String::new() } else { format!(": {}", lost.join(", ")) };
    Check::at_most(name, count, allowed.into())
        .about(format!("of {} that the baseline passed{names}", passed().count()))
}

/// The two reports must be of the same windows.
pub fn check(report: &Report, baseline: &Report, rules: &Regression) -> Vec<Check> {
    let windows = || report.windows.iter().zip(&baseline.windows);
    let kls = |domain: Option<&str>| -> Vec<_> {
        let chosen = windows().filter(|(now, _)| domain.is_none_or(|domain| now.domain == domain));
        chosen.map(|(now, was)| [now.kl, was.kl]).collect()
    };
    let changes = |of: fn(&Window) -> f64| windows().map(|(now, was)| of(now) - of(was)).collect::<Vec<_>>();
    let moved = |of: fn(&Report) -> f64| format!("{:.4}, from {:.4}", of(report), of(baseline));

    let kl = rules.kl.map(|allowed| kl_rise("regression.kl", &kls(None), allowed, ""));
    let domain_kl = rules.domain_kl.map(|allowed| {
        let name = "regression.domain-kl";
        let domains: BTreeSet<_> = report.windows.iter().map(|window| window.domain.as_str()).collect();
        let each = domains.into_iter().map(|domain| kl_rise(name, &kls(Some(domain)), allowed, &format!("{domain}: ")));
        Check::worst(name, allowed, each)
    });
    let context_kl = rules.context_kl.map(|allowed| {
        let [now, was] = [report, baseline].map(|report| report.context.stretches.iter());
        kl_rise("regression.context-kl", &now.zip(was).map(|(now, was)| [*now, *was]).collect::<Vec<_>>(), allowed, "")
    });
    let top1 = rules.top1.map(|allowed| {
        paired("regression.top1", &changes(|window| -window.top1), allowed, LEAST_NOISE)
            .about(moved(|report| report.overall.top1))
    });
    let perplexity = rules.perplexity.map(|allowed| {
        let in_nats = paired("regression.perplexity", &changes(|window| window.loss), allowed.ln_1p(), LEAST_NOISE);
        Check { value: in_nats.value.map(f64::exp_m1), limit: in_nats.limit.map(f64::exp_m1), ..in_nats }
            .about(moved(|report| report.overall.perplexity))
    });
    let bytes = rules.bytes.map(|allowed| {
        let (now, was) = (report.candidate.bytes, baseline.candidate.bytes);
        Check::at_most("regression.bytes", now as f64 / was as f64 - 1.0, allowed).about(format!("{now}, from {was}"))
    });
    let weights = rules.weight_error.map(|allowed| weight_errors("regression.weight-error", report, baseline, allowed));
    let routing = rules
        .routing_agreement
        .map(|allowed| routing_agreements("regression.routing-agreement", report, baseline, allowed));
    let probes = rules.probes.map(|allowed| lost_probes("regression.probes", report, baseline, allowed));
    [kl, domain_kl, context_kl, top1, perplexity, weights, routing, probes, bytes].into_iter().flatten().collect()
}
