//! Takes many tokens through a model with one stage resident at a time.

use anyhow::Result;
use latentq_compute::{Device, OutOfMemory};
use latentq_model::{Model, Resident, Run, Stream};

use crate::host::memory;
use crate::{Bytes, Events};

/// How often a device's working memory may be halved.
const HALVINGS: usize = 4;

/// The tokens of a batch whose activations suit the device.
pub fn batch_tokens(model: &Model, device: &Device, length: usize) -> usize {
    // Larger batches gain nothing more, and on a CPU they fall out of the cache.
    let enough = if device.is_gpu() { 32_768 } else { 2048 };
    let fitting = device.working_memory() as usize / 8 / (model.widest_activation() * size_of::<f32>());
    (fitting.min(enough) / length).max(1) * length
}

/// Cuts sequences into such batches.
pub fn batches(model: &Model, device: &Device, tokens: &[u32], length: usize) -> Vec<Stream> {
    tokens.chunks(batch_tokens(model, device, length)).map(|tokens| Stream::new(tokens, length)).collect()
}

/// The most numbers that a token's stream holds between two stages.
pub fn stream_width(model: &Model) -> usize {
    model.width() * (1 + model.network.sublayers.iter().filter(|sublayer| sublayer.opens_block).count())
}

/// How many tokens' streams may be alive at once.
pub fn stream_capacity(model: &Model, device: &Device) -> usize {
    device.working_memory() as usize / 8 / (stream_width(model) * size_of::<f32>())
}

/// Does `work`, and again with half the working memory whenever the device runs out, as when a neighbour has grown.
pub fn shrinking<T>(device: &Device, events: Events, mut work: impl FnMut(&Device) -> Result<T>) -> Result<T> {
    let mut device = device.clone();
    for _ in 0..HALVINGS {
        match work(&device) {
            Err(error) if error.is::<OutOfMemory>() => device = device.limited(device.working_memory() / 2),
            result => return result,
        }
        let (name, memory) = (device.describe(), Bytes(device.working_memory()));
        events.note(format!("{name} ran out of memory; going on with batches for {memory}"));
    }
    work(&device)
}

/// Takes sequences through every stage of `model`, in the batches of `source`, so that their results line up.
pub fn run_batches(
    [source, model]: [&Model; 2],
    device: &Device,
    tokens: &[u32],
    length: usize,
    events: Events,
) -> Result<Vec<Stream>> {
    let mut streams = batches(source, device, tokens, length);
    run_all(model, device, &mut streams, events).map(|()| streams)
}

/// Lets go of what a stage has left in the host's memory, so that it does not add up over the stages.
pub fn end_stage(model: &Model, device: &Device) {
    // Freed memory that goes back to the system must be faulted in again, which slows small models by a tenth.
    match memory::given().is_some() && !device.is_gpu() {
        true => memory::release_everywhere(),
        false => model.inventory.checkpoint.release_pages(),
    }
}

/// Takes streams through one stage, whose weights are then let go.
pub fn run_stage<'s>(run: Run, stage: usize, streams: impl IntoIterator<Item = &'s mut Stream>) -> Result<()> {
    streams.into_iter().try_for_each(|stream| run.advance(stage, stream))?;
    run.resident.clear();
    end_stage(run.model, run.device);
    Ok(())
}

/// Takes streams through every stage, and counts a step for each.
pub fn run_all(model: &Model, device: &Device, streams: &mut [Stream], events: Events) -> Result<()> {
    let resident = Resident::default();
    let run = Run::new(model, device, &resident);
    (0..model.stages()).try_for_each(|stage| run_stage(run, stage, &mut *streams).map(|()| events.advance(1)))
}

/// How many rows' logits are of a modest size.
pub fn logit_step(model: &Model, device: &Device) -> usize {
    (device.working_memory() as usize / 256 / model.vocabulary()).clamp(64, 4096)
}

/// The rows of a stream in runs of that many.
pub fn logit_rows(
    model: &Model,
    device: &Device,
    stream: &Stream,
) -> impl Iterator<Item = std::ops::Range<usize>> + use<> {
    let (total, step) = (stream.tokens.len(), logit_step(model, device));
    (0..total).step_by(step).map(move |start| start..total.min(start + step))
}

#[cfg(test)]
mod tests {
    use anyhow::{Context, bail};
    use latentq_compute::Precision;

    use super::*;

    #[test]
    fn work_shrinks_until_it_fits_and_only_for_want_of_memory() {
        let device = Device::cpu(Precision::Exact).limited(1024);
        let within = |room: u64| {
            shrinking(&device, Events::SILENT, |device| match device.working_memory() {
                memory if memory <= room => Ok(memory),
                _ => Err(OutOfMemory { device: "it".into(), bytes: 1 }).context("in some stage"),
            })
        };
        assert_eq!([2000, 300, 64].map(|room| within(room).unwrap()), [1024, 256, 64]);
        assert!(within(63).unwrap_err().is::<OutOfMemory>());

        let mut calls = 0;
        let failed = shrinking(&device, Events::SILENT, |_| -> Result<()> {
            calls += 1;
            bail!("something else")
        });
        assert!(failed.is_err() && calls == 1);
    }
}
