//! NVIDIA ModelOpt's algorithms, and the config that names them.

use latentq_checkpoint::dialect::Quantization;
use latentq_checkpoint::{Grain, Matrix};
use latentq_codec::{Element, Scalar};
use latentq_model::{Inventory, Role};
use serde_json::{Map, Value, json};

use crate::compressed_tensors::{cache_scheme, other_plain_modules};
use crate::{Inputs, Scheme};

pub(crate) const MIXED: &str = "MIXED_PRECISION";

/// Each algorithm with its scheme. Of two for the same weights, the one with plain or dynamic inputs comes first.
fn algorithms(integer_group: usize) -> [(&'static str, Scheme); 9] {
    let nvfp4 = Scheme::weights(Element::E2m1, Grain::Group(16), Some(Scalar::E4m3));
    let fp8 = |grain, scale, inputs| Scheme::weights(Element::E4m3, grain, scale).with_inputs(inputs);
    let (dynamic, tile) = (Inputs::Dynamic(Element::E4m3), Grain::Tile(Quantization::USUAL_TILE));
    [
        ("W4A16_NVFP4", nvfp4),
        ("NVFP4", nvfp4.with_inputs(Inputs::Static)),
        ("W8A16_FP8", fp8(Grain::Tensor, None, Inputs::Plain)),
        ("FP8", fp8(Grain::Tensor, None, Inputs::Static)),
        ("FP8_PER_CHANNEL_PER_TOKEN", fp8(Grain::Row, None, dynamic)),
        ("FP8_PB_WO", fp8(tile, None, dynamic)),
        ("FP8_BLOCK_SCALES", fp8(tile, None, dynamic)),
        ("MXFP8", fp8(Grain::Group(32), Some(Scalar::E8m0), dynamic)),
        (
            "INT8_PB_WO",
            Scheme { signed_bytes: true, ..Scheme::weights(Element::Int8, Grain::Group(integer_group), None) },
        ),
    ]
}

fn group_size(scheme: Scheme) -> Option<usize> {
    if let Grain::Group(size) = scheme.grain { Some(size) } else { None }
}

/// The scheme that an object with a `quant_algo` names.
pub(crate) fn parse(settings: &Value) -> Option<Scheme> {
    let (name, group) = (settings["quant_algo"].as_str()?, settings["group_size"].as_u64().unwrap_or(128));
    algorithms(group as usize).into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, scheme)| scheme)
}

/// The algorithm that stores a scheme's weights as they are, with the scheme that it gives them.
pub fn algorithm(scheme: Scheme) -> Option<(&'static str, Scheme)> {
    let weights = |scheme: Scheme| Scheme { signed_bytes: false, ..scheme.with_inputs(Inputs::Plain) };
    let known = algorithms(group_size(scheme).unwrap_or(0));
    let fitting = || known.into_iter().filter(|(_, known)| weights(*known) == weights(scheme));
    fitting().find(|(_, known)| known.inputs == scheme.inputs).or_else(|| fitting().next())
}

/// `hf_quant_config.json`, and the `quantization_config` that says the same. Every scheme must be an [`algorithm`]'s.
pub fn configs(inventory: &Inventory, scheme_of: impl Fn(&Matrix) -> Option<Scheme>) -> [Value; 2] {
    let (mut layers, mut excluded, carried) =
        (Map::new(), Vec::new(), inventory.carried().flatten().collect::<Vec<_>>());
    let in_units = inventory.units.iter().flat_map(|unit| unit.matrices().map(move |matrix| (Some(unit), matrix)));
    for (unit, matrix) in in_units.chain(carried.iter().map(|matrix| (None, matrix))) {
        match scheme_of(matrix).and_then(algorithm) {
            Some((name, scheme)) => {
                let mut layer = json!({"quant_algo": name});
                group_size(scheme).into_iter().for_each(|size| layer["group_size"] = size.into());
                layers.insert(matrix.module.clone(), layer);
            }
            None => {
                excluded.push(unit.filter(|unit| unit.role == Role::Experts).map_or(&*matrix.module, |unit| &unit.name))
            }
        }
    }
    excluded.extend(other_plain_modules(inventory));
    excluded.extend(
        inventory.units.iter().all(|unit| unit.role != Role::Head && unit.name != "lm_head").then_some("lm_head"),
    );
    // Engines ask about a layer's experts as a whole.
    excluded.extend(
        excluded.clone().into_iter().filter_map(|module| Some(&module[..module.find(".experts.")? + ".experts".len()])),
    );
    excluded.sort_unstable();
    excluded.dedup();

    let first = layers.values().next().cloned().unwrap_or_default();
    // Exclusions also match as substrings, so one that is part of a quantized module's name would hide that module.
    let is_uniform = layers.values().all(|layer| *layer == first)
        && !layers
            .keys()
            .any(|module| !module.contains(".experts.") && excluded.iter().any(|name| module.contains(name)));
    let mut settings = if is_uniform { first } else { json!({"quant_algo": MIXED, "quantized_layers": layers}) };
    let (excluded, cache) = (if is_uniform { excluded } else { Vec::new() }, cache_scheme(inventory));
    let producer = json!({"name": "modelopt", "version": concat!("latentq-", env!("CARGO_PKG_VERSION"))});

    let mut flat = settings.clone();
    (flat["quant_method"], flat["producer"], flat["ignore"]) = ("modelopt".into(), producer.clone(), json!(excluded));
    cache.iter().for_each(|cache| flat["kv_cache_scheme"] = cache.clone());
    (settings["kv_cache_quant_algo"], settings["exclude_modules"]) = (json!(cache.map(|_| "FP8")), json!(excluded));
    [json!({"producer": producer, "quantization": settings}), flat]
}
