//! A prediction in a few hundred bytes, whatever the vocabulary, from which KL can still be estimated.
//!
//! The likely tokens are all kept. The others are drawn in proportion to their probability, and each one drawn
//! stands for an equal share of them. Cutting the tail off, or lumping it together, would understate KL.

use anyhow::Result;
use latentq_compute::{Device, Divergence, Gather};
use latentq_model::{Model, Resident, Run, Stream};
use latentq_report::mean;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::exam::Exam;
use crate::Events;
use crate::forward::compare::{predict, targets, wave_tokens};
use crate::forward::pass::{logit_rows, run_batches};

const KEPT: usize = 96;
/// How many standard errors of the draw a correction may be and still be put down to the draw.
const PLAUSIBLE: f64 = 4.0;

/// The source's prediction at one position.
#[derive(Serialize, Deserialize)]
pub struct Prediction {
    top: u32,
    target_log_probability: f32,
    /// A token that is less likely than this was drawn, and stands for this much probability.
    threshold: f32,
    /// Tokens and their log-probabilities.
    kept: Vec<(u32, f32)>,
}

/// The threshold at which the tokens above it and the draws from those below it come to [`KEPT`].
fn threshold(probabilities: &[f32]) -> f32 {
    let mut threshold = 1.0 / KEPT as f32;
    loop {
        let above = probabilities.iter().filter(|&&p| p >= threshold).count();
        let below: f64 = probabilities.iter().filter(|&&p| p < threshold).map(|&p| f64::from(p)).sum();
        let lower = (below / KEPT.saturating_sub(above) as f64) as f32;
        if !(lower.is_normal() && lower < threshold) {
            return threshold;
        }
        threshold = lower;
    }
}

impl Prediction {
    /// Draws at even steps through the cumulated probabilities, from a start that differs for each `position`.
    fn new(logits: &[f32], target: u32, at: &Divergence, position: usize) -> Self {
        let log_total = logits[target as usize] - at.log_probability[0];
        let probabilities: Vec<_> = logits.iter().map(|logit| (logit - log_total).exp()).collect();
        let (threshold, mut kept) = (threshold(&probabilities), Vec::with_capacity(KEPT));
        let mut due = (position as f64 * std::f64::consts::GOLDEN_RATIO).fract();
        for ((token, probability), logit) in (0..).zip(probabilities).zip(logits) {
            due += f64::from(probability / threshold).min(1.0);
            if due >= 1.0 {
                due -= 1.0;
                kept.push((token, logit - log_total));
            }
        }
        Self { top: at.top[0], target_log_probability: at.log_probability[0], threshold, kept }
    }

    /// The KL to a candidate that gives the kept tokens these log-probabilities.
    fn kl(&self, candidate: impl Iterator<Item = f32>) -> f32 {
        let (mut kl, mut excess, mut drawn) = (0.0, 0.0, Vec::new());
        for (&(_, own), other) in self.kept.iter().zip(candidate) {
            let (weight, gap) = (f64::from(own.exp().max(self.threshold)), f64::from(other - own));
            kl -= weight * gap;
            excess += weight * gap.exp_m1();
            drawn.extend((own.exp() < self.threshold).then_some(gap));
        }
        // The candidate's probabilities sum to one, so `excess` is the draw's error, and adding it cancels most of the
        // same error in `kl`. An excess too large for that means that the candidate favours a token that was not kept.
        let centre = mean(drawn.iter().copied());
        let noise = f64::from(self.threshold) * drawn.iter().map(|gap| (gap - centre).powi(2)).sum::<f64>().sqrt();
        (if excess.abs() <= PLAUSIBLE * noise { kl + excess } else { kl }) as f32
    }
}

/// Takes the exam's windows through one model, and hands over each finished stream in order.
pub fn for_each_stream(
    model: &Model,
    device: &Device,
    exam: &Exam,
    batch: Option<usize>,
    events: Events,
    mut take: impl FnMut(Run, &Stream) -> Result<()>,
) -> Result<()> {
    let waves = exam.tokens.chunks(wave_tokens(model, device, exam.length, batch));
    events.start("Scoring", waves.len() * (model.stages() + 1));
    for wave in waves {
        let (streams, head) = (run_batches([model; 2], device, wave, exam.length, events)?, Resident::default());
        streams.iter().try_for_each(|stream| take(Run::new(model, device, &head), stream))?;
        events.advance(1);
    }
    Ok(())
}

/// Adds the prediction at each position of a finished stream.
pub fn record(run: Run, stream: &Stream, predictions: &mut Vec<Prediction>) -> Result<()> {
    for rows in logit_rows(run.model, run.device, stream) {
        let ((logits, found), first) = (predict(run, stream, rows.clone())?, predictions.len());
        let values = run.device.download(logits.view())?;
        let each = values.par_chunks(logits.width()).zip(targets(stream, rows)).zip(&found).enumerate();
        predictions
            .par_extend(each.map(|(row, ((logits, target), at))| Prediction::new(logits, target, at, first + row)));
    }
    Ok(())
}

/// Compares a finished stream with the recorded predictions, which start at its first position.
pub fn diverge(run: Run, stream: &Stream, recorded: &[Prediction]) -> Result<Vec<Divergence>> {
    let mut positions = Vec::with_capacity(stream.tokens.len());
    for rows in logit_rows(run.model, run.device, stream) {
        let ((logits, found), recorded) = (predict(run, stream, rows.clone())?, &recorded[rows.clone()]);
        // Each row gives its target's logit, from which its total follows, and then those of the kept tokens.
        let width = 1 + recorded.iter().map(|prediction| prediction.kept.len()).max().unwrap_or(0);
        let columns = recorded.iter().zip(targets(stream, rows)).flat_map(|(prediction, target)| {
            let kept = prediction.kept.iter().map(|(token, _)| *token);
            [target].into_iter().chain(kept).chain(std::iter::repeat(0)).take(width)
        });
        let gather = Gather { columns: Some(&columns.collect::<Vec<_>>()), ..Gather::default() };
        let picked = run.device.download(run.device.gather(logits.view().regrouped(), gather)?.view())?;
        positions.extend(recorded.iter().zip(found).zip(picked.chunks(width)).map(|((source, own), logits)| {
            let log_total = logits[0] - own.log_probability[0];
            Divergence {
                kl: source.kl(logits[1..].iter().map(|logit| logit - log_total)),
                log_probability: [source.target_log_probability, own.log_probability[0]],
                top: [source.top, own.top[0]],
            }
        }));
    }
    Ok(positions)
}

#[cfg(test)]
mod tests {
    use super::*;

    const VOCABULARY: usize = 250_000;

    fn log_softmax(logits: &[f32]) -> Vec<f32> {
        let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        logits.iter().map(|&logit| (f64::from(logit) - log_total) as f32).collect()
    }

    /// The estimated and the exact KL, summed over positions, from Zipf's law to the same with `change` added.
    fn kls(positions: usize, change: impl Fn(usize, f32) -> f32 + Sync) -> [f64; 2] {
        let source = log_softmax(&(1..=VOCABULARY).map(|rank| -1.2 * (rank as f32).ln()).collect::<Vec<_>>());
        let at = Divergence { log_probability: [source[0]; 2], ..Divergence::default() };
        let each = (0..positions).into_par_iter().map(|position| {
            let mut noise = vec![0; VOCABULARY];
            blake3::Hasher::new().update(&position.to_le_bytes()).finalize_xof().fill(&mut noise);
            let changed = (0..VOCABULARY).map(|token| source[token] + change(token, f32::from(noise[token]) / 255.0));
            let (candidate, prediction) =
                (log_softmax(&changed.collect::<Vec<_>>()), Prediction::new(&source, 0, &at, position));
            assert!(postcard::to_stdvec(&prediction).unwrap().len() < 700);
            let exact = source.iter().zip(&candidate).map(|(p, q)| f64::from(p.exp()) * f64::from(p - q)).sum::<f64>();
            [prediction.kl(prediction.kept.iter().map(|(token, _)| candidate[*token as usize])).into(), exact]
        });
        each.reduce(|| [0.0; 2], |a, b| [a[0] + b[0], a[1] + b[1]])
    }

    #[test]
    fn a_large_vocabulary_takes_few_bytes_and_keeps_kl_within_a_percent() {
        for size in [0.3, 3.0] {
            let [estimate, exact] = kls(256, |_, noise| size * noise);
            assert!((estimate / exact - 1.0).abs() < 0.01, "{estimate} for {exact}");
        }
    }

    #[test]
    fn a_candidate_that_favours_a_token_that_was_not_kept_is_seen() {
        let [estimate, exact] = kls(16, |token, noise| if token == 200_000 { 15.0 } else { 0.1 * noise });
        assert!(exact > 1.0 && (estimate / exact - 1.0).abs() < 0.01, "{estimate} for {exact}");
    }
}
