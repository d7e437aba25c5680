//! One file for each command: its arguments, the call, and what it prints.

pub mod analyze;
pub mod bench;
pub mod completions;
pub mod convert;
pub mod doctor;
pub mod eval;
pub mod gate;
pub mod inspect;
pub mod logits;
pub mod quantize;
pub mod run;
pub mod validate;

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use latentq_report::significant as kl;
use serde::Serialize;

/// A command's result, in both forms.
pub struct Printout {
    pub json: serde_json::Value,
    pub text: String,
    /// False makes the exit code 1.
    pub passed: bool,
}

impl Printout {
    fn new(result: &impl Serialize, text: String) -> Result<Self> {
        Ok(Self { json: serde_json::to_value(result)?, text, passed: true })
    }
}

/// Aligned columns. One whose heading starts with `>` is aligned right.
fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_header(headings.iter().map(|heading| heading.trim_start_matches('>')))
        .add_rows(rows);
    for (column, _) in table.column_iter_mut().zip(headings).filter(|(_, heading)| heading.starts_with('>')) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.trim_fmt()
}

/// Ascending numbers as ranges, such as `0-2, 5`.
fn ranges(numbers: &[usize]) -> String {
    let describe = |run: &[usize]| match (run[0], run[run.len() - 1]) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    numbers.chunk_by(|a, b| b - a <= 1).map(describe).collect::<Vec<_>>().join(", ")
}
