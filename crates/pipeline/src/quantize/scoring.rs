//! The final score of a calibrated run, and its canary.

use std::sync::Mutex;

use anyhow::Result;
use latentq_checkpoint::manifest::Canary;
use latentq_compute::{Device, Precision};
use latentq_model::{Model, Stream};

use super::workbench::Workbench;
use crate::forward::canary;
use crate::forward::compare::compare_finished;
use crate::forward::pass::run_batches;
use crate::{Events, Score};

/// The final score, whose source's side does not have to wait for the output.
pub struct Scoring<'a> {
    workbench: &'a Workbench<'a>,
    expected: Mutex<Option<Vec<Stream>>>,
}

impl<'a> Scoring<'a> {
    pub fn new(workbench: &'a Workbench<'a>) -> Self {
        Self { workbench, expected: Mutex::new(None) }
    }

    fn device(&self) -> Device {
        self.workbench.device.at(Precision::Exact)
    }

    fn run(&self, model: &Model, events: Events) -> Result<Vec<Stream>> {
        let text = &self.workbench.texts.held_out;
        run_batches([self.workbench.model, model], &self.device(), &text.tokens, text.length, events)
    }

    /// Takes the source's side now if the device has gaps for it, as calibration leaves on a GPU.
    pub fn start_early(&self) {
        let mut expected = self.expected.lock().expect("no panic while locked");
        // After a failure `finish` tries again, with the device to itself.
        *expected =
            self.workbench.device.is_gpu().then(|| self.run(self.workbench.model, Events::SILENT).ok()).flatten();
    }

    pub fn finish(&self, written: &Model, events: Events) -> Result<(Score, Vec<Canary>)> {
        let (source, text) = (self.workbench.model, &self.workbench.texts.held_out);
        let early = self.expected.lock().expect("no panic while locked").take();
        events.start("Scoring", source.stages() * (1 + usize::from(early.is_none())));
        let streams = [early.map_or_else(|| self.run(source, events), Ok)?, self.run(written, events)?];
        let positions = compare_finished([source, written], &self.device(), &streams)?;
        Ok((Score::new(&positions, text.length), canary::record(&text.tokens, &positions, text.length)))
    }
}
