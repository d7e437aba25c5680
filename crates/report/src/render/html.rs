//! One self-contained page. The `html!` macro escapes all text, and the page's policy forbids scripts and requests.

use std::collections::BTreeSet;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::plots::{Series, heat_map, lines};
use super::tables::{Table, details, summary};
use super::{percent, significant, size};
use crate::{Layer, LongContext, Report};

pub fn page(report: &Report) -> Markup {
    let (overall, share) = (&report.overall, report.candidate.bytes as f64 / report.source.bytes as f64);
    let interval = overall.kl_interval.map(|ends| format!("95%: {}", ends.map(significant).join(" to ")));
    let cards = [
        ("Mean KL", significant(overall.kl), interval.unwrap_or("one window".into())),
        ("Top-1 agreement", percent(overall.top1), format!("of {} positions", overall.tokens)),
        ("Perplexity", format!("{:.3}", overall.perplexity), format!("from {:.3}", overall.source_perplexity)),
        ("Size", size(report.candidate.bytes), format!("{} of the source", percent(share))),
    ];
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Regression report: " (report.candidate.name) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "Regression report" }
                p.note { (report.headline()) }
                div.cards {
                    @for (name, value, note) in cards { section { (name) b { (value) } span.note { (note) } } }
                }
                div.plots {
                    @if !report.layers.is_empty() { (by_layer(&report.layers)) (expert_load(&report.layers)) }
                    (by_position(&report.context))
                    (needle_grid(report))
                }
                @for part in summary(report).iter().chain(&details(report)) { (table(part)) }
                p.note { (report.producer) " on " (report.setup.device) }
            }
        }
    }
}

fn panel(title: &str, note: &str, body: Markup) -> Markup {
    html! { section { h2 { (title) } p.note { (note) } (body) } }
}

fn table(table: &Table) -> Markup {
    html! {
        section.wide {
            h2 { (table.title) }
            table {
                tr { @for (heading, figures) in table.columns() { th.figure[figures] { (heading) } } }
                @for row in &table.rows {
                    tr { @for (cell, (_, figures)) in row.iter().zip(table.columns()) { td.figure[figures] { (cell) } } }
                }
            }
        }
    }
}

/// The series that have any value.
fn measured(series: impl IntoIterator<Item = Series>) -> Vec<Series> {
    series.into_iter().filter(|(_, values)| values.iter().any(Option::is_some)).collect()
}

fn by_layer(layers: &[Layer]) -> Markup {
    let label = |(at, layer): (usize, &Layer)| {
        layer.layer.map_or_else(|| if at == 0 { "in" } else { "out" }.into(), |number| number.to_string())
    };
    let labels: Vec<_> = layers.iter().enumerate().map(label).collect();
    let series = |name: &str, of: &dyn Fn(&Layer) -> Option<f64>| (name.to_owned(), layers.iter().map(of).collect());
    let damage =
        measured([series("observed", &|layer| layer.observed_kl), series("predicted", &|layer| layer.predicted_kl)]);
    let roles: BTreeSet<_> = layers.iter().flat_map(|layer| &layer.units).map(|unit| unit.role.as_str()).collect();
    let weights = measured(roles.into_iter().map(|role| {
        series(role, &|layer| {
            layer.units.iter().filter(|unit| unit.role == role).map(|unit| unit.error).reduce(f64::max)
        })
    }));
    let drift = measured([
        series("hidden-state error", &|layer| Some(layer.hidden_error)),
        series("expert choices that changed", &|layer| Some(1.0 - layer.routing.as_ref()?.agreement)),
    ]);
    let sensitivity = html! {
        @if !damage.is_empty() { (heat_map(&damage, &labels, "layer", significant)) }
        (heat_map(&weights, &labels, "layer", percent))
    };
    html! {
        (panel("Sensitivity", "The KL of each layer on its own, and the error of its weights.", sensitivity))
        (panel("Drift by layer", "With all layers changed together.", lines(&drift, &labels, "layer", percent)))
    }
}

fn expert_load(layers: &[Layer]) -> Markup {
    let routed = layers.iter().filter_map(|layer| Some((layer, layer.routing.as_ref()?)));
    let Some((layer, routing)) = routed.max_by(|(_, a), (_, b)| a.load_shift().total_cmp(&b.load_shift())) else {
        return html! {};
    };
    let mut experts: Vec<_> = (0..routing.source_load.len()).collect();
    experts.sort_by_key(|&expert| std::cmp::Reverse(routing.source_load[expert]));
    let series = [("source", &routing.source_load), ("candidate", &routing.candidate_load)].map(|(name, load)| {
        (name.to_owned(), experts.iter().map(|&expert| load.get(expert).copied().map(f64::from)).collect())
    });
    let labels: Vec<_> = experts.iter().map(usize::to_string).collect();
    let note = format!("Tokens in {}, where the most load moved: {}.", layer.name, percent(routing.load_shift()));
    panel("Expert load", &note, lines(&series, &labels, "expert, busiest first", |tokens| format!("{tokens:.0}")))
}

fn by_position(context: &LongContext) -> Markup {
    let labels: Vec<_> = context.spans.iter().map(|span| span.end.to_string()).collect();
    let kl = [("mean KL".to_owned(), context.spans.iter().map(|span| Some(span.kl)).collect())];
    let states = context.states.iter();
    let states = measured(
        states.map(|state| (format!("layer {}", state.layer), state.errors.iter().copied().map(Some).collect())),
    );
    html! {
        (panel("Drift by position", "Along one long sequence.", lines(&kl, &labels, "up to position", significant)))
        @if !states.is_empty() {
            (panel("Recurrent states", "The error of each state.", heat_map(&states, &labels, "position", percent)))
        }
    }
}

fn needle_grid(report: &Report) -> Markup {
    let mut needles: Vec<_> = report.probes.iter().filter_map(|probe| Some((probe.needle?, probe))).collect();
    needles.sort_by(|(a, _), (b, _)| a.length.cmp(&b.length).then(a.depth.total_cmp(&b.depth)));
    let rows: Vec<_> = needles.chunk_by(|(a, _), (b, _)| a.length == b.length).collect();
    let Some(first) = rows.first() else { return html! {} };
    let grid = html! {
        table.needles {
            tr { th { "Tokens" } @for (needle, _) in *first { th { (format!("{:.0}% in", 100.0 * needle.depth)) } } }
            @for row in &rows {
                tr {
                    th { (row[0].0.length) }
                    @for (_, probe) in *row {
                        td class=(probe.status) {
                            (probe.status) br;
                            (format!("{:.2} → {:.2}", probe.source.probability, probe.candidate.probability))
                        }
                    }
                }
            }
        }
    };
    panel("Needles", "The probability of recalling a fact, source → candidate.", grid)
}
