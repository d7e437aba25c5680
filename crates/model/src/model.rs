//! A model as a list of sublayers.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Error, Result, anyhow, bail, ensure};
use latentq_checkpoint::{Checkpoint, Matrix};

use crate::blocks::{Attention, Bank, Delta, LatentAttention, Mamba, Moe, Reader};
use crate::scope::{Ledger, Scope};
use crate::{Inventory, Linear, Role, Vector, families};

/// What a sublayer computes.
pub enum Block {
    /// Full attention.
    Attention(Attention),
    /// Full attention over a compressed cache.
    LatentAttention(LatentAttention),
    /// The gated delta rule.
    Delta(Delta),
    /// Mamba-2.
    Mamba(Mamba),
    /// One MLP.
    Mlp(Bank),
    /// A mixture of experts.
    Moe(Box<Moe>),
}

impl Block {
    /// Its name in reports.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Attention(_) => "attention",
            Self::LatentAttention(_) => "latent-attention",
            Self::Delta(_) => "delta-rule",
            Self::Mamba(_) => "mamba-2",
            Self::Mlp(_) => "mlp",
            Self::Moe(moe) if moe.latent.is_some() => "latent-moe",
            Self::Moe(_) => "moe",
        }
    }

    /// The numbers that an engine caches for each token.
    fn cached_per_token(&self) -> usize {
        match self {
            Self::Attention(block) => 2 * block.key_heads * block.head_width,
            Self::LatentAttention(block) => block.expand.inputs() + block.shared_key_width,
            _ => 0,
        }
    }

    /// The numbers in a sequence's fixed state: the recurrence's, and the convolution's last inputs.
    pub fn state_per_sequence(&self) -> usize {
        match self {
            Self::Delta(block) => block.heads * block.key_width * block.value_width + block.convolution.remembered(),
            Self::Mamba(block) => block.heads * block.head_width * block.state_width + block.convolution.remembered(),
            _ => 0,
        }
    }
}

/// One branch off the residual stream.
pub struct Sublayer {
    /// The layer that it is part of.
    pub layer: usize,
    /// How it reads the stream.
    pub reader: Reader,
    /// Under attention residuals: whether the running sum is frozen here and starts again from this branch.
    pub opens_block: bool,
    /// What it computes.
    pub block: Block,
    /// A learned factor on each channel of the result.
    pub output_scale: Option<Vector>,
}

/// Constant factors, which most families leave at one.
#[derive(Clone, Copy)]
pub struct Multipliers {
    /// On embeddings.
    pub embedding: f32,
    /// On every branch.
    pub branch: f32,
    /// On logits.
    pub logits: f32,
}

/// The part of a model that its family describes.
pub struct Network {
    /// The token embeddings, a row for each.
    pub embedding: Linear,
    /// The sublayers, in order.
    pub sublayers: Vec<Sublayer>,
    /// How the head reads the stream.
    pub output: Reader,
    /// The output projection.
    pub head: Linear,
    /// Constant factors.
    pub multipliers: Multipliers,
}

/// A checkpoint that can be run. Opening one reads headers only.
pub struct Model {
    /// Its tensors and their roles.
    pub inventory: Inventory,
    /// Its blocks.
    pub network: Network,
}

impl Model {
    /// Opens a folder of a known family, or a GGUF file that latentq wrote.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::describe(Checkpoint::open(folder)?)
    }

    /// Whether a checkpoint's family is known.
    pub fn knows(checkpoint: &Checkpoint) -> bool {
        families::find(checkpoint).is_ok()
    }

    /// Checks a checkpoint against its family.
    pub fn describe(checkpoint: Checkpoint) -> Result<Self> {
        let (ledger, config) = (Ledger::default(), checkpoint.config.text_model());
        let (family, describe) = families::find(&checkpoint)?;
        families::refuse_unimplemented(&config)?;
        let network = describe(&config, &Scope::root(&checkpoint, &ledger))?;
        let inventory =
            Inventory { family, units: ledger.units.into_inner(), roles: ledger.roles.into_inner(), checkpoint };
        let model = Self { inventory, network };
        model.refuse_unused_tensors()?;
        Ok(model)
    }

    /// A tensor beside a module's weights, or a layer past the last, means maths that would be left out.
    fn refuse_unused_tensors(&self) -> Result<()> {
        let Inventory { checkpoint, family, units, .. } = &self.inventory;
        let (used, unused): (Vec<_>, Vec<_>) =
            checkpoint.tensors().partition(|tensor| self.inventory.role_of(tensor) != Role::Other);
        let suspects: HashSet<_> = unused.iter().filter_map(|tensor| Some(tensor.name().rsplit_once('.')?.0)).collect();
        let weights = used
            .iter()
            .filter_map(|tensor| tensor.name().rsplit_once('.'))
            .filter(|(_, last)| last.starts_with("weight"));
        if let Some((module, _)) = weights.into_iter().find(|(module, _)| suspects.contains(module)) {
            let extra =
                unused.iter().find(|tensor| tensor.name().rsplit_once('.').is_some_and(|(parent, _)| parent == module));
            bail!(
                "{} changes what `{module}` computes, which is not implemented for {family}",
                extra.expect("a suspect's tensor")
            );
        }
        let layers = units.iter().find_map(|unit| unit.name.split_once(".layers.")).map(|(prefix, _)| prefix);
        let draft_layers = checkpoint.config.text_model().count("num_nextn_predict_layers")?.unwrap_or(0);
        let next = format!("{}.layers.{}.", layers.unwrap_or_default(), self.layers() + draft_layers);
        if let Some(extra) = unused.iter().find(|tensor| tensor.name().starts_with(&next)) {
            bail!(
                "{extra} is past the {} layers that config.json gives; check that both come from one model",
                self.layers()
            );
        }
        Ok(())
    }

    /// What it adds to its family as engines implement that, if anything.
    pub fn variation(&self) -> Option<&'static str> {
        self.network.sublayers.iter().find_map(|sublayer| match &sublayer.block {
            _ if sublayer.output_scale.is_some() => Some("a learned scale on attention's output"),
            Block::Attention(block) if block.value_residual.is_some() => Some("value residuals"),
            Block::Moe(moe) if moe.experts.basis.is_some() => Some("experts that are built from shared bases"),
            _ => None,
        })
    }

    fn embedding(&self) -> &Matrix {
        &self.network.embedding.parts()[0]
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.embedding().rows
    }

    /// The width of the residual stream.
    pub fn width(&self) -> usize {
        self.embedding().columns
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.network.sublayers.last().map_or(0, |last| last.layer + 1)
    }

    /// The steps of a forward pass: the embedding, each sublayer, and the reading for the head.
    pub fn stages(&self) -> usize {
        self.network.sublayers.len() + 2
    }

    /// The sublayer that a stage runs, unless it is the first or the last.
    pub fn sublayer(&self, stage: usize) -> Option<&Sublayer> {
        self.network.sublayers.get(stage.checked_sub(1)?)
    }

    /// What a 16-bit cache grows by with each token.
    pub fn cache_bytes_per_token(&self) -> usize {
        self.network.sublayers.iter().map(|sublayer| sublayer.block.cached_per_token() * size_of::<u16>()).sum()
    }

    /// A sequence's fixed recurrent state, in F32.
    pub fn state_bytes_per_sequence(&self) -> usize {
        self.network.sublayers.iter().map(|sublayer| sublayer.block.state_per_sequence() * size_of::<f32>()).sum()
    }

    /// The error for logits that are not finite.
    pub fn overflow(&self) -> Error {
        anyhow!("{} gives NaN or infinite logits; its weights overflow", self.inventory.checkpoint.folder.display())
    }

    /// Fails unless its logits can be laid beside those of a source with this many tokens.
    pub fn check_vocabulary(&self, source: &Path, vocabulary: usize) -> Result<()> {
        let (source, candidate, own) =
            (source.display(), self.inventory.checkpoint.folder.display(), self.vocabulary());
        ensure!(
            vocabulary == own,
            "{source} has {vocabulary} tokens and {candidate} has {own}; compare a model with its own source"
        );
        Ok(())
    }

    /// The weights that one token is multiplied by.
    pub fn active_weights(&self) -> usize {
        let active = |unit: &crate::Unit| match (unit.role, self.sublayer(unit.stage).map(|sublayer| &sublayer.block)) {
            (Role::Experts, Some(Block::Moe(moe))) => unit.size() / moe.experts.input.count * moe.selection.per_token,
            (Role::Embedding | Role::Head, _) => 0,
            _ => unit.size(),
        };
        self.inventory.units.iter().map(active).sum::<usize>() + self.network.head.size()
    }

    /// The most numbers that one token has in flight within a sublayer, roughly.
    pub fn widest_activation(&self) -> usize {
        let width = |unit: &crate::Unit| {
            let copies = if let Some(Block::Moe(moe)) = self.sublayer(unit.stage).map(|sublayer| &sublayer.block) {
                moe.selection.per_token
            } else {
                1
            };
            unit.linears().iter().map(|linear| linear.inputs() + linear.outputs()).sum::<usize>()
                * if unit.role == Role::Experts { copies } else { 3 }
        };
        self.inventory.units.iter().filter(|unit| unit.layer.is_some()).map(width).max().unwrap_or(1)
    }
}
