//! A few predictions of the written weights, which any later run must repeat.

use anyhow::Result;
use latentq_checkpoint::manifest::Canary;
use latentq_compute::{Device, Divergence};
use latentq_model::{Model, Resident, Run, Stream};

use super::compare::diverge;
use super::pass::run_all;
use crate::Events;

const SEQUENCES: usize = 4;
const LENGTH: usize = 24;
/// On the median difference in log-probability: a near-tie in a router may fall the other way on another device.
const TOLERANCE: f32 = 0.002;
/// Rounded activations turn any last-place difference into a visible one.
const TOLERANCE_WITH_ROUNDED_ACTIVATIONS: f32 = 0.25;

/// Takes the starts of the first scored windows.
pub fn record(tokens: &[u32], positions: &[Divergence], length: usize) -> Vec<Canary> {
    let (kept, windows) = (length.min(LENGTH), tokens.chunks(length).zip(positions.chunks(length)).take(SEQUENCES));
    let log_probabilities =
        |positions: &[Divergence]| positions[..kept - 1].iter().map(|at| at.log_probability[1]).collect();
    windows
        .map(|(tokens, positions)| Canary {
            tokens: tokens[..kept].to_vec(),
            log_probabilities: log_probabilities(positions),
        })
        .collect()
}

/// What is wrong, if the model no longer predicts what was recorded.
pub fn replay(model: &Model, device: &Device, canaries: &[Canary], events: Events) -> Result<Option<String>> {
    if canaries
        .iter()
        .any(|canary| canary.tokens.len() < 2 || canary.log_probabilities.len() + 1 != canary.tokens.len())
    {
        return Ok(Some("the canary in latentq.json is malformed".into()));
    }
    events.start("Replaying the canary", model.stages());
    let mut streams: Vec<_> = canaries.iter().map(|canary| Stream::new(&canary.tokens, canary.tokens.len())).collect();
    run_all(model, device, &mut streams, events)?;
    let (head, mut gaps) = (Resident::default(), Vec::new());
    for (canary, stream) in canaries.iter().zip(&streams) {
        let side = (Run::new(model, device, &head), stream);
        let found = diverge(side, &[side])?.concat();
        gaps.extend(
            found.iter().zip(&canary.log_probabilities).map(|(at, recorded)| (at.log_probability[0] - recorded).abs()),
        );
    }
    gaps.sort_by(f32::total_cmp);
    let rounds_activations = model.inventory.units.iter().any(|unit| unit.first().has_input_scale());
    let (median, tolerance) =
        (gaps[gaps.len() / 2], if rounds_activations { TOLERANCE_WITH_ROUNDED_ACTIVATIONS } else { TOLERANCE });
    Ok((median.is_nan() || median > tolerance)
        .then(|| format!("the canary's log-probabilities moved by {median} (median; the limit is {tolerance})")))
}
