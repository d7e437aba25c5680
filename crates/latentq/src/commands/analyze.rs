use std::path::PathBuf;

use anyhow::Result;
use latentq_codec::Format;
use latentq_model::Model;
use latentq_pipeline::{Analysis, Bytes, Events, analyze, write_atomically};

use super::{Printout, kl, table};
use crate::console::Console;

/// Measure what each unit costs in each format
#[derive(clap::Args)]
#[command(after_help = "Example: latentq analyze my-model -o sensitivity.json")]
pub struct Arguments {
    /// A folder or a Hub id
    model: String,
    /// The JSON file to write, for `quantize --sensitivity`
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    options: Analysis,
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Printout> {
    arguments.options.compute.apply()?;
    let found = analyze(
        &Model::open(&console.locate(&arguments.model)?)?,
        &arguments.options,
        Events(&|event| console.hear(event)),
    )?;
    if let Some(path) = &arguments.output {
        write_atomically(path, &[&serde_json::to_vec_pretty(&found)?, b"\n"])?;
    }
    let is_listed =
        |format: &Format| found.units.iter().flat_map(|unit| &unit.formats).any(|cost| cost.format == *format);
    let formats: Vec<_> = Format::every().filter(is_listed).collect();
    let rows = found.units.iter().map(|unit| {
        let cell = |format: &Format| {
            unit.formats
                .iter()
                .find(|cost| cost.format == *format)
                .map(|cost| format!("{} {:>8}", kl(cost.kl), Bytes(cost.bytes)))
        };
        let costs = formats.iter().map(|format| cell(format).unwrap_or_default());
        [unit.unit.clone(), unit.role.to_string(), Bytes(unit.source_bytes).to_string()]
            .into_iter()
            .chain(costs)
            .collect()
    });
    let headings: Vec<_> = formats.iter().map(|format| format!(">{format}")).collect();
    let headings: Vec<_> = ["Unit", "Role", ">Source"].into_iter().chain(headings.iter().map(String::as_str)).collect();
    let how = if found.exact { "measured" } else { "predicted" };
    let text = format!(
        "{}\n\nEach cell is the KL with that unit alone rounded, {how} on {} tokens, and its size.",
        table(&headings, rows),
        found.tokens
    );
    Printout::new(&found, text)
}
