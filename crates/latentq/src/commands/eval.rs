use std::path::PathBuf;

use anyhow::Result;
use latentq_compute::Precision;
use latentq_model::Model;
use latentq_pipeline::{DeviceOptions, Events, Score, compare, evaluation_windows};

use super::{Printout, kl, set_threads};
use crate::console::Console;

/// Compare a candidate with its source
#[derive(clap::Args)]
#[command(after_help = "Example: latentq eval ibm-granite/granite-3.1-1b-a400m-instruct granite-4bit")]
pub struct Arguments {
    /// A folder or a Hub id
    source: String,
    /// A folder or a Hub id
    candidate: String,
    /// Text, JSONL or Parquet; repeatable [default: the built-in evaluation text]
    #[arg(long, value_name = "FILE")]
    text: Vec<PathBuf>,
    /// Windows to score [default: to suit the device and the model]
    #[arg(long, value_name = "N")]
    windows: Option<usize>,
    /// Tokens in each window [default: 512]
    #[arg(long, value_name = "N")]
    length: Option<usize>,
    #[command(flatten)]
    compute: DeviceOptions,
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Printout> {
    set_threads(&arguments.compute)?;
    let events = Events(&|event| console.hear(event));
    let (source, candidate) =
        (Model::open(&console.locate(&arguments.source)?)?, Model::open(&console.locate(&arguments.candidate)?)?);
    let (device, seed) = (arguments.compute.open(Precision::Exact, events)?, arguments.compute.seed.unwrap_or(0));
    let windows =
        evaluation_windows(&source, &device, &arguments.text, [arguments.windows, arguments.length], seed, events)?;
    let score =
        Score::new(&compare([&source, &candidate], &device, &windows.tokens, windows.length, events)?, windows.length);
    events.report_timings(&device);
    let text = format!(
        "KL          {} on {} tokens\nTop-1       {:.1}% agreement\nPerplexity  {:.3}, from {:.3}",
        kl(score.kl),
        score.tokens,
        100.0 * score.top1,
        score.perplexity,
        score.source_perplexity
    );
    Printout::new(&score, text)
}
