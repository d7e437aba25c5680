//! GitHub's Markdown, short enough for a comment.

use super::tables::{Table, details, summary};
use crate::{Report, Verdict};

/// GitHub refuses a comment of over 65,536 characters. These leave room for ten tables and their headings.
const SUMMARY_BYTES: usize = 2500;
const DETAIL_BYTES: usize = 8500;
const CELL_LETTERS: usize = 200;

/// Text that stays text: no markup, link, mention or emoji.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for letter in text.chars().take(CELL_LETTERS) {
        match letter {
            '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '&' | '|' | '~' | '$' | '!' => {
                escaped += &format!("&#{};", u32::from(letter));
            }
            // These act after entities are decoded, so a word joiner has to break them up.
            '@' | '#' => escaped += &format!("{letter}&#8288;"),
            _ => escaped.push(letter),
        }
    }
    let ellipsis = if text.chars().count() > CELL_LETTERS { "…" } else { "" };
    escaped.replace("://", ":&#8288;//").replace("www.", "www&#8288;.") + ellipsis
}

/// As many rows as fit in `budget` bytes.
fn table(table: &Table, budget: usize) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let mut text = line(table.columns().map(|(heading, _)| heading.into()).collect());
    text += &line(table.columns().map(|(_, figures)| if figures { "--:" } else { "---" }.into()).collect());
    for (shown, row) in table.rows.iter().enumerate() {
        let row = line(row.iter().map(|cell| escape(cell)).collect());
        if text.len() + row.len() > budget {
            return format!("{text}\n{} more rows are in the JSON and HTML forms.\n", table.rows.len() - shown);
        }
        text += &row;
    }
    text
}

pub fn report(report: &Report) -> String {
    let mut text = format!("## Regression report\n\nMeasured {}.\n", escape(&report.headline()));
    for part in summary(report) {
        text += &format!("\n### {}\n\n{}", part.title, table(&part, SUMMARY_BYTES));
    }
    for part in details(report) {
        text +=
            &format!("\n<details><summary>{}</summary>\n\n{}\n</details>\n", part.title, table(&part, DETAIL_BYTES));
    }
    text
}

impl Verdict {
    /// A GitHub step summary.
    pub fn markdown(&self) -> String {
        let tables: Vec<_> = self.tables().iter().map(|part| table(part, usize::MAX)).collect();
        format!("## Gate: {}\n\n{}\n", escape(&self.headline()), tables.join("\n"))
    }
}
