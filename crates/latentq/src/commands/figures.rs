//! A runtime's figures, as `run --stats` and `bench` print them.

use latentq_pipeline::Bytes;
use latentq_runtime::{DecodeRate, Latency, Stats};

use super::table;

pub fn milliseconds(seconds: f64) -> String {
    format!("{:.1} ms", seconds * 1e3)
}

pub fn weights_rate(rate: &DecodeRate) -> String {
    let steps = rate.tokens_per_second / rate.batch as f64;
    rate.weight_bytes_per_step.map(|bytes| format!("{}/s", Bytes((bytes as f64 * steps) as u64))).unwrap_or_default()
}

pub fn expert_load(stats: &Stats) -> Option<String> {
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
