use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;
use latentq_pipeline::conversion::{ConversionOptions, convert};
use latentq_pipeline::{Bytes, DeviceOptions, Events, MemoryOption};

use super::{Printout, engine_lines};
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
