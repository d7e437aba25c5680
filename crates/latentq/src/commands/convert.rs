use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;
use latentq_export::{Status, Verdict};
use latentq_pipeline::conversion::{ConversionOptions, convert};
use latentq_pipeline::{Bytes, DeviceOptions, Events, MemoryOption};

use super::Printout;
use crate::console::Console;

/// Change a checkpoint's layout and keep its values
#[derive(clap::Args)]
#[command(after_help = "Example: latentq convert granite-4bit --to gguf -o granite-4bit.gguf")]
pub struct Arguments {
    /// A folder, a Hub id, or a GGUF file that latentq wrote
    model: String,
    /// The folder to create or, for GGUF, the file
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    options: ConversionOptions,
    /// CPU threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    threads: Option<u16>,
    #[command(flatten)]
    host: MemoryOption,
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

pub fn run(arguments: &Arguments, console: &Console) -> Result<Printout> {
    DeviceOptions { threads: arguments.threads, host: arguments.host, ..DeviceOptions::default() }.apply()?;
    let source = console.locate(&arguments.model)?;
    let done = convert(&source, &arguments.output, &arguments.options, Events(&|event| console.hear(event)))?;
    let mut text = format!("Wrote {}, from {} to {}\n", arguments.output.display(), done.from, done.to);
    writeln!(text, "Size            {} ({} bytes), from {}", Bytes(done.bytes), done.bytes, Bytes(done.source_bytes))?;
    writeln!(text, "Loss            {}", if done.lossless { "none".into() } else { done.loss.to_string() })?;
    done.notes.iter().try_for_each(|note| writeln!(text, "Note            {note}"))?;
    Printout::new(&done, text + &engine_lines(&done.engines))
}
