use std::path::PathBuf;

use anyhow::{Context, Result};
use latentq_checkpoint::{Dtype, ShardPlan, Spec, read_json};
use latentq_compute::Precision;
use latentq_model::Model;
use latentq_pipeline::{DeviceOptions, Events, logits, write_atomically};
use serde_json::json;

use super::Printout;
use crate::console::Console;

/// Write the F32 logits of one sequence
#[derive(clap::Args)]
#[command(after_help = "Example: latentq logits my-model --tokens ids.json -o logits.safetensors")]
pub struct Arguments {
    /// A folder or a Hub id
    model: String,
    /// A JSON array of token ids
    #[arg(long, value_name = "FILE")]
    tokens: PathBuf,
    /// The safetensors file to write, with `logits` of shape [tokens, vocabulary]
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    compute: DeviceOptions,
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Printout> {
    arguments.compute.apply()?;
    let events = Events(&|event| console.hear(event));
    let tokens: Vec<u32> =
        read_json(&arguments.tokens).context("--tokens takes a JSON array of ids, such as [1, 2, 3]")?;
    let model = Model::open(&console.locate(&arguments.model)?)?;
    let device = arguments.compute.open(Precision::Exact, events)?;
    let values = logits(&model, &device, &tokens, events)
        .with_context(|| format!("cannot run {}", arguments.tokens.display()))?;
    let shape = vec![tokens.len(), model.vocabulary()];
    let header = ShardPlan::lone_header(Spec { name: "logits".into(), dtype: Dtype::F32, shape: shape.clone() });
    write_atomically(&arguments.output, &[&header, bytemuck::cast_slice(&values)])?;
    let text = format!("Wrote logits of shape {shape:?} to {}", arguments.output.display());
    Printout::new(&json!({"tokens": shape[0], "vocabulary": shape[1]}), text)
}
