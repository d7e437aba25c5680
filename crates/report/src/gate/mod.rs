//! Passes or fails a report. Every comparison is written so that NaN, which stands for a missing figure, fails.

mod limits;
mod policy;
mod regression;
mod soundness;

use anyhow::{Result, ensure};
use serde::Serialize;

pub use self::policy::{Limits, Policy, Regression};
use crate::{Report, Suspect, suspects};

/// The outcome of a gate.
#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    /// Whether every check passed.
    pub passed: bool,
    /// The candidate's name.
    pub candidate: String,
    /// The checks.
    pub checks: Vec<Check>,
}

/// One thing that a gate checked.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Check {
    /// Its key in the policy, or for a check that no policy can turn off, `report.*` or `baseline.*`.
    pub name: String,
    /// Whether it passed.
    pub passed: bool,
    /// What was found, if the check is on a figure and the report has it.
    pub value: Option<f64>,
    /// The furthest that the value may go, with any allowance for noise.
    pub limit: Option<f64>,
    /// What the value is about, or what is wrong.
    pub detail: String,
    /// If it failed, the parts of the model most to blame.
    pub blame: Vec<Suspect>,
}

impl Check {
    fn at_most(name: &str, value: f64, limit: f64) -> Self {
        let [shown, limit_shown] = [value, limit].map(|figure| Some(figure).filter(|figure| figure.is_finite()));
        let detail = if shown.is_some() { "" } else { "not measured; run `latentq eval` for it, or drop the key" };
        let passed = shown.is_some() && value <= limit;
        Self { name: name.into(), passed, value: shown, limit: limit_shown, detail: detail.into(), blame: Vec::new() }
    }

    fn at_least(name: &str, value: f64, limit: f64) -> Self {
        Self { passed: value.is_finite() && value >= limit, ..Self::at_most(name, value, limit) }
    }

    /// Says what the value is about, if there is one.
    fn about(self, detail: impl Into<String>) -> Self {
        if self.value.is_some() { Self { detail: detail.into(), ..self } } else { self }
    }

    /// Of several checks under one key, the one nearest its limit or furthest past it. None at all is a failure.
    fn worst(name: &str, limit: f64, checks: impl IntoIterator<Item = Self>) -> Self {
        let severity = |check: &Self| {
            let relative = |(value, limit): (f64, f64)| (value - limit).abs() / limit.max(f64::EPSILON);
            let gap = check.value.zip(check.limit).map_or(f64::INFINITY, relative);
            if check.passed { -gap } else { gap }
        };
        let worst = checks.into_iter().max_by(|a, b| severity(a).total_cmp(&severity(b)));
        worst.unwrap_or_else(|| Self::at_most(name, f64::NAN, limit))
    }
}

/// Checks a report against a policy and, if there is one, a baseline. An error means that nothing would be checked.
pub fn gate(report: &Report, baseline: Option<&Report>, policy: &Policy) -> Result<Verdict> {
    match baseline {
        Some(_) => ensure!(
            policy.regression != Regression::default(),
            "the policy has no keys under [regression], so the baseline would be ignored; add one"
        ),
        None => ensure!(
            policy.limits != Limits::default(),
            "the policy has no keys under [limits] and there is no baseline; add a limit or pass --baseline"
        ),
    }
    let blamed = |checks: Vec<Check>, against| {
        checks.into_iter().map(move |check| match check.passed || check.value.is_none() {
            true => check,
            false => Check { blame: suspects(report, against), ..check },
        })
    };
    let mut checks = soundness::of_report(report);
    let pairing = baseline.map(|baseline| soundness::of_pair(report, baseline)).unwrap_or_default();
    let comparable = baseline.filter(|_| pairing.iter().all(|check| check.passed));
    checks.extend(pairing);
    checks.extend(blamed(limits::check(report, &policy.limits), comparable));
    if let Some(baseline) = comparable {
        checks.extend(blamed(regression::check(report, baseline, &policy.regression), comparable));
    }
    Ok(Verdict { passed: checks.iter().all(|check| check.passed), candidate: report.candidate.name.clone(), checks })
}
