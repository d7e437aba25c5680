//! Reports and verdicts in the forms that people and CI systems read.

mod html;
mod junit;
mod markdown;
mod plots;
mod tables;

use std::path::Path;

use anyhow::{Result, bail};

pub use self::tables::{Table, summary};
use crate::Report;

/// A form in which a report can be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Everything, for the gate and other programs.
    Json,
    /// A pull request comment.
    Markdown,
    /// One page with plots, which needs no other file and runs no script.
    Html,
}

impl Form {
    /// The form that a file's extension asks for.
    pub fn of(path: &Path) -> Result<Self> {
        Ok(match path.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
            "json" => Self::Json,
            "md" => Self::Markdown,
            "html" | "htm" => Self::Html,
            _ => bail!("cannot tell which form {} should have; end its name in .json, .md or .html", path.display()),
        })
    }

    /// The report in this form.
    pub fn render(self, report: &Report) -> Result<String> {
        Ok(match self {
            Self::Json => serde_json::to_string_pretty(report)? + "\n",
            Self::Markdown => markdown::report(report),
            Self::Html => html::page(report).into_string(),
        })
    }
}

/// Three significant digits.
pub fn significant(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        size if size < 1e-5 => format!("{value:.1e}"),
        size => format!("{value:.*}", (2.0 - size.log10().floor()).clamp(0.0, 7.0) as usize),
    }
}

pub(crate) fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

/// Text on one line, with its control characters spelled out.
fn visible(text: &str) -> String {
    let spell = |letter: char| if letter.is_control() { letter.escape_default().collect() } else { letter.to_string() };
    text.chars().map(spell).collect()
}
