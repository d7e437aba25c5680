//! Llama and its many copies.

use anyhow::Result;
use latentq_checkpoint::Config;

use super::common::{AttentionStyle, Builder};
use crate::model::Network;
use crate::scope::Scope;

pub fn describe(config: &Config, root: &Scope) -> Result<Network> {
    let style = AttentionStyle { rotary_share: Some(1.0), ..AttentionStyle::default() };
    Builder::usual(config, root, 0.0)?.pre_norm_layers(
        |model, layer, _| model.attention(&layer.at("self_attn"), &style),
        |model, layer, _| model.dense_mlp(layer, model.swiglu()?),
    )
}
