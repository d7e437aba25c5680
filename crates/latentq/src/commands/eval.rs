use std::path::{Path, PathBuf};

use anyhow::Result;
use latentq_model::Model;
use latentq_pipeline::regression::{Named, Options, check_outputs, evaluate, evaluate_with_reference, save_reference};
use latentq_pipeline::{Bytes, Events};
use latentq_report::summary;
use serde_json::json;

use super::{Printout, tables};
use crate::console::Console;

/// Report how a candidate differs from its source
#[derive(clap::Args)]
#[command(
    after_help = "Example: latentq eval ibm-granite/granite-3.1-1b-a400m-instruct granite-4bit -o report.json -o report.html"
)]
pub struct Arguments {
    /// A folder, a Hub id or a reference file
    source: String,
    /// A folder or a Hub id
    #[arg(required_unless_present = "save_reference")]
    candidate: Option<String>,
    /// Write the report as .json, .md or .html; repeatable
    #[arg(short, long, value_name = "FILE")]
    output: Vec<PathBuf>,
    /// Score no candidate, and save the source's side as a file that later runs take in its place
    #[arg(long, value_name = "FILE", conflicts_with_all = ["candidate", "output"])]
    save_reference: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Printout> {
    let Arguments { source, candidate, output, options, .. } = arguments;
    options.compute.apply()?;
    check_outputs(output)?;
    let (events, open) = (Events(&|event| console.hear(event)), |name: &str| Model::open(&console.locate(name)?));
    if let Some(path) = &arguments.save_reference {
        let bytes = save_reference(Named { name: source, model: &open(source)? }, options, path, events)?;
        return Printout::new(&json!({"bytes": bytes}), format!("Wrote {} ({})", path.display(), Bytes(bytes)));
    }
    let is_gguf = Path::new(source).extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf"));
    let model = (is_gguf || !Path::new(source).is_file()).then(|| open(source)).transpose()?;
    let name = candidate.as_deref().expect("required without --save-reference");
    let candidate = Named { name, model: &open(name)? };
    let report = match &model {
        Some(model) => evaluate(Named { name: source, model }, candidate, options, output, events),
        None => evaluate_with_reference(Path::new(source), candidate, options, output, events),
    }?;
    let written: String = output.iter().map(|path| format!("Wrote {}\n", path.display())).collect();
    Printout::new(&report, format!("{}\n\n{}{written}", report.headline(), tables(summary(&report))))
}
