//! Where a runtime's time and memory went.

use std::borrow::Borrow;
use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use anyhow::Result;
use latentq_checkpoint::Matrix;
use latentq_model::{Block, Cache, Model, Role, Unit};
use serde::Serialize;

use crate::decoder::Pass;
use crate::{Completion, Decoder, Runtime};

/// Times in seconds.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Latency {
    /// How many there were.
    pub count: usize,
    /// Their median.
    pub median: f64,
    /// The longest.
    pub max: f64,
}

/// The steps that were taken with one size of batch.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct DecodeRate {
    /// Sequences in each.
    pub batch: usize,
    /// Their times.
    pub step_seconds: Latency,
    /// Over all sequences.
    pub tokens_per_second: f64,
    /// The bytes of weights that a step needs on average, if routes were counted.
    pub weight_bytes_per_step: Option<u64>,
    /// The routed experts' part of that.
    pub expert_bytes_per_step: Option<u64>,
}

/// One sequence's cache.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Footprint {
    /// Its length.
    pub tokens: usize,
    /// Recurrent layers' states.
    pub fixed_bytes: u64,
    /// Attention layers' keys and values.
    pub growing_bytes: u64,
}

/// Where one layer's tokens went.
#[derive(Clone, Debug, Serialize)]
pub struct ExpertLoad {
    /// The layer.
    pub layer: usize,
    /// Experts that got none.
    pub idle: usize,
    /// The busiest expert's tokens, over the mean.
    pub peak_over_mean: f64,
    /// Each expert's tokens.
    pub tokens: Vec<u64>,
}

/// What a runtime measured.
#[derive(Clone, Debug, Serialize)]
pub struct Stats {
    /// From a prompt's joining the batch to its first token.
    pub first_token_seconds: Latency,
    /// One chunk of a prompt.
    pub prefill_chunk_seconds: Latency,
    /// Prompt tokens that were computed, for each second of that.
    pub prefill_tokens_per_second: f64,
    /// Tokens in all prompts.
    pub prompt_tokens: usize,
    /// The share of them that came from snapshots.
    pub prefix_hit_rate: f64,
    /// By the size of the batch.
    pub decode: Vec<DecodeRate>,
    /// By the length at which sequences ended.
    pub memory: Vec<Footprint>,
    /// For each layer, if routes were counted.
    pub experts: Vec<ExpertLoad>,
}

#[derive(Default)]
struct Steps {
    seconds: Vec<f64>,
    expert_bytes: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Recorder {
    first_tokens: Vec<f64>,
    chunks: Vec<f64>,
    computed: usize,
    reused: usize,
    steps: BTreeMap<usize, Steps>,
    footprints: BTreeMap<usize, Footprint>,
    loads: BTreeMap<usize, Vec<u64>>,
}

fn bytes_of<'a>(matrices: impl IntoIterator<Item = &'a Matrix>) -> u64 {
    matrices.into_iter().map(Matrix::bytes).sum()
}

impl Latency {
    fn of(seconds: &[f64]) -> Self {
        let mut sorted = seconds.to_vec();
        sorted.sort_by(f64::total_cmp);
        sorted.last().map_or_else(Self::default, |&max| Self {
            count: sorted.len(),
            median: sorted[sorted.len() / 2],
            max,
        })
    }
}

impl Recorder {
    /// Counts a pass's routes, and gives the bytes of the experts that it used.
    fn count_routes(&mut self, decoder: &Decoder<impl Borrow<Model> + Sync>, pass: &Pass) -> Result<u64> {
        let mut bytes = 0;
        for (stage, routing) in &pass.routings {
            let sublayer = decoder.model().sublayer(*stage).expect("only sublayers route");
            let Block::Moe(moe) = &sublayer.block else { unreachable!("only a mixture routes") };
            let (chosen, bank) = (decoder.device().routes(routing)?.experts, &moe.experts);
            let loads = self.loads.entry(sublayer.layer).or_insert_with(|| vec![0; bank.input.count]);
            chosen.iter().for_each(|&expert| loads[expert as usize] += 1);
            let each = bytes_of(bank.input.parts_of(0..1)) + bytes_of(bank.output.parts_of(0..1));
            bytes += each * HashSet::<_>::from_iter(chosen).len() as u64;
        }
        Ok(bytes)
    }

    pub fn add_chunk(
        &mut self,
        decoder: &Decoder<impl Borrow<Model> + Sync>,
        tokens: usize,
        time: Duration,
        counted: Option<&Pass>,
    ) -> Result<()> {
        self.computed += tokens;
        self.chunks.push(time.as_secs_f64());
        counted.map_or(Ok(()), |pass| self.count_routes(decoder, pass).map(drop))
    }

    pub fn add_step(
        &mut self,
        decoder: &Decoder<impl Borrow<Model> + Sync>,
        batch: usize,
        time: Duration,
        counted: Option<&Pass>,
    ) -> Result<()> {
        let bytes = counted.map(|pass| self.count_routes(decoder, pass)).transpose()?;
        let steps = self.steps.entry(batch).or_default();
        steps.seconds.push(time.as_secs_f64());
        steps.expert_bytes = bytes.map(|bytes| bytes + steps.expert_bytes.unwrap_or(0));
        Ok(())
    }

    pub fn add_prompt(&mut self, completion: &Completion, time: Duration) {
        self.reused += completion.reused_tokens;
        self.first_tokens.push(time.as_secs_f64());
    }

    pub fn add_footprint(&mut self, cache: &Cache) {
        let (tokens, bytes) = (cache.tokens(), cache.bytes());
        self.footprints.insert(tokens, Footprint { tokens, fixed_bytes: bytes.fixed, growing_bytes: bytes.growing });
    }
}

impl<M: Borrow<Model> + Sync> Runtime<M> {
    /// What was measured since the last call.
    pub fn take_stats(&mut self) -> Stats {
        let (recorder, model) = (std::mem::take(&mut self.recorder), self.decoder.model());
        let is_routed = |unit: &Unit| {
            unit.role == Role::Experts
                && matches!(model.sublayer(unit.stage).map(|one| &one.block), Some(Block::Moe(_)))
        };
        let always_read = model.inventory.units.iter().filter(|unit| unit.layer.is_some() && !is_routed(unit));
        let shared_bytes = bytes_of(always_read.flat_map(|unit| unit.matrices()).chain(model.network.head.parts()));
        let rate = |(batch, Steps { seconds, expert_bytes }): (usize, Steps)| {
            let expert_bytes_per_step = expert_bytes.map(|bytes| bytes / seconds.len() as u64);
            DecodeRate {
                batch,
                step_seconds: Latency::of(&seconds),
                tokens_per_second: (batch * seconds.len()) as f64 / seconds.iter().sum::<f64>(),
                weight_bytes_per_step: expert_bytes_per_step.map(|bytes| bytes + shared_bytes),
                expert_bytes_per_step,
            }
        };
        let load = |(layer, tokens): (usize, Vec<u64>)| ExpertLoad {
            layer,
            idle: tokens.iter().filter(|&&count| count == 0).count(),
            peak_over_mean: (tokens.iter().max().unwrap_or(&0) * tokens.len() as u64) as f64
                / tokens.iter().sum::<u64>() as f64,
            tokens,
        };
        let prompt_tokens = recorder.computed + recorder.reused;
        Stats {
            first_token_seconds: Latency::of(&recorder.first_tokens),
            prefill_chunk_seconds: Latency::of(&recorder.chunks),
            prefill_tokens_per_second: recorder.computed as f64
                / recorder.chunks.iter().sum::<f64>().max(f64::MIN_POSITIVE),
            prompt_tokens,
            prefix_hit_rate: recorder.reused as f64 / prompt_tokens.max(1) as f64,
            decode: recorder.steps.into_iter().map(rate).collect(),
            memory: recorder.footprints.into_values().collect(),
            experts: recorder.loads.into_iter().map(load).collect(),
        }
    }
}
