//! A model that was checked, with its tokenizer.

use std::borrow::Borrow;
use std::path::Path;

use anyhow::{Context, Result};
use latentq_checkpoint::Checkpoint;
use latentq_compute::Device;
use latentq_model::Model;
use latentq_text::Tokenizer;

use crate::Decoder;
use crate::prefixes::Prefixes;
use crate::stats::Recorder;

/// Opens a folder or a GGUF file, and refuses it if its structure or a hash is off.
///
/// Only latentq's outputs have hashes. The flag says whether there were any.
pub fn open_checked(path: &Path) -> Result<(Model, bool)> {
    let checkpoint = Checkpoint::open(path)?;
    let has_hashes = checkpoint.verify()?;
    Ok((Model::describe(checkpoint)?, has_hashes))
}

/// Generates text from a model.
pub struct Runtime<M = Model> {
    /// Tokens to logits.
    pub decoder: Decoder<M>,
    /// Text to tokens and back.
    pub tokenizer: Tokenizer,
    /// The tokens with which the model ends a text.
    pub ends: Vec<u32>,
    pub(crate) prefixes: Prefixes,
    pub(crate) recorder: Recorder,
}

impl Runtime {
    /// Checks a folder or a GGUF file as [`open_checked`] does, and loads it.
    pub fn open(path: &Path, device: Device) -> Result<Self> {
        Self::new(open_checked(path)?.0, device)
    }
}

impl<M: Borrow<Model> + Sync> Runtime<M> {
    /// Loads a model as it is.
    pub fn new(model: M, device: Device) -> Result<Self> {
        let checkpoint = &model.borrow().inventory.checkpoint;
        let (path, tokenizer) = (checkpoint.folder.clone(), Tokenizer::open(&checkpoint.folder)?);
        let ends = checkpoint.token_ids("eos")?.into_iter().chain(tokenizer.end_token()?).collect();
        let prefixes = Prefixes::new(device.working_memory() / 4);
        let decoder = Decoder::new(model, device).with_context(|| format!("cannot load {}", path.display()))?;
        Ok(Self { decoder, tokenizer, ends, prefixes, recorder: Recorder::default() })
    }
}
