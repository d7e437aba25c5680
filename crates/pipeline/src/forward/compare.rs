//! Compares what two models predict.

use std::ops::Range;

use anyhow::{Result, ensure};
use latentq_compute::{Device, Divergence, Tensor};
use latentq_model::{Model, Resident, Run, Stream};
use serde::Serialize;

use super::pass::{logit_rows, run_batches, stream_capacity};
use crate::Events;

/// How far a candidate is from its source.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Score {
    /// The mean of KL(source ‖ candidate) over all positions, in nats.
    pub kl: f64,
    /// The share of positions at which both find the same token most likely.
    pub top1: f64,
    /// The candidate's perplexity.
    pub perplexity: f64,
    /// The source's.
    pub source_perplexity: f64,
    /// The number of positions.
    pub tokens: usize,
}

impl Score {
    /// Sums up windows of `length` positions. A window's last position has no next token.
    pub fn new(positions: &[Divergence], length: usize) -> Self {
        let predicted = || positions.chunks(length).flat_map(|window| &window[..length - 1]);
        let perplexity = |side: usize| {
            (-predicted().map(|at| f64::from(at.log_probability[side])).sum::<f64>() / predicted().count() as f64).exp()
        };
        Self {
            kl: mean_kl(positions),
            top1: top1(positions),
            perplexity: perplexity(1),
            source_perplexity: perplexity(0),
            tokens: positions.len(),
        }
    }
}

pub(crate) fn mean_kl(positions: &[Divergence]) -> f64 {
    (positions.iter().map(|at| f64::from(at.kl)).sum::<f64>() / positions.len() as f64).max(0.0)
}

pub(crate) fn top1(positions: &[Divergence]) -> f64 {
    positions.iter().filter(|at| at.top[0] == at.top[1]).count() as f64 / positions.len() as f64
}

/// The token after each row. What follows the last token of a sequence is never scored.
pub(crate) fn targets(stream: &Stream, rows: Range<usize>) -> Vec<u32> {
    rows.map(|row| stream.tokens[(row + 1) % stream.tokens.len()]).collect()
}

fn check_finite(model: &Model, found: &[Divergence], side: usize) -> Result<()> {
    ensure!(found.iter().all(|at| at.log_probability[side].is_finite()), model.overflow());
    Ok(())
}

/// Compares finished streams of the same tokens with a reference, position by position. NaN is an error.
pub(crate) fn diverge(reference: (Run, &Stream), others: &[(Run, &Stream)]) -> Result<Vec<Vec<Divergence>>> {
    let (run, stream) = reference;
    let mut results = vec![Vec::new(); others.len()];
    for rows in logit_rows(run.model, run.device, stream) {
        let targets = targets(stream, rows.clone());
        let expected = run.logits(stream, rows.clone())?;
        for ((other, stream), positions) in others.iter().zip(&mut results) {
            let found = run.device.compare([expected.view(), other.logits(stream, rows.clone())?.view()], &targets)?;
            check_finite(run.model, &found, 0)?;
            check_finite(other.model, &found, 1)?;
            ensure!(
                found.iter().all(|at| at.kl.is_finite()),
                "the logits overflow, so there is no KL; check the weights"
            );
            positions.extend(found);
        }
    }
    Ok(results)
}

/// The tokens of as many sequences as go through two models at once. Memory grows with this, not with the text.
pub(crate) fn wave_tokens(model: &Model, device: &Device, length: usize, most: Option<usize>) -> usize {
    // By then, decoding the weights again for the next wave is a small part of the work.
    let enough = if device.is_gpu() { 65_536 } else { 8192 };
    (most.unwrap_or(enough).min(stream_capacity(model, device) / 2) / length).max(1) * length
}

/// Compares the finished streams of a source and a candidate.
pub(crate) fn compare_finished(
    models: [&Model; 2],
    device: &Device,
    [expected, found]: &[Vec<Stream>; 2],
) -> Result<Vec<Divergence>> {
    let (heads, mut positions) = (Resident::default(), Vec::new());
    let [reference, other] = models.map(|model| Run::new(model, device, &heads));
    for (expected, found) in expected.iter().zip(found) {
        positions.extend(diverge((reference, expected), &[(other, found)])?.concat());
    }
    Ok(positions)
}

/// Compares one wave, and counts a step for each stage of each model and one more.
pub(crate) fn compare_wave(
    models: [&Model; 2],
    device: &Device,
    wave: &[u32],
    length: usize,
    events: Events,
) -> Result<Vec<Divergence>> {
    let run = |model| run_batches([models[0], model], device, wave, length, events);
    compare_finished(models, device, &[run(models[0])?, run(models[1])?]).inspect(|_| events.advance(1))
}

/// The logits at some rows of a finished stream, and the model's prediction there compared with itself.
pub(crate) fn predict(run: Run, stream: &Stream, rows: Range<usize>) -> Result<(Tensor, Vec<Divergence>)> {
    let logits = run.logits(stream, rows.clone())?;
    let found = run.device.compare([logits.view(); 2], &targets(stream, rows))?;
    check_finite(run.model, &found, 0)?;
    Ok((logits, found))
}
