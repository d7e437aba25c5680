//! Line charts and heat maps as inline SVG. Their colours come from the page's style sheet, so they follow its theme.

use maud::{Markup, html};

use crate::statistics::largest;

const WIDTH: f64 = 520.0;
const LEFT: f64 = 84.0;
const PLOT_WIDTH: f64 = WIDTH - LEFT - 8.0;
const CHART_HEIGHT: f64 = 140.0;
const ROW_HEIGHT: f64 = 22.0;
const MOST_LABELS: usize = 13;

/// A named run of values, one for each label of the horizontal axis.
pub type Series = (String, Vec<Option<f64>>);
/// How values are written.
pub type Show = fn(f64) -> String;

fn pixels(value: f64) -> String {
    format!("{value:.1}")
}

/// The middle of a column.
fn centre(column: usize, labels: &[String]) -> f64 {
    LEFT + PLOT_WIDTH * (column as f64 + 0.5) / labels.len() as f64
}

fn highest<'a>(series: impl IntoIterator<Item = &'a Series>) -> f64 {
    largest(series.into_iter().flat_map(|(_, values)| values).flatten().copied()).max(0.0)
}

fn frame(description: &str, labels: &[String], axis: &str, height: f64, body: Markup) -> Markup {
    html! {
        svg viewBox=(format!("0 0 {WIDTH} {}", height + 36.0)) role="img" aria-label=(description) {
            (body)
            @for (column, label) in labels.iter().enumerate().step_by(labels.len().div_ceil(MOST_LABELS).max(1)) {
                text.middle x=(pixels(centre(column, labels))) y=(height + 15.0) { (label) }
            }
            text.middle x=(LEFT + PLOT_WIDTH / 2.0) y=(height + 31.0) { (axis) }
        }
    }
}

/// Lines over a vertical axis that starts at zero.
pub fn lines(series: &[Series], labels: &[String], axis: &str, show: Show) -> Markup {
    let top = Some(highest(series)).filter(|&top| top > 0.0).unwrap_or(1.0);
    let height_of = |value: f64| pixels(CHART_HEIGHT - (CHART_HEIGHT - 10.0) * value / top);
    let body = html! {
        @for level in [0.0, top / 2.0, top] {
            line.grid x1=(LEFT) x2=(LEFT + PLOT_WIDTH) y1=(height_of(level)) y2=(height_of(level)) {}
            text.end x=(LEFT - 6.0) y=(height_of(level)) dy="4" { (show(level)) }
        }
        @for (index, (name, values)) in series.iter().enumerate() {
            @let points = || values.iter().enumerate().filter_map(|(column, value)| Some((column, (*value)?)));
            @let path = points().map(|(at, value)| format!("{},{} ", pixels(centre(at, labels)), height_of(value)));
            g class=(format!("series-{index}")) {
                polyline points=(path.collect::<String>()) {}
                @for (column, value) in points().filter(|_| labels.len() <= 128) {
                    circle cx=(pixels(centre(column, labels))) cy=(height_of(value)) r="2.5" {
                        title { (name) ", " (labels[column]) ": " (show(value)) }
                    }
                }
            }
        }
    };
    let names: Vec<_> = series.iter().map(|(name, _)| name.as_str()).collect();
    html! {
        (frame(&names.join(" and "), labels, axis, CHART_HEIGHT, body))
        p.legend { @for (index, name) in names.iter().enumerate() { span class=(format!("series-{index}")) { (name) } } }
    }
}

/// A row of cells for each series, the stronger the larger its value.
pub fn heat_map(rows: &[Series], labels: &[String], axis: &str, show: Show) -> Markup {
    let (top, width) = (highest(rows), PLOT_WIDTH / labels.len() as f64);
    let body = html! {
        @for (row, (name, values)) in rows.iter().enumerate() {
            @let y = row as f64 * ROW_HEIGHT;
            text.end x=(LEFT - 6.0) y=(y + 15.0) { (name) }
            @for (column, value) in values.iter().enumerate().filter_map(|(column, value)| Some((column, (*value)?))) {
                rect.heat x=(pixels(LEFT + column as f64 * width)) y=(y) width=(pixels(width)) height=(ROW_HEIGHT)
                    fill-opacity=(format!("{:.2}", 0.06 + 0.94 * value / top.max(f64::MIN_POSITIVE))) {
                    title { (name) ", " (labels[column]) ": " (show(value)) }
                }
            }
        }
    };
    html! {
        (frame("Heat map", labels, axis, rows.len() as f64 * ROW_HEIGHT, body))
        p.legend { (show(0.0)) i.scale {} (show(top)) }
    }
}
