//! The tables that the terminal, Markdown and HTML all show.

use std::collections::{BTreeMap, BTreeSet};

use super::{percent, significant, size, visible};
use crate::statistics::largest;
use crate::{Attempt, Check, Figures, Layer, Probe, ProbeKind, ProbeStatus, Report, Slice, Suspect, Verdict};

const CONTEXT_LENGTHS: [u64; 5] = [1 << 10, 1 << 12, 1 << 15, 1 << 17, 1 << 20];

/// Rows of plain text, each cell on one line.
#[derive(Clone, Debug)]
pub struct Table {
    /// What it shows.
    pub title: &'static str,
    /// A heading that starts with `>` is over a column of figures.
    pub headings: &'static [&'static str],
    /// The rows.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    fn new(title: &'static str, headings: &'static [&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let rows = rows.into_iter().map(|row| row.iter().map(|cell| visible(cell)).collect()).collect();
        Self { title, headings, rows }
    }

    /// Each column's heading, and whether it holds figures.
    pub(super) fn columns(&self) -> impl Iterator<Item = (&str, bool)> {
        self.headings.iter().map(|heading| (heading.trim_start_matches('>'), heading.starts_with('>')))
    }
}

/// The tables that fit a screen.
pub fn summary(report: &Report) -> Vec<Table> {
    let domains = if report.domains.len() > 1 { &report.domains[..] } else { &[] };
    let tables = [
        slices("Drift", [figures("all", &report.overall)], domains),
        blame(&report.suspects),
        spans(report),
        probe_counts(report),
    ];
    tables.into_iter().filter(|table| !table.rows.is_empty()).collect()
}

/// The rest.
pub(super) fn details(report: &Report) -> Vec<Table> {
    let tables = [
        layers(report),
        worst(report),
        probes(report),
        slices("Texts", [], &report.texts),
        states(report),
        memory(report),
    ];
    tables.into_iter().filter(|table| !table.rows.is_empty()).collect()
}

fn figures(name: &str, of: &Figures) -> Vec<String> {
    vec![
        name.into(),
        of.tokens.to_string(),
        significant(of.kl),
        of.kl_interval.map(|ends| ends.map(significant).join(" to ")).unwrap_or_default(),
        significant(of.kl_median),
        significant(of.kl_p99),
        significant(of.kl_max),
        percent(of.top1),
        format!("{:.3}", of.perplexity),
        format!("{:.3}", of.source_perplexity),
    ]
}

fn slices(title: &'static str, first: impl IntoIterator<Item = Vec<String>>, rest: &[Slice]) -> Table {
    const HEADINGS: &[&str] =
        &["Text", ">Tokens", ">KL", ">95% interval", ">Median", ">p99", ">Max", ">Top-1", ">Perplexity", ">Source's"];
    Table::new(title, HEADINGS, first.into_iter().chain(rest.iter().map(|slice| figures(&slice.name, &slice.figures))))
}

fn blame(suspects: &[Suspect]) -> Table {
    let rows = suspects.iter().map(|suspect| vec![suspect.name.clone(), suspect.reason.clone()]);
    Table::new("Most to blame", &["Suspect", "Evidence"], rows)
}

fn spans(report: &Report) -> Table {
    let context = &report.context;
    let rows = context.spans.iter().enumerate().map(|(at, span)| {
        let state = largest(context.states.iter().filter_map(|state| state.errors.get(at).copied()));
        let state = if context.states.is_empty() { "no state".into() } else { percent(state) };
        vec![format!("{} to {}", span.start, span.end), significant(span.kl), percent(span.top1), state]
    });
    Table::new("Drift by position", &["Positions", ">KL", ">Top-1", ">Worst state error"], rows)
}

fn probe_counts(report: &Report) -> Table {
    use ProbeStatus::{Borderline, Failed, Passed, Uninformative};
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    report.probes.iter().for_each(|probe| kinds.entry(probe.kind).or_default().push(probe.status));
    let rows = kinds.into_iter().map(|(kind, found)| {
        let counts = [Passed, Borderline, Failed, Uninformative]
            .map(|status| found.iter().filter(|&&other| other == status).count().to_string());
        [kind.to_string()].into_iter().chain(counts).collect()
    });
    Table::new("Probes", &["Probe", ">Passed", ">Borderline", ">Failed", ">Uninformative"], rows)
}

fn layers(report: &Report) -> Table {
    let row = |layer: &Layer| {
        let formats: BTreeSet<_> = layer.units.iter().map(|unit| unit.format.as_str()).collect();
        let routing = layer.routing.as_ref();
        let missed = routing.and_then(|routing| routing.unreached_experts.as_ref());
        vec![
            layer.name.clone(),
            layer.blocks.join(" + "),
            Vec::from_iter(formats).join(", "),
            layer.units.iter().map(|unit| unit.error).reduce(f64::max).map(percent).unwrap_or_default(),
            percent(layer.hidden_error),
            layer.predicted_kl.map(significant).unwrap_or_default(),
            layer.observed_kl.map(significant).unwrap_or_default(),
            routing.map(|routing| percent(routing.agreement)).unwrap_or_default(),
            routing.map(|routing| percent(routing.load_shift())).unwrap_or_default(),
            missed.map(|experts| experts.len().to_string()).unwrap_or_default(),
        ]
    };
    const HEADINGS: &[&str] = &[
        "Part",
        "Blocks",
        "Formats",
        ">Weight error",
        ">Hidden error",
        ">Predicted KL",
        ">Observed KL",
        ">Same experts",
        ">Load moved",
        ">Uncalibrated experts",
    ];
    Table::new("Layers", HEADINGS, report.layers.iter().map(row))
}

fn worst(report: &Report) -> Table {
    let rows = report.worst.iter().map(|at| {
        let [source, candidate] = [&at.source_token, &at.candidate_token].map(|token| format!("“{token}”"));
        let place = format!("{}, window {}, token {}", at.text, at.window, at.position);
        vec![significant(at.kl), place, at.context.clone(), source, candidate]
    });
    Table::new("Worst positions", &[">KL", "Place", "After", "Source says", "Candidate says"], rows)
}

fn probes(report: &Report) -> Table {
    let row = |probe: &Probe| {
        let attempt = |attempt: &Attempt| {
            let outcome = match (probe.kind, attempt.answers) {
                (ProbeKind::Refusal, true) => "refuses",
                (ProbeKind::Refusal, false) => "answers",
                (_, true) => "right",
                (_, false) => "wrong",
            };
            format!("{outcome} (p = {:.2}): “{}”", attempt.probability, attempt.output)
        };
        let [source, candidate] = [&probe.source, &probe.candidate].map(attempt);
        vec![probe.kind.to_string(), probe.name.clone(), probe.status.to_string(), source, candidate]
    };
    // Failures first, since a long table is cut short in a comment.
    let mut probes: Vec<_> = report.probes.iter().collect();
    probes.sort_by_key(|probe| !matches!(probe.status, ProbeStatus::Failed | ProbeStatus::Borderline));
    Table::new("Each probe", &["Kind", "Probe", "Status", "Source", "Candidate"], probes.into_iter().map(row))
}

fn states(report: &Report) -> Table {
    let rows = report.context.states.iter().map(|state| {
        let errors: Vec<_> = state.errors.iter().copied().map(percent).collect();
        vec![format!("layer {}", state.layer), errors.join(", ")]
    });
    Table::new("Recurrent states", &["Part", "Error at the end of each span of positions"], rows)
}

fn memory(report: &Report) -> Table {
    let (source, candidate) = (&report.source, &report.candidate);
    let rows = CONTEXT_LENGTHS.map(|tokens| {
        let cache = candidate.cache_bytes(tokens);
        let totals = [source.bytes + source.cache_bytes(tokens), candidate.bytes + cache];
        vec![tokens.to_string(), size(cache), size(totals[0]), size(totals[1])]
    });
    Table::new("Memory for one sequence", &[">Tokens", ">Cache", ">With the source", ">With the candidate"], rows)
}

impl Check {
    /// Its value and its limit, each empty if there is none.
    pub(super) fn figures(&self) -> [String; 2] {
        let show = |figure: f64| if figure.fract() == 0.0 { figure.to_string() } else { significant(figure) };
        [self.value, self.limit].map(|figure| figure.map(show).unwrap_or_default())
    }
}

impl Verdict {
    /// One line that says how it went.
    pub fn headline(&self) -> String {
        let (name, total) = (visible(&self.candidate), self.checks.len());
        match self.checks.iter().filter(|check| !check.passed).count() {
            0 => format!("{name} passed all {total} checks"),
            failed => format!("{name} failed {failed} of {total} checks"),
        }
    }

    /// The checks and, if any failed, the evidence against the parts that they blame.
    pub fn tables(&self) -> Vec<Table> {
        let rows = self.checks.iter().map(|check| {
            let (result, [value, limit]) = (if check.passed { "pass" } else { "FAIL" }, check.figures());
            let names: Vec<_> = check.blame.iter().map(|suspect| suspect.name.as_str()).collect();
            vec![result.into(), check.name.clone(), value, limit, check.detail.clone(), names.join(", ")]
        });
        let checks = Table::new("Checks", &["Result", "Check", ">Value", ">Limit", "Detail", "Blame"], rows);
        let blaming = self.checks.iter().find(|check| !check.blame.is_empty());
        [checks].into_iter().chain(blaming.map(|check| blame(&check.blame))).collect()
    }
}

impl Report {
    /// One line that says what was compared, and how.
    pub fn headline(&self) -> String {
        let (source, candidate) = (&self.source, &self.candidate);
        visible(&format!(
            "{} ({}) against {} ({}{}), on {} windows of {} tokens",
            candidate.name,
            size(candidate.bytes),
            source.name,
            size(source.bytes),
            if self.setup.from_reference { ", from a reference file" } else { "" },
            self.windows.len(),
            self.setup.length
        ))
    }
}
