use anyhow::Result;

use latentq_pipeline::{Bytes, DeviceOptions, Event, Events};
use latentq_runtime::{DecodeRate, Latency, Measurement, Stats, Workload};
use serde_json::json;

use super::run::{Chunk, load, open_device};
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

fn milliseconds(seconds: f64) -> String {
    format!("{:.1} ms", seconds * 1e3)
}

fn weights_rate(rate: &DecodeRate) -> String {
    let steps = rate.tokens_per_second / rate.batch as f64;
    rate.weight_bytes_per_step.map(|bytes| format!("{}/s", Bytes((bytes as f64 * steps) as u64))).unwrap_or_default()
}

fn expert_load(stats: &Stats) -> Option<String> {
    let busiest = stats.experts.iter().max_by(|a, b| a.peak_over_mean.total_cmp(&b.peak_over_mean))?;
    let (idle, all) =
        stats.experts.iter().fold((0, 0), |(idle, all), layer| (idle + layer.idle, all + layer.tokens.len()));
    Some(format!(
        "{idle} of {all} idle; the busiest, in layer {}, got {:.1} times the mean",
        busiest.layer, busiest.peak_over_mean
    ))
}

/// One run's figures, for `run --stats`.
pub fn describe(stats: &Stats) -> String {
    let latency = |found: Latency| {
        format!("{} (median of {}; at most {})", milliseconds(found.median), found.count, milliseconds(found.max))
    };
    let mut lines = vec![
        format!("First token    {}", latency(stats.first_token_seconds)),
        format!("Prefill chunk  {}", latency(stats.prefill_chunk_seconds)),
        format!("Prefill        {:.0} tokens/s", stats.prefill_tokens_per_second),
        format!("Prefix hits    {:.0}% of {} prompt tokens", 100.0 * stats.prefix_hit_rate, stats.prompt_tokens),
    ];
    lines.extend(expert_load(stats).map(|load| format!("Experts        {load}")));
    let rates = stats.decode.iter().map(|rate| {
        let (batch, steps) = (rate.batch.to_string(), rate.step_seconds.count.to_string());
        vec![
            batch,
            steps,
            milliseconds(rate.step_seconds.median),
            format!("{:.1}", rate.tokens_per_second),
            weights_rate(rate),
        ]
    });
    let ends = stats.memory.first().into_iter().chain(stats.memory.iter().skip(1).next_back());
    let memory = ends
        .map(|at| vec![at.tokens.to_string(), Bytes(at.fixed_bytes).to_string(), Bytes(at.growing_bytes).to_string()]);
    let rates = table(&[">Batch", ">Steps", ">Step", ">Decode tokens/s", ">Weights read"], rates);
    format!(
        "{}\n\n{rates}\n\n{}",
        lines.join("\n"),
        table(&[">Context", ">Recurrent state", ">Keys and values"], memory)
    )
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
