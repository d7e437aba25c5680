//! The checks that no policy turns off: that a report is whole, and that its baseline measured the same thing.

use super::Check;
use crate::{Report, mean};

fn requirement(name: &str, problem: Option<impl Into<String>>) -> Check {
    let (passed, detail) = (problem.is_none(), problem.map(Into::into).unwrap_or_default());
    Check { name: name.into(), passed, detail, ..Check::default() }
}

/// A report that was cut or edited no longer adds up.
fn flaw(report: &Report) -> Option<String> {
    let (overall, windows) = (&report.overall, &report.windows);
    if overall.tokens == 0 || windows.len().checked_mul(report.setup.length) != Some(overall.tokens) {
        return Some("it has no text, or windows are missing; run `latentq eval` again".into());
    }
    let totals = [
        ("kl", overall.kl, mean(windows.iter().map(|window| window.kl))),
        ("top1", overall.top1, mean(windows.iter().map(|window| window.top1))),
        ("perplexity", overall.perplexity, mean(windows.iter().map(|window| window.loss)).exp()),
    ];
    let adds_up = |stated: f64, summed: f64| stated >= 0.0 && (stated - summed).abs() <= 1e-6 * (1.0 + stated);
    let (key, ..) = totals.into_iter().find(|(_, stated, summed)| !adds_up(*stated, *summed))?;
    Some(format!("`{key}` is not what its windows give; run `latentq eval` again"))
}

/// A model whose tokenizer was not recorded is taken to use the other's.
fn differ(tokenizers: [&Option<String>; 2]) -> bool {
    matches!(tokenizers, [Some(one), Some(other)] if one != other)
}

pub fn of_report(report: &Report) -> Vec<Check> {
    let differs = differ([&report.source.tokenizer, &report.candidate.tokenizer]);
    vec![
        requirement("report.whole", flaw(report)),
        requirement(
            "report.tokenizer",
            differs.then_some("the candidate's tokenizer is not the source's; copy the source's tokenizer files"),
        ),
    ]
}

pub fn of_pair(report: &Report, baseline: &Report) -> Vec<Check> {
    let text = |report: &Report| {
        let context = (report.context.text_hash.clone(), report.context.stretches.len());
        (report.setup.text_hash.clone(), report.setup.length, report.windows.len(), context)
    };
    let tokenizers = [report, baseline].map(|report| &report.source.tokenizer);
    let same = |what: &str, is_same: bool, remedy: &str| {
        let problem = (!is_same).then(|| format!("the reports differ in their {what}; measure both {remedy}"));
        requirement(&format!("baseline.{what}"), problem)
    };
    vec![
        requirement("baseline.whole", flaw(baseline)),
        same("source", report.source.fingerprint == baseline.source.fingerprint, "against one checkpoint"),
        same("tokenizer", !differ(tokenizers), "with one tokenizer"),
        same("text", text(report) == text(baseline), "with the same --text, --windows, --length, --context and --seed"),
        same("probes", report.setup.probes_hash == baseline.setup.probes_hash, "with the same --probes and --context"),
    ]
}
