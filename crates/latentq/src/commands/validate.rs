use anyhow::Result;
use latentq_pipeline::{DeviceOptions, Events, validate};

use super::{Printout, set_threads};
use crate::console::Console;

/// Problems past this many are only counted; the JSON has them all.
const SHOWN: usize = 20;

/// Check a packed folder's structure, hashes, numbers and canary
#[derive(clap::Args)]
#[command(after_help = "Example: latentq validate granite-4bit")]
pub struct Arguments {
    /// A folder or a Hub id
    #[arg(value_name = "DIR")]
    folder: String,
    #[command(flatten)]
    compute: DeviceOptions,
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Printout> {
    set_threads(&arguments.compute)?;
    let found =
        validate(&console.locate(&arguments.folder)?, &arguments.compute, Events(&|event| console.hear(event)))?;
    let verdict = if found.ok { "is valid".into() } else { format!("is not valid: {} problems", found.problems.len()) };
    let problems: String = found.problems.iter().take(SHOWN).map(|problem| format!("- {problem}\n")).collect();
    let text = format!("{problems}{} {verdict} (checked: {})", arguments.folder, found.checked.join(", "));
    Ok(Printout { passed: found.ok, ..Printout::new(&found, text)? })
}
