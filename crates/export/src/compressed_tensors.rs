//! The `quantization_config` of the compressed-tensors layout, derived from tensors.

use std::collections::{BTreeSet, HashSet};

use indexmap::IndexMap;
use latentq_checkpoint::{Grain, Matrix};
use latentq_codec::{Element, Scalar};
use latentq_model::{Inventory, Role};
use serde_json::{Map, Value, json};

use crate::declaration::{Declaration, OUTER_MODULES};
use crate::scheme::{Inputs, Scheme};

pub(crate) const MXFP4: &str = "mxfp4-pack-quantized";
pub(crate) const PACKED_INTEGERS: &str = "pack-quantized";

fn format_name(scheme: Scheme) -> &'static str {
    match (scheme.element, scheme.scale) {
        (Element::E2m1, Some(Scalar::E4m3)) => "nvfp4-pack-quantized",
        (Element::E2m1, _) => MXFP4,
        (Element::E4m3, Some(Scalar::E8m0)) => "mxfp8-quantized",
        (Element::E4m3, _) => "float-quantized",
        _ if scheme.signed_bytes => "int-quantized",
        _ => PACKED_INTEGERS,
    }
}

/// The keys of `weights` or of `input_activations`.
fn arguments(scheme: Scheme, dynamic: Value) -> Value {
    let (strategy, group) = match scheme.grain {
        Grain::Tensor => ("tensor", None),
        Grain::Row => (if dynamic == true { "token" } else { "channel" }, None),
        Grain::Group(size) => (if scheme.is_nvfp4() { "tensor_group" } else { "group" }, Some(size)),
        Grain::Tile(_) => ("block", None),
    };
    let mut arguments = json!({
        "num_bits": scheme.element.bits(),
        "type": if scheme.element.is_integer() { "int" } else { "float" },
        "strategy": strategy,
        "group_size": group,
        "symmetric": !scheme.zero_points,
        "dynamic": dynamic,
    });
    if let Grain::Tile(tile) = scheme.grain {
        arguments["block_structure"] = json!(tile);
    }
    if let Some(scale) = scheme.scale {
        arguments["scale_dtype"] = if scale == Scalar::E4m3 { "torch.float8_e4m3fn" } else { "torch.uint8" }.into();
    }
    arguments
}

fn group_config(scheme: Scheme, targets: Vec<String>) -> Value {
    let symmetric = Scheme { zero_points: false, ..scheme };
    let inputs = match scheme.inputs {
        Inputs::Plain => None,
        Inputs::Static if scheme.is_nvfp4() => Some(arguments(scheme, "local".into())),
        Inputs::Static => Some(arguments(Scheme { grain: Grain::Tensor, ..symmetric }, false.into())),
        Inputs::Dynamic(element) => {
            let grain = match scheme.grain {
                Grain::Tile([_, columns]) => Grain::Group(columns),
                grain if scheme.scale.is_some() => grain,
                _ => Grain::Row,
            };
            Some(arguments(Scheme { element, grain, ..symmetric }, true.into()))
        }
    };
    json!({
        "targets": targets,
        "weights": arguments(scheme, false.into()),
        "input_activations": inputs,
        "format": format_name(scheme),
    })
}

/// Module names gathered into a few regexes: layer numbers are listed, and expert numbers left open.
#[derive(Default)]
struct Patterns {
    layers: IndexMap<(String, String), BTreeSet<usize>>,
    exact: Vec<String>,
}

impl Patterns {
    /// Engines rename the outermost modules as they load, so those are left open too, except to the names in `apart`.
    fn add(&mut self, module: &str, apart: &BTreeSet<&str>) {
        let parts: Vec<_> = module.split('.').skip_while(|part| OUTER_MODULES.contains(part)).collect();
        let first_number = parts.iter().position(|part| part.parse::<usize>().is_ok()).unwrap_or(parts.len());
        let (before, rest) = parts.split_at(first_number);
        let others = apart.iter().filter(|root| parts.first() != Some(root));
        let guard: String = others.map(|root| format!(r"(?!(.*\.)?{}\.)", regex::escape(root))).collect();
        let before = format!("{guard}.*{}", regex::escape(&before.join(".")));
        // SGLang probes experts under its own projection names.
        let after = match rest.iter().position(|part| *part == "experts") {
            Some(at) => regex::escape(&rest[1..=at].join(".")) + r"(\.\d+\.\w+)?",
            None => regex::escape(&rest.get(1..).unwrap_or_default().join(".")),
        };
        self.layers
            .entry((before, after))
            .or_default()
            .extend(rest.first().and_then(|layer| layer.parse::<usize>().ok()));
    }

    fn into_list(self) -> Vec<String> {
        let regexes = self.layers.into_iter().map(|((before, after), layers)| {
            let layers: Vec<_> = layers.iter().map(usize::to_string).collect();
            let middle = if layers.is_empty() { String::new() } else { format!(r"\.({})", layers.join("|")) };
            format!("re:{before}{middle}{}{after}$", if after.is_empty() { "" } else { r"\." })
        });
        regexes.chain(self.exact).collect()
    }
}

/// The config for a model whose units have these schemes. Targets are disjoint, and every other matrix is ignored.
///
/// A unit that keeps its scheme also keeps what only the source's config says of it.
pub fn quantization_config(inventory: &Inventory, schemes: &[Option<Scheme>]) -> Value {
    let declaration = Declaration::read(inventory).unwrap_or_default();
    config_of(inventory, |unit, matrix| match unit {
        Some(unit) if schemes[unit] != Scheme::of(inventory.units[unit].first()) => schemes[unit],
        _ => declaration.scheme_of(matrix),
    })
}

/// The same from the scheme of each matrix, which comes with the index of its unit unless it is only carried.
pub fn config_of(inventory: &Inventory, scheme_of: impl Fn(Option<usize>, &Matrix) -> Option<Scheme>) -> Value {
    let carried: Vec<_> = inventory.carried().flatten().collect();
    // A draft head's layers are named like the model's own, so each side's patterns must keep off the other.
    let roots = carried.iter().filter_map(|matrix| matrix.module.split('.').find(|part| !OUTER_MODULES.contains(part)));
    let apart: BTreeSet<_> = roots.filter(|root| *root != "layers").collect();
    let mut matrices = Vec::new();
    for (index, unit) in inventory.units.iter().enumerate() {
        let first_expert = unit.linears().into_iter().flat_map(|linear| linear.parts_of(0..1));
        matrices.extend(first_expert.map(|matrix| (unit.role, matrix, scheme_of(Some(index), matrix))));
    }
    matrices.extend(carried.iter().map(|matrix| (Role::Other, matrix, scheme_of(None, matrix))));
    // transformers gives all experts the scheme of the first group that mentions any.
    matrices.sort_by_key(|(role, ..)| *role != Role::Experts);

    let (mut groups, mut ignore) = (IndexMap::<Scheme, Patterns>::new(), Patterns::default());
    for &(_, matrix, scheme) in &matrices {
        let patterns = scheme.map_or(&mut ignore, |scheme| groups.entry(scheme).or_default());
        if inventory.family == Inventory::UNKNOWN {
            patterns.exact.push(matrix.module.clone())
        } else {
            patterns.add(&matrix.module, &apart)
        }
    }
    if inventory.family != Inventory::UNKNOWN {
        let listed: HashSet<_> = matrices.iter().map(|(_, matrix, _)| matrix.module.as_str()).collect();
        other_plain_modules(inventory)
            .filter(|module| !listed.contains(module))
            .for_each(|module| ignore.add(module, &apart));
    }
    if !inventory.checkpoint.has_matrix("lm_head") && inventory.units.iter().all(|unit| unit.role != Role::Head) {
        ignore.add("lm_head", &apart);
    }

    let formats: BTreeSet<_> = groups.keys().copied().map(format_name).collect();
    // Under this name at the top, engines take every expert of Kimi K3 for MXFP4 and everything else for unquantized.
    let misleads = |format| {
        let has_experts = inventory.bulk_role() == Role::Experts;
        format == MXFP4
            && has_experts
            && matrices.iter().any(|(role, _, scheme)| (*role == Role::Experts) != scheme.is_some())
    };
    let format =
        formats.first().copied().filter(|&format| formats.len() == 1 && !misleads(format)).unwrap_or("mixed-precision");
    let groups = groups
        .into_iter()
        .enumerate()
        .map(|(index, (scheme, targets))| (format!("group_{index}"), group_config(scheme, targets.into_list())));
    let mut config = json!({
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": groups.collect::<Map<_, _>>(),
        "ignore": ignore.into_list(),
    });
    if let Some(cache) = cache_scheme(inventory) {
        config["kv_cache_scheme"] = cache;
    }
    config
}

/// The modules outside the units, and convolutions, that have a plain matrix or a plain stack of experts.
pub(crate) fn other_plain_modules(inventory: &Inventory) -> impl Iterator<Item = &str> {
    let is_other = |tensor: &&_| [Role::Other, Role::Small].contains(&inventory.role_of(tensor));
    let plain = inventory.checkpoint.tensors().filter(is_other).filter(|tensor| tensor.spec.shape.len() > 1);
    plain.filter(|tensor| tensor.weight_scalar().is_ok()).filter_map(|tensor| {
        let (module, last) = tensor.name().rsplit_once('.')?;
        (last == "weight" || module.ends_with(".experts")).then_some(module)
    })
}

/// How the source says that engines should round their cache, which every output keeps.
pub(crate) fn cache_scheme(inventory: &Inventory) -> Option<Value> {
    let settings = &inventory.checkpoint.quantization.settings;
    let declared = &settings["kv_cache_scheme"];
    if declared["strategy"].is_string() {
        return Some(declared.clone());
    }
    (declared["num_bits"] == 8 || settings["kv_cache_quant_algo"] == "FP8")
        .then(|| json!({"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": true, "dynamic": false}))
}
