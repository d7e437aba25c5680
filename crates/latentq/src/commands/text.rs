//! What several commands print alike.

use comfy_table::{CellAlignment, Table, presets};
use latentq_export::{Status, Verdict};

/// Aligned columns. One whose heading starts with `>` is aligned right.
pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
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
pub fn ranges(numbers: &[usize]) -> String {
    let describe = |run: &[usize]| match (run[0], run[run.len() - 1]) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    numbers.chunk_by(|a, b| b - a <= 1).map(describe).collect::<Vec<_>>().join(", ")
}

/// Tables with a blank line after each.
pub fn tables(tables: Vec<latentq_report::Table>) -> String {
    tables.into_iter().map(|part| table(part.headings, part.rows) + "\n\n").collect()
}

/// A line for each engine: the command that serves a checkpoint, or the first reason why there is none.
pub fn engine_lines<'a>(verdicts: impl IntoIterator<Item = &'a Verdict>) -> String {
    let line = |verdict: &Verdict| {
        let outcome = match (verdict.status, &verdict.command) {
            (_, Some(command)) => format!("loads it: {command}"),
            (Status::Misreads, _) => format!("WOULD MISREAD IT: {}", verdict.problems[0]),
            _ => format!("refuses it: {}", verdict.problems[0]),
        };
        let warnings = verdict.warnings.iter().filter(|_| verdict.status == Status::Loads);
        let warnings: String = warnings.map(|warning| format!("{:16}but {warning}\n", "")).collect();
        format!("{:16}{outcome}\n{warnings}", verdict.engine.to_string())
    };
    verdicts.into_iter().map(line).collect()
}
