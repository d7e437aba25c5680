use std::fs::OpenOptions;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use latentq_pipeline::{MemoryOption, write_atomically};
use latentq_report::{Policy, Regression, Report, gate};

use super::{Printout, tables};
use crate::console::Console;

/// Pass or fail a report, by limits and against a baseline
#[derive(clap::Args)]
#[command(after_help = "Example: latentq gate report.json --baseline baseline.json --junit gate.xml")]
pub struct Arguments {
    /// A JSON report from `eval`
    report: PathBuf,
    /// A TOML file of limits and allowed regressions [default: the built-in policy]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The JSON report of an accepted candidate, on the same source and text
    #[arg(long, value_name = "REPORT")]
    baseline: Option<PathBuf>,
    /// The largest mean KL, in place of the policy's
    #[arg(long, value_name = "X")]
    max_kl: Option<f64>,
    /// Write the checks as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Append the checks as Markdown [default: $GITHUB_STEP_SUMMARY, if it is set]
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    #[command(flatten)]
    host: MemoryOption,
}

/// Other commands of the same CI step may have written to the file already.
fn append(path: &Path, text: &str) -> Result<()> {
    let file = OpenOptions::new().create(true).append(true).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Printout> {
    arguments.host.apply();
    ensure!(arguments.max_kl.is_none_or(|kl| kl.is_finite() && kl >= 0.0), "--max-kl must be a number from 0 up");
    let mut policy = arguments.policy.as_deref().map_or_else(|| Ok(Policy::built_in()), Policy::read)?;
    policy.limits.max_kl = arguments.max_kl.or(policy.limits.max_kl);
    let (report, baseline) =
        (Report::read(&arguments.report)?, arguments.baseline.as_deref().map(Report::read).transpose()?);
    let name = arguments.policy.as_ref().map_or("the built-in policy".into(), |path| path.display().to_string());
    let verdict = gate(&report, baseline.as_ref(), &policy).with_context(|| format!("cannot apply {name}"))?;
    if baseline.is_none() && policy.regression != Regression::default() {
        console.say("No --baseline was given, so only the policy's limits are checked");
    }

    if let Some(path) = &arguments.junit {
        write_atomically(path, &[verdict.junit()?.as_bytes()])?;
    }
    let from_github = std::env::var_os("GITHUB_STEP_SUMMARY").filter(|path| !path.is_empty()).map(PathBuf::from);
    if let Some(path) = arguments.summary.as_ref().or(from_github.as_ref()) {
        append(path, &verdict.markdown())?;
    }
    let text = tables(verdict.tables()) + &verdict.headline();
    Ok(Printout { passed: verdict.passed, ..Printout::new(&verdict, text)? })
}
