//! Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention, an MLP or experts.

use anyhow::{Result, ensure};
use latentq_checkpoint::Config;
use latentq_compute::Activation;

use super::common::{AttentionStyle, Builder};
use crate::blocks::{Convolution, Decay, Latent, Mamba, Moe, SharedExperts};
use crate::model::Network;
use crate::scope::{BankShape, MlpNames, NormStyle, Scope};
use crate::{Block, Role};

const UNGATED: MlpNames = (&["up_proj"], "down_proj");
const SCHEDULE: &str = "layers_block_type|layer_types|hybrid_override_pattern";

pub fn describe(config: &Config, root: &Scope) -> Result<Network> {
    config.choice("mlp_hidden_act", &["relu2"])?;
    config.choice("mamba_hidden_act", &["silu"])?;
    let style = NormStyle { epsilon: config.positive("layer_norm_epsilon")?.unwrap_or(1e-5), offset: 0.0 };
    let mut model = Builder::new(config, root, &["backbone", "model"], "embeddings", style)?;
    let kinds = match config.text(SCHEDULE) {
        Ok(pattern) => config.required(SCHEDULE, pattern)?.split_inclusive(|_| true).collect(),
        Err(_) => config.required(SCHEDULE, config.texts(SCHEDULE)?)?,
    };
    let agrees =
        !kinds.is_empty() && config.optional_size("num_hidden_layers")?.is_none_or(|layers| layers == kinds.len());
    ensure!(agrees, config.error(SCHEDULE, "its length differs from `num_hidden_layers`"));
    for (index, kind) in kinds.into_iter().enumerate() {
        let layer = model.base.layer(index);
        let scope = layer.at("mixer");
        let block = match kind {
            "M" | "mamba" | "linear_attention" => mamba(&model, &scope)?,
            "*" | "attention" | "full_attention" => model.attention(&scope, &AttentionStyle::default())?,
            "E" | "moe" => moe(&model, &scope)?,
            "-" | "mlp" => Block::Mlp(scope.mlp(
                Role::Mlp,
                UNGATED,
                [model.width, config.size("intermediate_size")?],
                Activation::ReluSquared,
            )?),
            other => return Err(config.error(SCHEDULE, format!("a layer of kind `{other}` is not implemented"))),
        };
        model.push(&layer, model.reader(&layer, "norm")?, block)?;
    }
    let output = model.reader(&model.base, "norm_f")?;
    model.finish(output)
}

fn mamba(model: &Builder, scope: &Scope) -> Result<Block> {
    const GROUPS: &str = "n_groups|mamba_n_groups|mamba_num_groups";
    let (config, heads) = (model.config, model.config.size("mamba_num_heads")?);
    let (head_width, state_width) = (config.size("mamba_head_dim")?, config.size("ssm_state_size|mamba_state_dim")?);
    let (groups, inner) = (config.divisor(GROUPS, config.size(GROUPS)?, heads)?, heads * head_width);
    let channels = inner + 2 * groups * state_width;
    let taps = scope.small("conv1d.weight", &[channels, 1, config.size("conv_kernel|mamba_d_conv")?])?;
    let has_bias = config.flag("use_conv_bias|mamba_conv_bias")?.unwrap_or(true);
    Ok(Block::Mamba(Mamba {
        input: scope.linear(Role::Mixer, "in_proj", [inner + channels + heads, model.width])?,
        convolution: Convolution {
            weights: vec![taps],
            bias: has_bias.then(|| scope.small("conv1d.bias", &[channels])).transpose()?,
        },
        decay: Decay { log_rate: scope.small("A_log", &[heads])?, bias: scope.small("dt_bias", &[heads])? },
        // `time_step_min` only seeded training, and is no floor.
        step_bounds: config.bounds("time_step_limit|mamba_dt_limit")?.unwrap_or((0.0, f32::INFINITY)),
        skip: scope.small("D", &[heads])?,
        norm: scope.norm("norm", inner, model.style)?,
        output: scope.mixer_output("out_proj", [model.width, inner])?,
        heads,
        head_width,
        groups,
        state_width,
    }))
}

fn moe(model: &Builder, scope: &Scope) -> Result<Block> {
    let (config, width, activation) = (model.config, model.width, Activation::ReluSquared);
    let (count, latent_width) =
        (config.size("n_routed_experts|num_local_experts")?, config.optional_size("moe_latent_size")?);
    let shape = BankShape {
        count,
        width: latent_width.unwrap_or(width),
        neurons: config.size("moe_intermediate_size")?,
        activation,
    };
    let latent = |latent| {
        let down = scope.linear(Role::SharedBasis, "fc1_latent_proj", [latent, width])?;
        anyhow::Ok(Latent {
            down,
            norm: None,
            up: scope.linear(Role::SharedBasis, "fc2_latent_proj", [width, latent])?,
        })
    };
    let shared = || {
        let sizes = [width, config.size("moe_shared_expert_intermediate_size")?];
        anyhow::Ok(SharedExperts {
            mlp: scope.at("shared_experts").mlp(Role::SharedExperts, UNGATED, sizes, activation)?,
            gate: None,
        })
    };
    Ok(Block::Moe(Box::new(Moe {
        router: scope.linear(Role::Router, "gate", [count, width])?,
        choice_bias: Some(scope.shaped("gate.e_score_correction_bias", &[count], Role::Router)?),
        selection: model.selection(count, false, config.flag("norm_topk_prob")?.unwrap_or(true))?,
        experts: scope.experts(UNGATED, Some(["experts.up_proj", "experts.down_proj"]), shape)?,
        latent: latent_width.map(latent).transpose()?,
        shared: (config.count("n_shared_experts")? != Some(0)).then(shared).transpose()?,
    })))
}
