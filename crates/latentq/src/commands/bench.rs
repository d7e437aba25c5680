use anyhow::Result;

use latentq_pipeline::{Bytes, DeviceOptions, Event, Events};
use latentq_runtime::{Measurement, Workload};
use serde_json::json;

use super::figures::{expert_load, milliseconds, weights_rate};
use super::loading::{Chunk, load, open_device};
use super::{Printout, table};
use crate::console::Console;

/// Measure latency, decoding rates and memory, by batch size and by context length
#[derive(clap::Args)]
#[command(after_help = "Example: latentq bench granite-4bit --batch 1,32 --context 512,8192")]
pub struct Arguments {
    /// A folder, a GGUF file of ours, or a Hub id
    model: String,
    /// Batch sizes, each run at the first context length
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,8,32")]
    batch: Vec<usize>,
    /// Prompt lengths, each run at the first batch size
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "128,512,2048")]
    context: Vec<usize>,
    /// Tokens to decode after each prompt
    #[arg(long, value_name = "N", default_value_t = 64)]
    tokens: usize,
    #[command(flatten)]
    chunk: Chunk,
    #[command(flatten)]
    compute: DeviceOptions,
}

fn row(Measurement { workload, stats }: &Measurement) -> Vec<String> {
    let (rate, memory) = (&stats.decode[0], stats.memory[0]);
    vec![
        workload.batch.to_string(),
        workload.context.to_string(),
        milliseconds(stats.first_token_seconds.median),
        milliseconds(stats.prefill_chunk_seconds.median),
        format!("{:.0}", stats.prefill_tokens_per_second),
        format!("{:.1}", rate.tokens_per_second),
        weights_rate(rate),
        format!("{} + {}", Bytes(memory.fixed_bytes), Bytes(memory.growing_bytes)),
        format!("{:.0}%", 100.0 * stats.prefix_hit_rate),
    ]
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Printout> {
    arguments.compute.apply()?;
    let Arguments { batch, context, tokens, .. } = arguments;
    let sizes =
        context.iter().map(|&context| (batch[0], context)).chain(batch[1..].iter().map(|&batch| (batch, context[0])));
    let workloads: Vec<_> = sizes.map(|(batch, context)| Workload { batch, context, steps: *tokens }).collect();
    workloads.iter().try_for_each(|workload| workload.check())?;
    let events = Events(&|event| console.hear(event));
    let device = open_device(&arguments.compute, events)?;
    let (mut runtime, mut runs) = (load(&arguments.model, &device, arguments.chunk, console)?, Vec::new());
    console.hear(Event::Started { phase: "Measuring", steps: workloads.len() });
    for workload in workloads {
        runs.push(runtime.measure(workload)?);
        events.report_timings(&device);
        console.hear(Event::Advanced(1));
    }
    let headings = [
        ">Batch",
        ">Context",
        ">First token",
        ">Chunk",
        ">Prefill/s",
        ">Decode/s",
        ">Weights read",
        ">State + cache",
        ">Prefix hits",
    ];
    let longest = runs.iter().max_by_key(|run| run.stats.prompt_tokens);
    let load = longest.and_then(|run| expert_load(&run.stats)).map(|load| format!("\n\nExperts: {load}"));
    let (text, bytes) = (
        table(&headings, runs.iter().map(row)) + &load.unwrap_or_default(),
        runtime.decoder.model().inventory.checkpoint.bytes(),
    );
    Printout::new(&json!({"device": device.describe(), "bytes": bytes, "runs": runs}), text)
}
