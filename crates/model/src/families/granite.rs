//! Granite's mixtures of experts: Llama's attention, stacked experts and four constant factors.

use anyhow::Result;
use latentq_checkpoint::Config;

use super::common::{AttentionStyle, Builder};
use crate::blocks::Moe;
use crate::model::{Multipliers, Network};
use crate::scope::{BankShape, GATED, Scope};
use crate::{Block, Role};

pub fn describe(config: &Config, root: &Scope) -> Result<Network> {
    let factor = |key| anyhow::Ok(config.positive(key)?.unwrap_or(1.0));
    let style = AttentionStyle {
        rotary_share: Some(1.0),
        scale: Some(factor("attention_multiplier")?),
        ..AttentionStyle::default()
    };
    let mut model = Builder::usual(config, root, 0.0)?;
    model.multipliers = Multipliers {
        embedding: factor("embedding_multiplier")?,
        branch: factor("residual_multiplier")?,
        logits: factor("logits_scaling")?.recip(),
    };
    model.pre_norm_layers(
        |model, layer, _| model.attention(&layer.at("self_attn"), &style),
        |model, layer, _| moe(model, layer),
    )
}

fn moe(model: &Builder, layer: &Scope) -> Result<Block> {
    let (scope, count) = (layer.at("block_sparse_moe"), model.config.size("num_local_experts")?);
    let shape = BankShape {
        count,
        width: model.width,
        neurons: model.config.size("intermediate_size")?,
        activation: model.swiglu()?,
    };
    Ok(Block::Moe(Box::new(Moe {
        router: scope.linear(Role::Router, "router.layer", [count, model.width])?,
        choice_bias: None,
        selection: model.selection(count, true, true)?,
        experts: scope.experts(GATED, Some(["input_linear.weight", "output_linear.weight"]), shape)?,
        latent: None,
        shared: None,
    })))
}
