//! A model whose weights stay on a device, packed, and the passes that continue sequences through it.

use std::borrow::Borrow;

use anyhow::{Result, ensure};
use latentq_compute::{Device, MAX_BATCH, Routing, Tensor};
use latentq_model::{Cache, Model, Resident, Run, Stream};

/// Turns tokens into logits. It owns its [`Model`], or borrows one.
pub struct Decoder<M = Model> {
    model: M,
    device: Device,
    resident: Resident,
    /// Tokens of a prompt in one pass.
    pub chunk: usize,
}

/// The rows of a pass whose logits are wanted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wanted {
    All,
    Last,
}

/// What one pass gave.
pub(crate) struct Pass {
    pub logits: Tensor,
    /// Each stage that has experts, and its routes.
    pub routings: Vec<(usize, Routing)>,
}

impl<M: Borrow<Model> + Sync> Decoder<M> {
    /// Brings every weight to the device. On a CPU, they are read from the mapped files.
    pub fn new(model: M, device: Device) -> Result<Self> {
        let chunk = if device.is_gpu() { 4096 } else { 512 };
        let decoder = Self { model, device, resident: Resident::packed(), chunk };
        decoder.step(&[0], &mut [Cache::default()])?;
        Ok(decoder)
    }

    /// Its model.
    pub fn model(&self) -> &Model {
        self.model.borrow()
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Continues one sequence by any tokens, or several by one each. After an error, the caches are empty.
    pub(crate) fn pass(&self, tokens: &[u32], caches: &mut [Cache], wanted: Wanted) -> Result<Pass> {
        let mut stream = Stream::continuing(tokens, caches.iter_mut().map(std::mem::take).collect());
        stream.routings = Some(Vec::new());
        let run = Run::new(self.model(), &self.device, &self.resident);
        let logits = self.device.without_pause(|| {
            (0..run.model.stages()).try_for_each(|stage| run.advance(stage, &mut stream))?;
            run.logits(&stream, if wanted == Wanted::All { 0 } else { tokens.len() - 1 }..tokens.len())
        })?;
        caches.swap_with_slice(&mut stream.caches);
        Ok(Pass { logits, routings: stream.routings.unwrap_or_default() })
    }

    pub(crate) fn download(&self, pass: &Pass) -> Result<Vec<f32>> {
        let logits = self.device.download(pass.logits.view())?;
        ensure!(logits.iter().fold(true, |all, logit| all & logit.is_finite()), self.model().overflow());
        Ok(logits)
    }

    /// The `[tokens, vocabulary]` logits of tokens that follow those in `cache`, and then join them.
    pub fn logits(&self, tokens: &[u32], cache: &mut Cache) -> Result<Vec<f32>> {
        let mut logits = Vec::new();
        for chunk in tokens.chunks(self.chunk.max(1)) {
            logits.extend(self.download(&self.pass(chunk, std::slice::from_mut(cache), Wanted::All)?)?);
        }
        Ok(logits)
    }

    /// The `[sequences, vocabulary]` logits of one more token for each cache.
    pub fn step(&self, tokens: &[u32], caches: &mut [Cache]) -> Result<Vec<f32>> {
        ensure!(tokens.len() == caches.len(), "there are {} tokens for {} caches", tokens.len(), caches.len());
        let batches = tokens.chunks(MAX_BATCH).zip(caches.chunks_mut(MAX_BATCH));
        let logits = batches.map(|(tokens, caches)| self.download(&self.pass(tokens, caches, Wanted::All)?));
        Ok(logits.collect::<Result<Vec<_>>>()?.concat())
    }
}
