//! The families. Each file reads a config, names tensors, and composes blocks.

mod common;
mod granite;
mod kimi;
mod llama;
mod nemotron;
mod qwen3;
mod qwen3_next;

use anyhow::{Result, ensure};
use latentq_checkpoint::{Checkpoint, Config};
use serde_json::Value;

use crate::model::Network;
use crate::scope::Scope;

type Describe = fn(&Config, &Scope) -> Result<Network>;

const DESCRIPTIONS: [(&str, Describe); 10] = [
    ("kimi_k3", kimi::describe),
    ("kimi_linear", kimi::describe),
    ("nemotron_h", nemotron::describe),
    ("qwen3_next", qwen3_next::describe_next),
    ("qwen3_5", qwen3_next::describe_3_5),
    ("qwen3_5_moe", qwen3_next::describe_3_5),
    ("qwen3", qwen3::describe),
    ("qwen3_moe", qwen3::describe),
    ("granitemoe", granite::describe),
    ("llama", llama::describe),
];

/// The `model_type` of each family.
pub const FAMILIES: [&str; DESCRIPTIONS.len()] = {
    let (mut names, mut index) = ([""; DESCRIPTIONS.len()], 0);
    while index < names.len() {
        names[index] = DESCRIPTIONS[index].0;
        index += 1;
    }
    names
};

/// Keys that change the maths in some family, and that no block here implements.
const UNIMPLEMENTED: [&str; 22] = [
    "attention_bias",
    "mlp_bias",
    "use_bias",
    "mamba_proj_bias",
    "qkv_bias",
    "use_qkv_bias",
    "dsa_config",
    "index_topk",
    "index_head_dim",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "clip_qkv",
    "swiglu_limit",
    "linear_allow_neg_eigval",
    "attention_chunk_size",
    "dual_chunk_attention_config",
    "sparse_attention_config",
    "use_sliding_window",
    "rope_interleaved",
    "rope_interleave",
    "no_rope_layers",
    "hc_count",
];

pub(crate) fn find(checkpoint: &Checkpoint) -> Result<(&'static str, Describe)> {
    let root = checkpoint.config.root();
    let mut name = root.text("model_type")?.unwrap_or_default().to_ascii_lowercase();
    // K3's text model calls itself Kimi Linear.
    if name == "kimi_linear" && root.value("attn_res_block_size").is_some() {
        name = "kimi_k3".into();
    }
    let found = DESCRIPTIONS.into_iter().find(|(known, _)| *known == name.trim_end_matches("_text"));
    found.ok_or_else(|| {
        let remedy =
            "any other can be inspected, or quantized with --method nearest and a recipe that names its tensors";
        root.error(
            "model_type",
            format!("unknown architecture; the known ones are {}, and {remedy}", FAMILIES.join(", ")),
        )
    })
}

pub(crate) fn refuse_unimplemented(config: &Config) -> Result<()> {
    let is_on =
        |key: &str| config.value(key).is_some_and(|value| *value != Value::Bool(false) && value.as_f64() != Some(0.0));
    // Qwen keeps a window's size in the config while the window is switched off.
    let window = (config.flag("use_sliding_window")?.is_none()).then_some("sliding_window");
    for key in UNIMPLEMENTED.into_iter().chain(window) {
        ensure!(!is_on(key), config.error(key, "this option changes the maths and is not implemented"));
    }
    Ok(())
}
