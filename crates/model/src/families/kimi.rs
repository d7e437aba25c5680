//! Kimi Linear and Kimi K3. Each of K3's additions is switched on by its own key.

use anyhow::{Result, ensure};
use latentq_checkpoint::Config;
use latentq_compute::Activation;

use super::common::Builder;
use crate::blocks::{Convolution, Decay, Delta, DeltaInputs, Latent, LatentAttention, Moe, Reader, SharedExperts};
use crate::model::Network;
use crate::scope::{BankShape, GATED, NormStyle, Scope};
use crate::{Block, Id, Role};

/// The vendor's latent norms keep their class's default, whatever the config says.
const LATENT_NORM: NormStyle = NormStyle { epsilon: 1e-6, offset: 0.0 };

pub fn describe(config: &Config, root: &Scope) -> Result<Network> {
    let mut model = Builder::usual(config, root, 0.0)?;
    let linear = config.required("linear_attn_config", config.section("linear_attn_config"))?;
    let recurrent_layers = linear.required("kda_layers", linear.counts("kda_layers")?)?;
    let block_size = config.optional_size("attn_res_block_size")?;
    let reader = |model: &Builder, scope: &Scope, norm: &str, residual: &str| {
        let query = |_| {
            let norm = scope.norm(&format!("{residual}_res_norm"), model.width, model.style)?;
            anyhow::Ok((norm, scope.small(&format!("{residual}_res_proj.weight"), &[1, model.width])?))
        };
        anyhow::Ok(Reader { depth_query: block_size.map(query).transpose()?, ..model.reader(scope, norm)? })
    };
    for index in 0..config.size("num_hidden_layers")? {
        let (layer, is_recurrent) = (model.base.layer(index), recurrent_layers.contains(&(index + 1)));
        let mixer = if is_recurrent {
            delta(&model, &linear, &layer.at("self_attn"))
        } else {
            attention(&model, &layer.at("self_attn"))
        }?;
        let opens_block = block_size.is_some_and(|size| index.is_multiple_of(size));
        model.push(&layer, reader(&model, &layer, "input_layernorm", "self_attention")?, mixer)?.opens_block =
            opens_block;
        model.push(
            &layer,
            reader(&model, &layer, "post_attention_layernorm", "mlp")?,
            feed_forward(&model, &layer, index)?,
        )?;
    }
    let output = reader(&model, &model.base, "norm", "output_attn")?;
    model.finish(output)
}

fn delta(model: &Builder, config: &Config, scope: &Scope) -> Result<Block> {
    let (width, heads, head_width) = (model.width, config.size("num_heads")?, config.size("head_dim")?);
    let (inner, taps) = (heads * head_width, config.size("short_conv_kernel_size")?);
    let full_gate = (config.flag("use_full_rank_gate")? == Some(true)).then_some(("g_proj", inner));
    let mut modules = vec![("q_proj", inner), ("k_proj", inner), ("v_proj", inner)];
    modules.extend(full_gate.into_iter().chain([("f_a_proj", head_width), ("b_proj", heads)]));
    let (input, decay) =
        (scope.fused(Role::Mixer, &modules, width)?, scope.linear(Role::Mixer, "f_b_proj", [inner, head_width])?);
    let gate = match full_gate {
        Some(_) => None,
        None => Some([
            scope.linear(Role::Mixer, "g_a_proj", [head_width, width])?,
            scope.linear(Role::Mixer, "g_b_proj", [inner, head_width])?,
        ]),
    };
    // Kimi Linear stores it as [1, 1, heads, 1], and K3 pads it to the width of a head.
    let log_rate = scope.tensor("A_log", Role::Small)?;
    if ![heads, heads.max(head_width)].contains(&log_rate.tensor.spec.shape.iter().product()) {
        log_rate.tensor.expect_shape(&[heads])?;
    }
    let decay_floor = config.number("gate_lower_bound")?;
    ensure!(decay_floor.is_none_or(|floor| floor < 0.0), config.error("gate_lower_bound", "it must be negative"));
    let weights = ["q", "k", "v"].iter().map(|name| scope.small(&format!("{name}_conv1d.weight"), &[inner, 1, taps]));
    Ok(Block::Delta(Delta {
        inputs: DeltaInputs::Kimi { input, decay, gate },
        convolution: Convolution { weights: weights.collect::<Result<_>>()?, bias: None },
        decay: Decay { log_rate, bias: scope.small("dt_bias", &[inner])? },
        norm: scope.norm("o_norm", head_width, model.style)?,
        output: scope.mixer_output("o_proj", [width, inner])?,
        key_heads: heads,
        key_width: head_width,
        value_width: head_width,
        id: Id::new(),
        heads,
        decay_floor,
    }))
}

fn attention(model: &Builder, scope: &Scope) -> Result<Block> {
    let (config, width, heads) = (model.config, model.width, model.config.size("num_attention_heads")?);
    ensure!(
        config.flag("mla_use_nope")? != Some(false),
        config.error("mla_use_nope", "latent attention with rope is not implemented")
    );
    if let Some(scaling) = config.section("rope_scaling") {
        scaling.choice("rope_type|type", &["default"])?;
    }
    let (key_width, shared_key_width) = (config.size("qk_nope_head_dim")?, config.size("qk_rope_head_dim")?);
    let (queries, values) = (heads * (key_width + shared_key_width), heads * config.size("v_head_dim")?);
    let (query_rank, rank) = (config.optional_size("q_lora_rank")?, config.size("kv_lora_rank")?);
    let gated = config.flag("mla_use_output_gate")? == Some(true);
    let mut modules = vec![
        query_rank.map_or(("q_proj", queries), |rank| ("q_a_proj", rank)),
        ("kv_a_proj_with_mqa", rank + shared_key_width),
    ];
    modules.extend(gated.then_some(("g_proj", values)));
    let query = |rank| {
        anyhow::Ok((
            scope.norm("q_a_layernorm", rank, LATENT_NORM)?,
            scope.linear(Role::Mixer, "q_b_proj", [queries, rank])?,
        ))
    };
    Ok(Block::LatentAttention(LatentAttention {
        input: scope.fused(Role::Mixer, &modules, width)?,
        query: query_rank.map(query).transpose()?,
        norm: scope.norm("kv_a_layernorm", rank, LATENT_NORM)?,
        expand: scope.linear(Role::Mixer, "kv_b_proj", [heads * key_width + values, rank])?,
        output: scope.mixer_output("o_proj", [width, values])?,
        heads,
        key_width,
        shared_key_width,
        gated,
    }))
}

fn feed_forward(model: &Builder, layer: &Scope, index: usize) -> Result<Block> {
    let (config, width, scope) = (model.config, model.width, layer.at("block_sparse_moe"));
    let activation = match config.choice("hidden_act", &["silu", "situ"])? {
        "silu" => Activation::Swiglu,
        _ => Activation::Situ {
            gate_cap: config.positive("activation_situ_beta")?.unwrap_or(1.0),
            up_cap: config.positive("activation_situ_linear_beta")?,
        },
    };
    let count = config.count("num_experts")?.unwrap_or(0);
    // The vendor and transformers default this key differently, so without it the tensors decide.
    let is_early =
        config.count("first_k_dense_replace")?.map_or(layer.has_matrix("mlp.down_proj"), |first| index < first);
    if count == 0 || is_early || !index.is_multiple_of(config.optional_size("moe_layer_freq")?.unwrap_or(1)) {
        return model.dense_mlp(layer, activation);
    }
    let (neurons, latent_width) =
        (config.size("moe_intermediate_size")?, config.optional_size("routed_expert_hidden_size")?);
    let latent = |latent| {
        let is_normalized = config.flag("latent_moe_use_norm")? == Some(true);
        anyhow::Ok(Latent {
            down: scope.linear(Role::SharedBasis, "routed_expert_down_proj", [latent, width])?,
            norm: is_normalized.then(|| scope.norm("routed_expert_norm", latent, model.style)).transpose()?,
            up: scope.linear(Role::SharedBasis, "routed_expert_up_proj", [width, latent])?,
        })
    };
    let shared = |count| {
        let mlp = scope.at("shared_experts").mlp(Role::SharedExperts, GATED, [width, count * neurons], activation)?;
        anyhow::Ok(SharedExperts { mlp, gate: None })
    };
    let softmax = config.choice("moe_router_activation_func", &["sigmoid", "softmax"])? == "softmax";
    let mut selection = model.selection(count, softmax, config.flag("moe_renormalize")?.unwrap_or(true))?;
    selection.renormalize &= selection.per_token > 1;
    Ok(Block::Moe(Box::new(Moe {
        router: scope.linear(Role::Router, "gate", [count, width])?,
        choice_bias: Some(scope.shaped("gate.e_score_correction_bias", &[count], Role::Router)?),
        experts: scope.experts(
            (&["w1", "w3"], "w2"),
            None,
            BankShape { count, width: latent_width.unwrap_or(width), neurons, activation },
        )?,
        latent: latent_width.map(latent).transpose()?,
        shared: config.count("num_shared_experts")?.filter(|&count| count > 0).map(shared).transpose()?,
        selection,
    })))
}
