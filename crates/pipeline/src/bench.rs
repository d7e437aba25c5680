//! What a calibrated run works with, and how it scores its output.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use latentq_checkpoint::digest;
use latentq_checkpoint::manifest::Canary;
use latentq_codec::Format;
use latentq_compute::{Device, Precision};
use latentq_model::{Model, Stream, Unit};

use crate::evaluate::compare_finished;
use crate::pass::{run_batches, shrinking};
use crate::sensitivity::predict;
use crate::text::{Sample, Texts};
use crate::{Events, Method, Recipe, Score, Sensitivity, canary};

#[derive(Clone)]
pub struct Bench<'a> {
    pub model: &'a Model,
    pub device: Device,
    pub texts: Arc<Texts>,
}

impl<'a> Bench<'a> {
    pub fn open(model: &'a Model, recipe: &Recipe, events: Events) -> Result<Self> {
        let (device, seed) = (recipe.compute.open(Precision::Fast, events)?, recipe.compute.seed.unwrap_or(0));
        let texts = Arc::new(Texts::read(model, &device, &recipe.data, &recipe.text, seed, events)?);
        Ok(Self { model, device, texts })
    }

    pub fn tokens_hash(&self) -> String {
        digest(bytemuck::cast_slice(&self.texts.calibration.tokens))
    }

    /// Does `work`, and again in smaller batches if the device runs out of memory.
    pub fn shrinking<T>(&self, events: Events, mut work: impl FnMut(&Self) -> Result<T>) -> Result<T> {
        shrinking(&self.device, events, |device| work(&Self { device: device.clone(), ..self.clone() }))
    }

    pub fn measure(&self, units: &[&Unit], formats: &[Format], events: Events) -> Result<Sensitivity> {
        self.shrinking(events, |Self { model, device, texts }| {
            let sample = Sample::new(model, device, &texts.calibration, None);
            predict(model, device, &sample, Method::Calibrated, units, formats, events)
        })
    }
}

/// The final score, whose source's side does not have to wait for the output.
pub struct Scoring<'a> {
    bench: &'a Bench<'a>,
    expected: Mutex<Option<Vec<Stream>>>,
}

impl<'a> Scoring<'a> {
    pub fn new(bench: &'a Bench<'a>) -> Self {
        Self { bench, expected: Mutex::new(None) }
    }

    fn device(&self) -> Device {
        self.bench.device.at(Precision::Exact)
    }

    fn run(&self, model: &Model, events: Events) -> Result<Vec<Stream>> {
        let text = &self.bench.texts.held_out;
        run_batches([self.bench.model, model], &self.device(), &text.tokens, text.length, events)
    }

    /// Takes the source's side now if the device has gaps for it, as calibration leaves on a GPU.
    pub fn start_early(&self) {
        let mut expected = self.expected.lock().expect("no panic while locked");
        // After a failure `finish` tries again, with the device to itself.
        *expected = self.bench.device.is_gpu().then(|| self.run(self.bench.model, Events::SILENT).ok()).flatten();
    }

    pub fn finish(&self, written: &Model, events: Events) -> Result<(Score, Vec<Canary>)> {
        let (source, text) = (self.bench.model, &self.bench.texts.held_out);
        let early = self.expected.lock().expect("no panic while locked").take();
        events.start("Scoring", source.stages() * (1 + usize::from(early.is_none())));
        let streams = [early.map_or_else(|| self.run(source, events), Ok)?, self.run(written, events)?];
        let positions = compare_finished([source, written], &self.device(), &streams)?;
        Ok((Score::new(&positions, text.length), canary::record(&text.tokens, &positions, text.length)))
    }
}
