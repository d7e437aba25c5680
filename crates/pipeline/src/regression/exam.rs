//! The tokens that both models are given.

use std::path::PathBuf;

use anyhow::Result;
use latentq_calibration::{CORPUS, Document, EVALUATION, Form};
use latentq_checkpoint::digest;
use latentq_compute::{Device, Precision};
use latentq_model::Model;
use latentq_text::{Source, Tokenizer, Windows};
use serde::{Deserialize, Serialize};

use super::Options;
use super::probes::Suite;
use crate::Events;
use crate::forward::text::{SAMPLE_LENGTH, evaluation_windows, spread_sample};

const DEFAULT_CONTEXT: usize = 4096;

#[derive(Serialize, Deserialize)]
pub struct Exam {
    /// The windows, end to end.
    pub tokens: Vec<u32>,
    pub length: usize,
    /// The text and the domain of each window.
    pub texts: Vec<String>,
    pub domains: Vec<String>,
    /// One long sequence.
    pub long: Vec<u32>,
    pub probes: Suite,
}

pub fn hash(tokens: &[u32]) -> String {
    digest(&tokens.iter().flat_map(|token| token.to_le_bytes()).collect::<Vec<_>>())
}

/// The first `wanted` tokens of the built-in documents that are `chosen`: held-out ones first, and round again.
pub fn built_in_text(tokenizer: &Tokenizer, wanted: usize, chosen: fn(&Document) -> bool) -> Result<Vec<u32>> {
    let mut tokens = Vec::new();
    for document in EVALUATION.iter().chain(CORPUS).filter(|document| chosen(document)) {
        if tokens.len() < wanted {
            tokens.extend(tokenizer.encode(&format!("{}\n", document.text))?);
        }
    }
    Ok(tokens.into_iter().cycle().take(wanted).collect())
}

/// Up to `wanted` tokens of the files, end to end.
fn running_text(tokenizer: &Tokenizer, files: &[PathBuf], wanted: usize) -> Result<Vec<u32>> {
    if files.is_empty() {
        return built_in_text(tokenizer, wanted, |document| document.form == Form::Plain);
    }
    let mut tokens = Vec::new();
    for file in files {
        if tokens.len() < wanted {
            tokens.extend(Windows::read(tokenizer, &[Source::File(file.clone())], wanted - tokens.len(), 1, 0)?.tokens);
        }
    }
    Ok(tokens)
}

impl Exam {
    pub fn set(source: &Model, tokenizer: &Tokenizer, options: &Options, events: Events) -> Result<Self> {
        let (material, seed) = (&options.material, options.compute.seed.unwrap_or(0));
        // The CPU's default amount on every device, or a report from a GPU could not be held to one from a CPU.
        let (cpu, amount) = (Device::cpu(Precision::Exact), [material.windows, material.length]);
        let Windows { length, tokens, origins } =
            evaluation_windows(source, &cpu, &material.text, amount, seed, events)?;
        let (texts, domains) = origins.into_iter().map(|origin| (origin.text, origin.domain)).unzip();

        let trained = source.inventory.checkpoint.config.text_model().optional_size("max_position_embeddings")?;
        let usual = trained.map_or(DEFAULT_CONTEXT, |trained| trained.clamp(2, DEFAULT_CONTEXT));
        let context = material.context.map_or(usual, |context| context as usize);
        let long = running_text(tokenizer, &material.text, context)?;
        let short = (long.len() < context).then(|| format!(", since the text has fewer than {context}"));
        events.note(format!("Long sequence: {} tokens{}", long.len(), short.unwrap_or_default()));
        let probes = match material.no_probes {
            true => Suite::default(),
            false => Suite::build(tokenizer, &material.probes, context, events)?,
        };
        Ok(Self { tokens, length, texts, domains, long, probes })
    }

    /// About `tokens` tokens in short sequences from all over the windows, and the length of those sequences.
    pub fn sample(&self, tokens: usize) -> (Vec<u32>, usize) {
        let length = self.length.min(SAMPLE_LENGTH);
        (spread_sample(self.tokens.chunks(self.length), length, tokens / length), length)
    }
}
