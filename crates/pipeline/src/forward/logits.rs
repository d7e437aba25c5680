//! All the logits of one sequence.

use anyhow::{Result, ensure};
use latentq_compute::Device;
use latentq_model::{Model, Resident, Run, Stream};

use super::footprint;
use super::pass::{logit_rows, run_all};
use crate::Events;
use crate::host::memory;

/// The `[tokens, vocabulary]` logits of one sequence.
pub fn logits(model: &Model, device: &Device, tokens: &[u32], events: Events) -> Result<Vec<f32>> {
    ensure!(!tokens.is_empty(), "there are no token ids; give at least one");
    let result = (tokens.len() * model.vocabulary() * size_of::<f32>()) as u64;
    memory::require(footprint::scoring(model, device, tokens.len(), 1) + result, "this sequence")?;
    events.start("Running", model.stages());
    let (mut streams, head) = ([Stream::new(tokens, tokens.len())], Resident::default());
    run_all(model, device, &mut streams, events)?;
    let mut logits = Vec::with_capacity(tokens.len() * model.vocabulary());
    for rows in logit_rows(model, device, &streams[0]) {
        logits.extend(device.download(Run::new(model, device, &head).logits(&streams[0], rows)?.view())?);
    }

    ensure!(logits.iter().fold(true, |all, logit| all & logit.is_finite()), model.overflow());
    Ok(logits)
}
