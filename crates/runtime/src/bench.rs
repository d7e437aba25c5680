//! Measures a runtime on prompts of chosen sizes.

use std::borrow::Borrow;

use anyhow::{Result, ensure};
use latentq_calibration::CORPUS;
use latentq_model::Model;
use latentq_text::{Source, Windows};
use serde::Serialize;

use crate::{Prompt, Runtime, Settings, Stats};

/// Prompts are cut from this many windows of 256 tokens, which repeat as needed.
const WINDOWS: usize = 128;
const MAX_CONTEXT: usize = 1 << 22;

/// Prompts that are run together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Workload {
    /// How many there are. They share their first half, as they would a system prompt.
    pub batch: usize,
    /// Tokens in each.
    pub context: usize,
    /// Steps of decoding after them.
    pub steps: usize,
}

/// A workload, and how it went.
#[derive(Clone, Debug, Serialize)]
pub struct Measurement {
    /// What was run.
    #[serde(flatten)]
    pub workload: Workload,
    /// What it took.
    #[serde(flatten)]
    pub stats: Stats,
}

impl Workload {
    /// Refuses sizes that cannot be run.
    pub fn check(self) -> Result<()> {
        ensure!((1..=MAX_CONTEXT).contains(&self.context), "--context must be from 1 to {MAX_CONTEXT}");
        ensure!((1..=MAX_CONTEXT).contains(&self.steps), "--tokens must be from 1 to {MAX_CONTEXT}");
        self.settings().check()
    }

    fn settings(self) -> Settings {
        let (max_tokens, batch, cache_bytes) = (self.steps + 1, self.batch, Some(u64::MAX));
        Settings { max_tokens, batch, cache_bytes, ignore_end: true, counts_routes: true, ..Settings::default() }
    }
}

impl<M: Borrow<Model> + Sync> Runtime<M> {
    /// Runs a workload on the built-in text, so that tokens are routed as real ones are, after a short warm-up.
    pub fn measure(&mut self, workload: Workload) -> Result<Measurement> {
        workload.check()?;
        let text = Windows::read(&self.tokenizer, &[Source::BuiltIn(CORPUS)], WINDOWS, 256, 0)?.tokens;
        let prompts = |context: usize| -> Vec<Prompt> {
            let part = |start: usize, length: usize| text.iter().cycle().skip(start).take(length).copied();
            let own = |index: usize| part(context / 2 + index * text.len() / workload.batch, context - context / 2);
            (0..workload.batch).map(|index| Vec::from_iter(part(0, context / 2).chain(own(index))).into()).collect()
        };
        // A GPU compiles kernels and grows its pool of memory on first use.
        let warm_up = if self.decoder.device().is_gpu() { workload.context.min(2 * self.decoder.chunk) } else { 2 };
        self.generate(&prompts(warm_up), &Settings { max_tokens: 3, ..workload.settings() })?;
        self.take_stats();
        self.decoder.device().timings();
        self.generate(&prompts(workload.context), &workload.settings())?;
        Ok(Measurement { workload, stats: self.take_stats() })
    }
}
