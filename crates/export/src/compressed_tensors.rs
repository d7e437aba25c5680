//! The `quantization_config` of the compressed-tensors layout: derived from tensors, and checked against them.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use latentq_checkpoint::Matrix;
use latentq_codec::{Element, Layout, Scalar};
use latentq_model::{Inventory, Role};
use rayon::prelude::*;
use regex::RegexSet;
use serde_json::{Map, Value, json};

/// How a module is quantized, as far as a config says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    element: Element,
    /// None for one scale a row.
    group: Option<usize>,
    has_global_scale: bool,
    rounds_inputs: bool,
}

impl Scheme {
    /// The scheme of weights with this layout.
    pub fn new(layout: Layout, rounds_inputs: bool) -> Self {
        let group = (layout.element != Element::E4m3 || layout.block < layout.columns).then_some(layout.block);
        Self { element: layout.element, group, has_global_scale: layout.scale == Scalar::E4m3, rounds_inputs }
    }

    /// A matrix's scheme, if it is quantized.
    pub fn of(matrix: &Matrix) -> Option<Self> {
        matrix.layout().map(|layout| Self::new(layout, matrix.has_input_scale()))
    }

    fn format(self) -> &'static str {
        match self.element {
            Element::E2m1 if self.has_global_scale => "nvfp4-pack-quantized",
            Element::E2m1 => "mxfp4-pack-quantized",
            Element::E4m3 => "float-quantized",
            Element::Int4 | Element::Int8 => "pack-quantized",
        }
    }

    fn arguments(self, dynamic: Value) -> Value {
        let mut arguments = json!({
            "num_bits": self.element.bits(),
            "type": if self.element.is_integer() { "int" } else { "float" },
            "strategy": if self.has_global_scale { "tensor_group" } else if self.group.is_some() { "group" } else { "channel" },
            "group_size": self.group,
            "symmetric": true,
            "dynamic": dynamic,
        });
        if self.element == Element::E2m1 {
            arguments["scale_dtype"] = if self.has_global_scale { "torch.float8_e4m3fn" } else { "torch.uint8" }.into();
        }
        arguments
    }

    fn group_config(self, targets: Vec<String>) -> Value {
        let inputs = self.rounds_inputs.then(|| self.arguments("local".into()));
        json!({"targets": targets, "weights": self.arguments(false.into()), "input_activations": inputs, "format": self.format()})
    }

    fn is_described_by(self, group: &Value) -> bool {
        let (own, given) = (self.arguments(false.into()), &group["weights"]);
        let static_inputs = group["input_activations"]["dynamic"] == "local";
        ["num_bits", "type", "strategy", "group_size"].iter().all(|key| own[key] == given[key])
            && static_inputs == self.rounds_inputs
    }
}

/// Module names gathered into a few regexes: layer numbers are listed, and expert numbers left open.
#[derive(Default)]
struct Patterns {
    layers: IndexMap<(String, String), BTreeSet<usize>>,
    exact: Vec<String>,
}

impl Patterns {
    /// Engines rename the outermost modules as they load, so those are left open too.
    fn add(&mut self, module: &str) {
        let parts: Vec<_> =
            module.split('.').skip_while(|part| ["model", "language_model", "backbone"].contains(part)).collect();
        let first_number = parts.iter().position(|part| part.parse::<usize>().is_ok()).unwrap_or(parts.len());
        let (before, rest) = parts.split_at(first_number);
        let before = format!(".*{}", regex::escape(&before.join(".")));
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
pub fn quantization_config(inventory: &Inventory, schemes: &[Option<Scheme>]) -> Value {
    let (mut groups, mut ignore) = (IndexMap::<Scheme, Patterns>::new(), Patterns::default());
    let mut units: Vec<_> = inventory.units.iter().zip(schemes).collect();
    // transformers gives all experts the scheme of the first group that mentions any.
    units.sort_by_key(|(unit, _)| unit.role != Role::Experts);
    for &(unit, scheme) in &units {
        let patterns = scheme.map_or(&mut ignore, |scheme| groups.entry(scheme).or_default());
        for matrix in unit.linears().into_iter().flat_map(|linear| linear.parts_of(0..1)) {
            if inventory.family == Inventory::UNKNOWN {
                patterns.exact.push(matrix.module.clone())
            } else {
                patterns.add(&matrix.module)
            }
        }
    }
    if inventory.family != Inventory::UNKNOWN {
        let rest = inventory.checkpoint.tensors().filter(|tensor| tensor.spec.shape.len() > 1);
        let rest =
            rest.filter(|tensor| inventory.role_of(tensor) == Role::Other || inventory.role_of(tensor) == Role::Small);
        rest.filter_map(|tensor| tensor.name().strip_suffix(".weight")).for_each(|module| ignore.add(module));
    }
    if !inventory.checkpoint.has_matrix("lm_head") && inventory.units.iter().all(|unit| unit.role != Role::Head) {
        ignore.add("lm_head");
    }

    let formats: BTreeSet<_> = groups.keys().map(|scheme| scheme.format()).collect();
    // Under this name at the top, engines take every expert of Kimi K3 for MXFP4 and everything else for unquantized.
    let misleads = |format| {
        let has_experts = inventory.bulk_role() == Role::Experts;
        format == "mxfp4-pack-quantized"
            && has_experts
            && units.iter().any(|(unit, scheme)| (unit.role == Role::Experts) != scheme.is_some())
    };
    let format =
        formats.first().copied().filter(|&format| formats.len() == 1 && !misleads(format)).unwrap_or("mixed-precision");
    let groups = groups
        .into_iter()
        .enumerate()
        .map(|(index, (scheme, targets))| (format!("group_{index}"), scheme.group_config(targets.into_list())));
    json!({
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": groups.collect::<Map<_, _>>(),
        "ignore": ignore.into_list(),
    })
}

/// Targets or ignore entries, matched as compressed-tensors matches them.
fn matcher(list: &Value) -> Result<RegexSet> {
    let entries = list.as_array().into_iter().flatten().filter_map(Value::as_str);
    let regexes = entries.map(|entry| match entry.strip_prefix("re:") {
        Some(regex) => format!("^(?:{regex})"),
        None if entry == "Linear" => String::new(),
        None => format!("^{}$", regex::escape(entry)),
    });
    RegexSet::new(regexes).context("`quantization_config` in config.json has a pattern that cannot be read")
}

/// Every unit that a folder's config describes otherwise than its tensors are.
pub fn disagreements(inventory: &Inventory) -> Result<Vec<String>> {
    let config = inventory.checkpoint.config.quantization().unwrap_or(&Value::Null);
    let groups = config["config_groups"].as_object().into_iter().flatten();
    let groups: Vec<_> =
        groups.map(|(name, group)| Ok((name, group, matcher(&group["targets"])?))).collect::<Result<_>>()?;
    let ignore = matcher(&config["ignore"])?;
    let disagreement = |matrix: &Matrix| {
        let (module, ignored) = (&matrix.module, ignore.is_match(&matrix.module));
        let matched: Vec<_> = groups.iter().filter(|(.., targets)| !ignored && targets.is_match(module)).collect();
        let problem = match (Scheme::of(matrix), &matched[..]) {
            (None, []) if ignored || groups.is_empty() => return None,
            (Some(scheme), [(_, group, _)]) if scheme.is_described_by(group) => return None,
            (None, []) => "leaves it out of `ignore`".into(),
            (_, []) => "gives it no scheme".into(),
            (_, [(name, ..)]) => format!("gives it the scheme of {name}"),
            _ => format!("puts it in {} groups", matched.len()),
        };
        Some(format!("`{module}` is stored as {}, but config.json {problem}", matrix.format_name()))
    };
    Ok(inventory.units.par_iter().filter_map(|unit| unit.matrices().find_map(disagreement)).collect())
}
