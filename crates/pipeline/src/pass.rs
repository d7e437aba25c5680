//! Takes many tokens through a model with one stage resident at a time.

use anyhow::Result;
use latentq_compute::Device;
use latentq_model::{Model, Resident, Run, Stream};

use crate::Events;

/// Cuts sequences into batches whose activations suit the device.
pub fn batches(model: &Model, device: &Device, tokens: &[u32], length: usize) -> Vec<Stream> {
    // Larger batches gain nothing more, and on a CPU they fall out of the cache.
    let enough = if device.is_gpu() { 32_768 } else { 2048 };
    let fitting = device.working_memory() as usize / 8 / (model.widest_activation() * size_of::<f32>());
    let sequences = (fitting.min(enough) / length).max(1);
    tokens.chunks(sequences * length).map(|tokens| Stream::new(tokens, length)).collect()
}

/// How many tokens' streams may be alive at once.
pub fn stream_capacity(model: &Model, device: &Device) -> usize {
    let blocks = 1 + model.network.sublayers.iter().filter(|sublayer| sublayer.opens_block).count();
    device.working_memory() as usize / 8 / (blocks * model.width() * size_of::<f32>())
}

/// Takes streams through every stage, and counts a step for each.
pub fn run_all(model: &Model, device: &Device, streams: &mut [Stream], events: Events) -> Result<()> {
    for stage in 0..model.stages() {
        let resident = Resident::default();
        streams.iter_mut().try_for_each(|stream| Run::new(model, device, &resident).advance(stage, stream))?;
        model.inventory.checkpoint.release_pages();
        events.advance(1);
    }
    Ok(())
}

/// The rows of a stream in runs whose logits are of a modest size.
pub fn logit_rows(
    model: &Model,
    device: &Device,
    stream: &Stream,
) -> impl Iterator<Item = std::ops::Range<usize>> + use<> {
    let (total, step) =
        (stream.tokens.len(), (device.working_memory() as usize / 256 / model.vocabulary()).clamp(64, 4096));
    (0..total).step_by(step).map(move |start| start..total.min(start + step))
}
