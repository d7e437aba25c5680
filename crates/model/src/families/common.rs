//! What most families spell alike.

use anyhow::{Result, ensure};
use latentq_checkpoint::Config;
use latentq_compute::{Activation, Selection};

use crate::blocks::{Attention, Reader, Rope, ValueResidual};
use crate::model::{Multipliers, Network};
use crate::scope::{GATED, NormStyle, Scope};
use crate::{Block, Body, Linear, Role, Sublayer};

/// A network under construction.
pub struct Builder<'a> {
    pub config: &'a Config<'a>,
    /// The scope of the embeddings and the layers.
    pub base: Scope<'a>,
    pub width: usize,
    pub style: NormStyle,
    pub multipliers: Multipliers,
    /// The scope of the head, and whether the head is the embeddings.
    outer: Scope<'a>,
    tied: bool,
    embedding: Linear,
    sublayers: Vec<Sublayer>,
}

/// How a family's attention differs from the plainest.
#[derive(Clone, Default)]
pub struct AttentionStyle {
    /// The share of a head that rotates, unless the config gives another; none for no rotation.
    pub rotary_share: Option<f32>,
    pub head_norms: bool,
    pub gated: bool,
    pub scale: Option<f32>,
}

impl<'a> Builder<'a> {
    /// Starts with the embeddings, which are the module `embedding` under one of `prefixes`.
    pub fn new(
        config: &'a Config<'a>,
        root: &Scope<'a>,
        prefixes: &[&str],
        embedding: &str,
        style: NormStyle,
    ) -> Result<Self> {
        let (base, width) = (root.among(prefixes, embedding), config.size("hidden_size")?);
        let outer =
            if root.at("language_model").has_matrix("lm_head") { root.at("language_model") } else { root.clone() };
        let tie = root.checkpoint.config.root().flag("tie_word_embeddings")?.or(config.flag("tie_word_embeddings")?);
        let tied = tie == Some(true) && !outer.has_matrix("lm_head");
        let table = Linear::new(1, vec![base.matrix(embedding, [config.size("vocab_size")?, width])?]);
        let pinned = (tie == Some(true)).then_some("engines share it with the head");
        base.unit(embedding, Role::Embedding, Body::Linear(table.clone()), pinned);
        base.ledger.stage.set(1);
        let multipliers = Multipliers { embedding: 1.0, branch: 1.0, logits: 1.0 };
        Ok(Self { config, base, width, style, multipliers, outer, tied, embedding: table, sublayers: Vec::new() })
    }

    /// The same under the most common names.
    pub fn usual(config: &'a Config<'a>, root: &Scope<'a>, norm_offset: f32) -> Result<Self> {
        let style = NormStyle { epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6), offset: norm_offset };
        Self::new(config, root, &["model", "model.language_model", "language_model.model"], "embed_tokens", style)
    }

    pub fn reader(&self, scope: &Scope, norm: &str) -> Result<Reader> {
        Ok(scope.norm(norm, self.width, self.style)?.into())
    }

    /// Adds the block whose weights were named last.
    pub fn push(&mut self, layer: &Scope, reader: Reader, block: Block) -> Result<&mut Sublayer> {
        let scaled = matches!(block, Block::Attention(_) | Block::LatentAttention(_))
            && self.config.flag("attention_layer_scale")? == Some(true);
        let output_scale = scaled.then(|| layer.small("self_attn_layer_scale.scale", &[self.width])).transpose()?;
        layer.ledger.stage.set(self.sublayers.len() + 2);
        Ok(self.sublayers.push_mut(Sublayer {
            layer: layer.layer.expect("a layer's scope"),
            reader,
            opens_block: false,
            block,
            output_scale,
        }))
    }

    /// Pre-norm layers, each a mixer and then a feed-forward block.
    pub fn pre_norm_layers(
        mut self,
        mixer: impl Fn(&Self, &Scope, usize) -> Result<Block>,
        feed_forward: impl Fn(&Self, &Scope, usize) -> Result<Block>,
    ) -> Result<Network> {
        for index in 0..self.config.size("num_hidden_layers")? {
            let layer = self.base.layer(index);
            self.push(&layer, self.reader(&layer, "input_layernorm")?, mixer(&self, &layer, index)?)?;
            self.push(&layer, self.reader(&layer, "post_attention_layernorm")?, feed_forward(&self, &layer, index)?)?;
        }
        let output = self.reader(&self.base, "norm")?;
        self.finish(output)
    }

    pub fn finish(self, output: Reader) -> Result<Network> {
        let mixes_values =
            |sublayer: &Sublayer| matches!(&sublayer.block, Block::Attention(block) if block.value_residual.is_some());
        let ignored = self.config.flag("value_residual")? == Some(true) && !self.sublayers.iter().any(mixes_values);
        ensure!(!ignored, self.config.error("value_residual", "it is implemented for grouped-query attention only"));
        let head = match self.tied {
            true => self.embedding.clone(),
            false => self.outer.linear(Role::Head, "lm_head", [self.embedding.outputs(), self.width])?,
        };
        Ok(Network {
            embedding: self.embedding,
            sublayers: self.sublayers,
            output,
            head,
            multipliers: self.multipliers,
        })
    }

    pub fn attention(&self, scope: &Scope, style: &AttentionStyle) -> Result<Block> {
        let (config, heads) = (self.config, self.config.size("num_attention_heads")?);
        let key_heads = config.divisor("num_key_value_heads", heads, heads)?;
        let head_width = config.optional_size("head_dim|attention_head_dim")?.unwrap_or((self.width / heads).max(1));
        let (queries, keys) = (heads * head_width * (1 + usize::from(style.gated)), key_heads * head_width);
        let norm = |module| scope.norm(module, head_width, self.style);
        let is_first = !self.sublayers.iter().any(|sublayer| matches!(sublayer.block, Block::Attention(_)));
        let value_residual = match config.flag("value_residual")? {
            Some(true) if is_first => Some(ValueResidual::First),
            Some(true) => Some(ValueResidual::Later(scope.small("value_residual_lambda", &[2])?)),
            _ => None,
        };
        Ok(Block::Attention(Attention {
            input: scope.fused(Role::Mixer, &[("q_proj", queries), ("k_proj", keys), ("v_proj", keys)], self.width)?,
            output: scope.mixer_output("o_proj", [self.width, heads * head_width])?,
            head_norms: if style.head_norms { Some([norm("q_norm")?, norm("k_norm")?]) } else { None },
            rope: style.rotary_share.map(|share| Rope::read(config, head_width, share)).transpose()?,
            scale: style.scale.unwrap_or((head_width as f32).sqrt().recip()),
            gated: style.gated,
            heads,
            key_heads,
            head_width,
            value_residual,
        }))
    }

    pub fn swiglu(&self) -> Result<Activation> {
        self.config.choice("hidden_act", &["silu", "swish"]).map(|_| Activation::Swiglu)
    }

    /// The gated MLP at `mlp`.
    pub fn dense_mlp(&self, layer: &Scope, activation: Activation) -> Result<Block> {
        Ok(Block::Mlp(layer.at("mlp").mlp(
            Role::Mlp,
            GATED,
            [self.width, self.config.size("intermediate_size")?],
            activation,
        )?))
    }

    /// A router's rule, with whatever groups and scale the config gives.
    pub fn selection(&self, experts: usize, softmax: bool, renormalize: bool) -> Result<Selection> {
        const PER_TOKEN: &str = "num_experts_per_tok|num_experts_per_token";
        let (config, groups) = (self.config, self.config.divisor("n_group|num_expert_group", 1, experts)?);
        let selection = Selection {
            per_token: config.size(PER_TOKEN)?,
            kept_groups: config.optional_size("topk_group")?.unwrap_or(groups),
            scale: config.positive("routed_scaling_factor")?.unwrap_or(1.0),
            softmax,
            renormalize,
            groups,
        };
        let problem = format!(
            "that many cannot be chosen from {} of {groups} groups of {experts} experts",
            selection.kept_groups
        );
        ensure!(selection.fits(experts), config.error(PER_TOKEN, problem));
        Ok(selection)
    }
}
