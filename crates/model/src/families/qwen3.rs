//! Qwen3, dense or with experts, and those experts as combinations of shared bases (MoBE).

use anyhow::{Result, ensure};
use latentq_checkpoint::{Config, Matrix};
use latentq_compute::Function;

use super::common::{AttentionStyle, Builder};
use crate::blocks::{Bank, Basis, Moe, SharedExperts};
use crate::model::Network;
use crate::scope::{BankShape, GATED, Scope};
use crate::{Block, Body, Linear, Role};

pub fn describe(config: &Config, root: &Scope) -> Result<Network> {
    let kinds = config.texts("layer_types")?.unwrap_or_default();
    ensure!(
        kinds.iter().all(|kind| *kind == "full_attention"),
        config.error("layer_types", "only full_attention is implemented")
    );
    let style = AttentionStyle { rotary_share: Some(1.0), head_norms: true, ..AttentionStyle::default() };
    let renormalize = config.flag("norm_topk_prob")?.unwrap_or(false);
    Builder::usual(config, root, 0.0)?.pre_norm_layers(
        |model, layer, _| model.attention(&layer.at("self_attn"), &style),
        |model, layer, index| feed_forward(model, layer, index, renormalize),
    )
}

/// The MLP or the experts of any Qwen3 layer.
pub fn feed_forward(model: &Builder, layer: &Scope, index: usize, renormalize: bool) -> Result<Block> {
    let (config, scope, width, activation) = (model.config, layer.at("mlp"), model.width, model.swiglu()?);
    let count = config.count("num_experts|num_local_experts")?.unwrap_or(0);
    let is_dense = config.counts("mlp_only_layers")?.is_some_and(|layers| layers.contains(&index))
        || !(index + 1).is_multiple_of(config.optional_size("decoder_sparse_step")?.unwrap_or(1));
    if count == 0 || is_dense {
        return model.dense_mlp(layer, activation);
    }
    let shape = BankShape { count, width, neurons: config.size("moe_intermediate_size")?, activation };
    let shared = |neurons| {
        let mlp = scope.at("shared_expert").mlp(Role::SharedExperts, GATED, [width, neurons], activation)?;
        anyhow::Ok(SharedExperts { mlp, gate: Some(scope.linear(Role::Router, "shared_expert_gate", [1, width])?) })
    };
    Ok(Block::Moe(Box::new(Moe {
        router: scope.linear(Role::Router, "gate", [count, width])?,
        choice_bias: None,
        selection: model.selection(count, true, renormalize)?,
        experts: match config.optional_size("num_B")? {
            Some(bases) => basis_experts(config, &scope, shape, bases)?,
            None => scope.experts(GATED, Some(["experts.gate_up_proj", "experts.down_proj"]), shape)?,
        },
        latent: None,
        shared: config
            .count("shared_expert_intermediate_size")?
            .filter(|&neurons| neurons > 0)
            .map(shared)
            .transpose()?,
    })))
}

fn basis_experts(config: &Config, scope: &Scope, shape: BankShape, bases: usize) -> Result<Bank> {
    let BankShape { count, width, neurons, activation } = shape;
    let matrix = |name| {
        let tensor = scope.shaped(name, &[bases, neurons, width], Role::SharedBasis)?.tensor;
        Matrix::within(&tensor, tensor.name().into(), 0..bases * neurons)
    };
    let matrices = Linear::new(1, vec![matrix("B_gate")?, matrix("B_up")?]);
    scope.unit(
        "B_gate+B_up",
        Role::SharedBasis,
        Body::Linear(matrices.clone()),
        Some("no layout stores quantized bases"),
    );
    let mix = |name| scope.shaped(name, &[count, bases], Role::SharedBasis);
    let function =
        if config.choice("activation", &["silu", "tanh"])? == "silu" { Function::Silu } else { Function::Tanh };
    let bank = Bank {
        input: scope.per_expert(count, GATED.0, [neurons, neurons])?,
        output: scope.per_expert(count, &[GATED.1], [width, neurons])?,
        basis: Some(Basis { matrices, mixes: [mix("W_gate")?, mix("W_up")?], function }),
        activation,
    };
    Ok(scope.bank("experts", Role::Experts, bank))
}
