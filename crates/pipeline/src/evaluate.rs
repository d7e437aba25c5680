//! Compares what two models predict.

use anyhow::{Result, ensure};
use latentq_compute::{Device, Divergence};
use latentq_model::{Model, Resident, Run, Stream};
use serde::Serialize;

use crate::Events;
use crate::pass::{batches, logit_rows, run_all, stream_capacity};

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
            top1: positions.iter().filter(|at| at.top[0] == at.top[1]).count() as f64 / positions.len() as f64,
            perplexity: perplexity(1),
            source_perplexity: perplexity(0),
            tokens: positions.len(),
        }
    }
}

pub(crate) fn mean_kl(positions: &[Divergence]) -> f64 {
    (positions.iter().map(|at| f64::from(at.kl)).sum::<f64>() / positions.len() as f64).max(0.0)
}

/// Compares finished streams of the same tokens with a reference, position by position. NaN is an error.
pub(crate) fn diverge(reference: (Run, &Stream), others: &[(Run, &Stream)]) -> Result<Vec<Vec<Divergence>>> {
    let (run, stream) = reference;
    let mut results = vec![Vec::new(); others.len()];
    for rows in logit_rows(run.model, run.device, stream) {
        let targets: Vec<_> = rows.clone().map(|row| stream.tokens[(row + 1) % stream.tokens.len()]).collect();
        let expected = run.logits(stream, rows.clone())?;
        for ((other, stream), positions) in others.iter().zip(&mut results) {
            let found = run.device.compare([expected.view(), other.logits(stream, rows.clone())?.view()], &targets)?;
            for (side, model) in [run.model, other.model].into_iter().enumerate() {
                let folder = model.inventory.checkpoint.folder.display();
                ensure!(
                    found.iter().all(|at| at.log_probability[side].is_finite()),
                    "{folder} gives NaN or infinite logits; its weights overflow"
                );
            }
            ensure!(
                found.iter().all(|at| at.kl.is_finite()),
                "the logits overflow, so there is no KL; check the weights"
            );
            positions.extend(found);
        }
    }
    Ok(results)
}

/// How the predictions of `candidate` differ from those of `source` at every position of the sequences.
pub fn compare(
    models: [&Model; 2],
    device: &Device,
    tokens: &[u32],
    length: usize,
    events: Events,
) -> Result<Vec<Divergence>> {
    let ([source, candidate], [first, second]) =
        (models, models.map(|model| model.inventory.checkpoint.folder.display()));
    ensure!(
        source.vocabulary() == candidate.vocabulary(),
        "{first} has {} tokens and {second} has {}; compare a model with its own source",
        source.vocabulary(),
        candidate.vocabulary()
    );
    let waves = tokens.chunks((stream_capacity(source, device) / 2 / length).max(1) * length);
    events.start("Scoring", waves.len() * (source.stages() + candidate.stages() + 1));
    let mut positions = Vec::with_capacity(tokens.len());
    for wave in waves {
        let mut streams = models.map(|_| batches(source, device, wave, length));
        models.iter().zip(&mut streams).try_for_each(|(model, streams)| run_all(model, device, streams, events))?;
        let heads = Resident::default();
        let [reference, other] = models.map(|model| Run::new(model, device, &heads));
        for (expected, found) in streams[0].iter().zip(&streams[1]) {
            positions.extend(diverge((reference, expected), &[(other, found)])?.concat());
        }
        events.advance(1);
    }
    Ok(positions)
}

/// The `[tokens, vocabulary]` logits of one sequence.
pub fn logits(model: &Model, device: &Device, tokens: &[u32], events: Events) -> Result<Vec<f32>> {
    ensure!(!tokens.is_empty(), "there are no token ids; give at least one");
    events.start("Running", model.stages());
    let (mut streams, head) = ([Stream::new(tokens, tokens.len())], Resident::default());
    run_all(model, device, &mut streams, events)?;
    let mut logits = Vec::with_capacity(tokens.len() * model.vocabulary());
    for rows in logit_rows(model, device, &streams[0]) {
        logits.extend(device.download(Run::new(model, device, &head).logits(&streams[0], rows)?.view())?);
    }
    let folder = model.inventory.checkpoint.folder.display();
    ensure!(
        logits.iter().fold(true, |all, logit| all & logit.is_finite()),
        "{folder} gives NaN or infinite logits; its weights overflow"
    );
    Ok(logits)
}
