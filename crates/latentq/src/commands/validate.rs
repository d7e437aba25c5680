use std::num::NonZeroU16;

use anyhow::Result;
use latentq_export::{Engine, Status};
use latentq_pipeline::{DeviceOptions, Events, validate, validate_for};

use super::{Printout, engine_lines};
use crate::console::Console;

/// Problems past this many are only counted; the JSON has them all.
const SHOWN: usize = 20;

/// Check a packed model's structure, hashes, numbers and canary, and an engine's load rules
#[derive(clap::Args)]
#[command(after_help = "Example: latentq validate granite-4bit --engine vllm --tensor-parallel 2")]
pub struct Arguments {
    /// A folder, a Hub id, or a GGUF file that latentq wrote
    #[arg(value_name = "DIR")]
    folder: String,
    /// Also apply this engine's load rules; the checkpoint may then be anyone's
    #[arg(long, value_name = "NAME", ignore_case = true)]
    engine: Option<Engine>,
    /// The GPUs that the engine splits each matrix across
    #[arg(long, value_name = "N", default_value = "1", requires = "engine")]
    tensor_parallel: NonZeroU16,
    #[command(flatten)]
    compute: DeviceOptions,
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Printout> {
    arguments.compute.apply()?;
    let (folder, events) = (console.locate(&arguments.folder)?, Events(&|event| console.hear(event)));
    let found = match arguments.engine {
        Some(engine) => {
            validate_for(&folder, engine, arguments.tensor_parallel.get().into(), &arguments.compute, events)?
        }
        None => validate(&folder, &arguments.compute, events)?,
    };
    let count = format!("{} problem{}", found.problems.len(), if found.problems.len() == 1 { "" } else { "s" });
    let verdict = match found.engine.as_ref().map(|verdict| (verdict.engine, verdict.status)) {
        _ if found.ok => "is valid".into(),
        Some((engine, Status::Misreads)) => format!("is not valid for {engine}, which WOULD MISREAD IT: {count}"),
        Some((engine, Status::Refuses)) => format!("is not valid for {engine}, which refuses it: {count}"),
        _ => format!("is not valid: {count}"),
    };
    let problems: String = found.problems.iter().take(SHOWN).map(|problem| format!("- {problem}\n")).collect();
    let text = format!("{problems}{} {verdict} (checked: {})\n", arguments.folder, found.checked.join(", "));
    let text = text + &engine_lines(found.engine.as_slice().iter().filter(|_| found.ok));
    Ok(Printout { passed: found.ok, ..Printout::new(&found, text)? })
}
