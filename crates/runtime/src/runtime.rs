//! A model that was checked, with its tokenizer.

use std::borrow::Borrow;
use std::path::Path;

use anyhow::{Context, Result, bail};
use latentq_checkpoint::manifest::Manifest;
use latentq_checkpoint::{Checkpoint, ConfigFile};
use latentq_compute::Device;
use latentq_model::Model;
use latentq_text::Tokenizer;
use serde_json::Value;

use crate::Decoder;
use crate::prefixes::Prefixes;
use crate::stats::Recorder;

const GENERATION_CONFIG: &str = "generation_config.json";

/// Opens a folder or a GGUF file, and refuses it if its structure or a hash is off.
///
/// Only latentq's outputs have hashes. The flag says whether there were any.
pub fn open_checked(path: &Path) -> Result<(Model, bool)> {
    let checkpoint = Checkpoint::open(path)?;
    let manifest = path.join(Manifest::NAME).exists().then(|| Manifest::read(path)).transpose()?;
    let problems = checkpoint.hash_problems(manifest.as_ref().map(|manifest| &manifest.hashes));
    if let Some([first, others @ ..]) = problems.as_deref() {
        let more = if others.is_empty() { String::new() } else { format!(" ({} more problems)", others.len()) };
        bail!("{} is damaged: {first}{more}", path.display());
    }
    Ok((Model::describe(checkpoint)?, problems.is_some()))
}

/// The ids that the config or the generation config names as ends of text.
fn configured_ends(checkpoint: &Checkpoint) -> Result<Vec<u32>> {
    let path = checkpoint.folder.join(GENERATION_CONFIG);
    let in_gguf = checkpoint.gguf().and_then(|file| file.side_files().find(|(name, _)| *name == GENERATION_CONFIG));
    let generation = match in_gguf {
        Some((_, text)) => Some(ConfigFile::parse(text, &path)?),
        None => path.is_file().then(|| ConfigFile::read(&path)).transpose()?,
    };
    let configs = [checkpoint.config.root(), checkpoint.config.text_model()].into_iter();
    let values =
        configs.chain(generation.iter().map(ConfigFile::root)).filter_map(|config| config.value("eos_token_id"));
    let ids = values.flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    Ok(ids.filter_map(Value::as_u64).filter_map(|id| id.try_into().ok()).collect())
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
        let ends = configured_ends(checkpoint)?.into_iter().chain(tokenizer.end_token()?).collect();
        let prefixes = Prefixes::new(device.working_memory() / 4);
        let decoder = Decoder::new(model, device).with_context(|| format!("cannot load {}", path.display()))?;
        Ok(Self { decoder, tokenizer, ends, prefixes, recorder: Recorder::default() })
    }
}
