//! Qwen3-Next and Qwen3.5: Gated DeltaNet with periodic gated attention.

use anyhow::{Result, ensure};
use latentq_checkpoint::Config;

use super::common::{AttentionStyle, Builder};
use super::qwen3::feed_forward;
use crate::blocks::{Convolution, Decay, Delta, DeltaInputs};
use crate::model::Network;
use crate::scope::{NormStyle, Scope};
use crate::{Block, Id, Role};

pub fn describe_next(config: &Config, root: &Scope) -> Result<Network> {
    describe(config, root, config.flag("norm_topk_prob")?.unwrap_or(true))
}

pub fn describe_3_5(config: &Config, root: &Scope) -> Result<Network> {
    describe(config, root, true)
}

fn describe(config: &Config, root: &Scope, renormalize: bool) -> Result<Network> {
    ensure!(
        config.flag("attn_output_gate")? != Some(false),
        config.error("attn_output_gate", "only gated attention is implemented")
    );
    config.choice("output_gate_type", &["silu", "swish"])?;
    let style = AttentionStyle { rotary_share: Some(0.25), head_norms: true, gated: true, scale: None };
    let (kinds, interval) =
        (config.texts("layer_types")?, config.optional_size("full_attention_interval")?.unwrap_or(4));
    let mixer = |model: &Builder, layer: &Scope, index: usize| {
        let periodic = if (index + 1).is_multiple_of(interval) { "full_attention" } else { "linear_attention" };
        match kinds.as_ref().map_or(Some(&periodic), |kinds| kinds.get(index)) {
            Some(&"full_attention") => model.attention(&layer.at("self_attn"), &style),
            Some(&"linear_attention") => delta(model, &layer.at("linear_attn")),
            _ => Err(config.error("layer_types", format!("layer {index} must be linear_attention or full_attention"))),
        }
    };
    Builder::usual(config, root, 1.0)?
        .pre_norm_layers(mixer, |model, layer, index| feed_forward(model, layer, index, renormalize))
}

fn delta(model: &Builder, scope: &Scope) -> Result<Block> {
    let (config, width, heads) = (model.config, model.width, model.config.size("linear_num_value_heads")?);
    let key_heads = config.divisor("linear_num_key_heads", config.size("linear_num_key_heads")?, heads)?;
    let (key_width, value_width) = (config.size("linear_key_head_dim")?, config.size("linear_value_head_dim")?);
    let (inner, by_key_head) = (heads * value_width, scope.has_matrix("in_proj_qkvz"));
    let channels = 2 * key_heads * key_width + inner;
    let (input, rates): (&[_], &[_]) = match by_key_head {
        true => (&[("in_proj_qkvz", channels + inner)], &[("in_proj_ba", 2 * heads)]),
        false => (&[("in_proj_qkv", channels), ("in_proj_z", inner)], &[("in_proj_b", heads), ("in_proj_a", heads)]),
    };
    let (input, rates) = (scope.fused(Role::Mixer, input, width)?, scope.fused(Role::Small, rates, width)?);
    let taps = scope.small("conv1d.weight", &[channels, 1, config.size("linear_conv_kernel_dim")?])?;
    Ok(Block::Delta(Delta {
        inputs: DeltaInputs::Qwen { input, rates, by_key_head },
        convolution: Convolution { weights: vec![taps], bias: None },
        decay: Decay { log_rate: scope.small("A_log", &[heads])?, bias: scope.small("dt_bias", &[heads])? },
        decay_floor: None,
        norm: scope.norm("norm", value_width, NormStyle { offset: 0.0, ..model.style })?,
        output: scope.mixer_output("out_proj", [width, inner])?,
        id: Id::new(),
        heads,
        key_heads,
        key_width,
        value_width,
    }))
}
