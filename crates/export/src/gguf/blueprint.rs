//! The tensors and keys of a model's GGUF file, derived from its blocks and not from its config's spelling.

use anyhow::{Context, Result, bail, ensure};
use latentq_checkpoint::gguf::{Entry, Function, Metadata, Order, Origin, Value};
use latentq_checkpoint::{Config, Matrix};
use latentq_codec::ggml::BlockType;
use latentq_model::blocks::{Norm, Reader};
use latentq_model::{Block, Linear, Model, Sublayer, Vector};

use super::architecture::Architecture;
use crate::Scheme;

/// A matrix, or one projection of all of a layer's experts, which has one type in the file.
pub struct Slot<'a> {
    /// Its matrices.
    pub matrices: Vec<&'a Matrix>,
    /// Whether llama.cpp wants it in F32, as it does routers.
    pub is_exact: bool,
    /// Whether llama.cpp's graph multiplies it by a global scale.
    pub(super) takes_scale: bool,
    /// Their types are yet to be chosen.
    pub(super) tensors: Vec<Entry>,
}

impl Slot<'_> {
    /// The name of its first tensor.
    pub fn name(&self) -> &str {
        &self.tensors[0].name
    }

    /// Why it cannot have this type, if it cannot.
    pub fn objection(&self, kind: BlockType) -> Option<&'static str> {
        if self.is_exact && kind != BlockType::F32 {
            Some("routers are kept in F32")
        } else if !self.tensors.iter().all(|tensor| tensor.origin.whole_block().is_multiple_of(kind.block().0)) {
            Some("its rows, in llama.cpp's order, are not whole blocks")
        } else {
            (kind == BlockType::Nvfp4 && !self.takes_scale).then_some("llama.cpp would not apply its global scale")
        }
    }

    /// Takes only these rows, in this order.
    pub(super) fn rows(&mut self, rows: Order) -> &mut Self {
        self.tensors[0].origin.rows = rows;
        self
    }
}

/// A tensor that is always F32.
pub(super) struct Small<'a> {
    pub entry: Entry,
    /// Its values are the product of these, after the origin's function. With none, they are `values`.
    pub factors: Vec<&'a Vector>,
    pub values: Vec<f32>,
}

/// All of a GGUF file but its tokenizer, its matrices' types and its data.
pub struct Blueprint<'a> {
    /// Every matrix, in the order of the forward pass.
    pub slots: Vec<Slot<'a>>,
    pub(super) model: &'a Model,
    pub(super) architecture: Architecture,
    pub(super) smalls: Vec<Small<'a>>,
    pub(super) keys: Metadata,
    /// Comes before the names of the tensors being added.
    pub(super) prefix: String,
}

impl<'a> Blueprint<'a> {
    /// Fails if llama.cpp would compute anything else than this model.
    pub fn new(model: &'a Model) -> Result<Self> {
        Self::build(model)
            .with_context(|| format!("llama.cpp cannot run {}", model.inventory.checkpoint.folder.display()))
    }

    pub(super) fn build(model: &'a Model) -> Result<Self> {
        if let Some(variation) = model.variation() {
            bail!("it does not implement {variation}");
        }
        let architecture = Architecture::of(model).context("it has this family only with experts")?;
        let (slots, smalls, keys, prefix) = Default::default();
        let (mut this, network) = (Self { model, architecture, slots, smalls, keys, prefix }, &model.network);
        this.keys.insert("general.architecture".into(), architecture.to_string().into());
        this.set("block_count", model.layers())?;
        this.set("context_length", this.context_length()?)?;
        this.set("embedding_length", model.width())?;
        this.set("vocab_size", model.vocabulary())?;
        this.set("attention.layer_norm_rms_epsilon", network.output.norm.epsilon)?;
        if architecture.is_nemotron() {
            this.set("attention.layer_norm_epsilon", network.output.norm.epsilon)?;
        }
        if architecture == Architecture::GraniteMoe {
            this.set("embedding_scale", network.multipliers.embedding)?;
            this.set("residual_scale", network.multipliers.branch)?;
            this.set("logit_scale", this.config().positive("logits_scaling")?.unwrap_or(1.0))?;
        }

        this.linear("token_embd", &network.embedding).takes_scale = false;
        let layers: Vec<_> = network.sublayers.chunk_by(|a, b| a.layer == b.layer).collect();
        for (index, layer) in layers.iter().enumerate() {
            this.prefix = format!("blk.{index}.");
            layer.iter().enumerate().try_for_each(|(place, sublayer)| this.sublayer(sublayer, place == 0))?;
        }
        this.prefix.clear();
        this.reader(&network.output, "output_norm", "output");
        if network.head.id != network.embedding.id {
            this.linear("output", &network.head).takes_scale = false;
        } else {
            ensure!(!architecture.is_kimi(), "it needs a head that is not tied to the embeddings");
        }
        this.mixer_schedule(&layers)?;
        this.feed_forward_schedule(&layers)?;
        Ok(this)
    }

    pub(super) fn config(&self) -> Config<'a> {
        self.model.inventory.checkpoint.config.text_model()
    }

    fn context_length(&self) -> Result<u32> {
        const KEY: &str = "max_position_embeddings|model_max_length";
        let length = self.config().value(KEY).and_then(|length| u32::try_from(length.as_u64()?).ok());
        length.filter(|&length| length > 0).ok_or_else(|| self.config().error(KEY, "it needs the longest context"))
    }

    fn sublayer(&mut self, sublayer: &'a Sublayer, is_first: bool) -> Result<()> {
        match is_first {
            true => self.reader(&sublayer.reader, "attn_norm", "attn"),
            false if self.architecture.has_delta_net() => self.reader(&sublayer.reader, "post_attention_norm", "ffn"),
            false => self.reader(&sublayer.reader, "ffn_norm", "ffn"),
        }
        match &sublayer.block {
            Block::Attention(block) => self.attention(block),
            Block::LatentAttention(block) => self.latent_attention(block),
            Block::Delta(block) => self.delta(block),
            Block::Mamba(block) => self.mamba(block),
            Block::Mlp(bank) => self.bank(bank, ""),
            Block::Moe(moe) => self.moe(moe),
        }
    }

    fn reader(&mut self, reader: &'a Reader, norm: &str, side: &str) {
        self.norm(norm, &reader.norm);
        if let Some((norm, projection)) = &reader.depth_query {
            let function = Function::Times(projection.tensor.name().into());
            let small = self.small(&format!("{side}_res_score.weight"), &norm.weight, function);
            small.factors.push(projection);
        }
    }

    /// Sets a key of the architecture, which all layers that set it must agree on.
    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) -> Result<()> {
        let value = value.into();
        let earlier = self.keys.insert(format!("{}.{key}", self.architecture), value.clone());
        ensure!(earlier.is_none_or(|earlier| earlier == value), "it has one `{key}`, and the layers differ in that");
        Ok(())
    }

    fn entry(&self, name: &str, shape: Vec<usize>, origin: Origin) -> Entry {
        Entry { name: format!("{}{name}", self.prefix), kind: BlockType::F32, shape, origin }
    }

    pub(super) fn small(&mut self, name: &str, vector: &'a Vector, function: Function) -> &mut Small<'a> {
        let spec = &vector.tensor.spec;
        let small = Some((spec.dtype, function));
        let origin = Origin { source: spec.name.clone(), shape: spec.shape.clone(), small, ..Origin::default() };
        let entry = self.entry(name, spec.shape.clone(), origin);
        self.smalls.push_mut(Small { entry, factors: vec![vector], values: Vec::new() })
    }

    pub(super) fn norm(&mut self, name: &str, norm: &'a Norm) -> &mut Small<'a> {
        let function = if norm.offset == 0.0 { Function::Same } else { Function::PlusOne };
        self.small(&format!("{name}.weight"), &norm.weight, function)
    }

    /// Adds a tensor that the source does not have, once, under its full name.
    pub(super) fn constant(&mut self, name: &str, values: Vec<f32>) {
        if self.smalls.iter().all(|small| small.entry.name != name) {
            self.smalls.push(Small::constant(name, values));
        }
    }

    /// The tensor that a whole matrix would be.
    pub(super) fn tensor_of(&self, name: &str, matrix: &Matrix) -> Entry {
        let shape = vec![matrix.rows, matrix.columns];
        let origin = Origin { source: matrix.module.clone(), shape: shape.clone(), ..Origin::default() };
        self.entry(&format!("{name}.weight"), shape, origin)
    }

    pub(super) fn matrix(&mut self, name: &str, matrix: &'a Matrix) -> &mut Slot<'a> {
        let (tensors, takes_scale) = (vec![self.tensor_of(name, matrix)], !self.architecture.is_kimi());
        self.slots.push_mut(Slot { matrices: vec![matrix], is_exact: false, takes_scale, tensors })
    }

    pub(super) fn linear(&mut self, name: &str, linear: &'a Linear) -> &mut Slot<'a> {
        self.matrix(name, &linear.parts()[0])
    }

    /// What users should know of a file that llama.cpp loads.
    pub(super) fn caveat(&self) -> Option<&'static str> {
        let has_nvfp4 = self.slots.iter().any(|slot| Scheme::of(slot.matrices[0]).is_some_and(Scheme::is_nvfp4));
        let caveat = match self.architecture {
            Architecture::KimiK3 => "it needs a build newer than b9222, which does not have Kimi K3",
            architecture if has_nvfp4 && architecture.once_ignored_scales() => {
                "this family's NVFP4 needs a build newer than b9222, which stops with `wrong number of tensors`; \
                 MXFP4 and INT4 load there too"
            }
            _ => return None,
        };
        Some(caveat)
    }
}
