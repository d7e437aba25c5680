//! What one model makes of an exam, apart from its predictions.

use std::path::Path;

use anyhow::Result;
use latentq_checkpoint::digest;
use latentq_compute::Device;
use latentq_model::{Block, Model, Stream};
use latentq_report::Identity;
use latentq_text::{Tokenizer, has_tokenizer};
use serde::{Deserialize, Serialize};

use super::Named;
use super::context::{self, States};
use super::exam::{Exam, built_in_text, hash};
use super::probes::Outcome;
use super::trace::{self, Trace};
use super::weights::{self, UnitSketch};
use crate::Events;

#[derive(Serialize, Deserialize)]
pub struct Profile {
    pub identity: Identity,
    /// The hash of the model's blocks and shapes.
    blueprint: String,
    pub weights: Vec<UnitSketch>,
    pub traces: Vec<Trace>,
    pub states: Vec<States>,
    pub outcomes: Vec<Outcome>,
}

/// By what the tokenizer does, since other tools write the same one in other bytes.
fn tokenizer_fingerprint(model: &Model) -> Result<Option<String>> {
    const SAMPLE_TOKENS: usize = 16_384;
    let folder = &model.inventory.checkpoint.folder;
    if !has_tokenizer(folder) {
        return Ok(None);
    }
    let tokenizer = Tokenizer::open(folder)?;
    let vocabulary = tokenizer.decode(&(0..model.vocabulary() as u32).collect::<Vec<_>>())?;
    Ok(Some(digest((hash(&built_in_text(&tokenizer, SAMPLE_TOKENS, |_| true)?) + &vocabulary).as_bytes())))
}

fn identity(Named { name, model }: Named) -> Result<Identity> {
    let folder = Path::new(name).canonicalize().ok();
    let name = folder.as_deref().and_then(Path::file_name).map_or(name.into(), |last| last.display().to_string());
    Ok(Identity {
        name,
        family: model.inventory.family.into(),
        fingerprint: model.inventory.checkpoint.fingerprint(),
        tokenizer: tokenizer_fingerprint(model)?,
        bytes: model.inventory.checkpoint.bytes(),
        cache_bytes_per_token: model.cache_bytes_per_token() as u64,
        state_bytes_per_sequence: model.state_bytes_per_sequence() as u64,
    })
}

fn blueprint(model: &Model) -> String {
    let blocks = model.network.sublayers.iter().map(|sublayer| {
        let chosen = if let Block::Moe(moe) = &sublayer.block { moe.selection.per_token } else { 0 };
        format!("{} {} {chosen} {}\n", sublayer.layer, sublayer.block.kind(), sublayer.block.state_per_sequence())
    });
    let linears = model.inventory.units.iter().flat_map(|unit| unit.linears());
    let matrices = linears.flat_map(|linear| linear.parts_of(0..1).iter().map(|matrix| (linear.count, matrix)));
    let shapes = matrices.map(|(count, matrix)| format!("{count} {} {}\n", matrix.rows, matrix.columns));
    digest(blocks.chain(shapes).collect::<String>().as_bytes())
}

impl Profile {
    /// Also returns the long sequence, ready for the head.
    pub fn take(
        named: Named,
        device: &Device,
        exam: &Exam,
        phase: &'static str,
        events: Events,
    ) -> Result<(Self, Stream)> {
        let model = named.model;
        events.start(phase, model.inventory.units.len() + 3 * model.stages());
        let (weights, identity) = (weights::sketch(model, device, events)?, identity(named)?);
        let traces = trace::follow(model, device, exam, events)?;
        let outcomes = exam.probes.attempt(model, device, events)?;
        let (states, stream) = context::follow(model, device, &exam.long, events)?;
        Ok((Self { identity, blueprint: blueprint(model), weights, traces, states, outcomes }, stream))
    }

    /// Whether the two can be compared part by part.
    pub fn is_built_like(&self, other: &Self) -> bool {
        self.blueprint == other.blueprint
    }
}
