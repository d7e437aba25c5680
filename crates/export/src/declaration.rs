//! What a folder's config says of each module, in any dialect, and where its tensors say otherwise.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};
use fancy_regex::Regex;
use indexmap::IndexMap;
use latentq_checkpoint::{Dialect, Grain, Matrix};
use latentq_codec::{Element, Scalar};
use latentq_model::{Inventory, Role};
use rayon::prelude::*;
use serde_json::Value;

use crate::compressed_tensors::other_plain_modules;
use crate::{Inputs, Scheme, modelopt};

/// Loaders add, drop and rename these at the start of a module's name.
pub(crate) const OUTER_MODULES: [&str; 3] = ["model", "language_model", "backbone"];

fn inner_name(mut module: &str) -> &str {
    while let Some((_, rest)) = module.split_once('.').filter(|(first, _)| OUTER_MODULES.contains(first)) {
        module = rest;
    }
    module
}

/// A module's name, and then that of each module around it.
fn lineage(module: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(inner_name(module)), |module| Some(module.rsplit_once('.')?.0))
}

/// A list of targets or of exclusions.
#[derive(Default)]
struct Names {
    exact: HashSet<String>,
    /// Whether an exact name also stands for the modules within it.
    covers_children: bool,
    patterns: Vec<Regex>,
    every_linear: bool,
}

impl Names {
    fn read(list: &Value, dialect: Dialect) -> Result<Self> {
        let mut names = Self { covers_children: dialect != Dialect::CompressedTensors, ..Self::default() };
        for entry in list.as_array().into_iter().flatten().filter_map(Value::as_str) {
            let pattern = match entry.strip_prefix("re:") {
                Some(regex) => format!("^(?:{})", regex.replace(r"\Z", "$")),
                None if entry.contains('*') => {
                    let glob = regex::escape(inner_name(entry)).replace(r"\*", ".*");
                    format!(r"^(?:(?:{})\.)*{glob}$", OUTER_MODULES.join("|"))
                }
                None if entry == "Linear" => {
                    names.every_linear = true;
                    continue;
                }
                None => {
                    names.exact.insert(inner_name(entry).into());
                    continue;
                }
            };
            let unreadable =
                || format!("`quantization_config` in config.json has `{entry}`, which is not a valid pattern");
            names.patterns.push(Regex::new(&pattern).with_context(unreadable)?);
        }
        Ok(names)
    }

    fn contains(&self, module: &str, is_linear: bool) -> bool {
        (self.every_linear && is_linear)
            || lineage(module)
                .take(if self.covers_children { usize::MAX } else { 1 })
                .any(|name| self.exact.contains(name))
            || self.patterns.iter().any(|pattern| pattern.is_match(module).unwrap_or(false))
    }
}

struct Group {
    name: String,
    /// None for one that we cannot store or read.
    scheme: Option<Scheme>,
    targets: Names,
}

/// A config's schemes, and which modules they are for. The default declares nothing.
#[derive(Default)]
pub struct Declaration {
    groups: Vec<Group>,
    ignored: Names,
    /// Whether a module that is neither a target nor ignored is an oversight.
    is_exhaustive: bool,
}

/// One way in which a config differs from the tensors.
pub(crate) struct Disagreement {
    pub text: String,
    /// Whether it only leaves a plain module unmentioned, which most loaders take to mean plain.
    pub is_omission: bool,
    /// Whether the module is one that the text model does not use.
    pub is_carried: bool,
    /// Whether it is part of a draft head, which engines quantize as they do the model's own layers.
    pub is_in_draft_head: bool,
}

fn parse_element(arguments: &Value) -> Option<Element> {
    match (arguments["type"].as_str().unwrap_or("int"), arguments["num_bits"].as_u64().unwrap_or(8)) {
        ("float", 4) => Some(Element::E2m1),
        ("float", 8) => Some(Element::E4m3),
        ("int", 4) => Some(Element::Int4),
        ("int", 8) => Some(Element::Int8),
        _ => None,
    }
}

fn parse_tile(tile: &Value) -> Option<Grain> {
    serde_json::from_value(tile.clone()).ok().map(Grain::Tile)
}

fn parse_group(group: &Value, top_format: &Value) -> Option<Scheme> {
    let (weights, inputs) =
        (Some(&group["weights"]).filter(|weights| weights.is_object())?, &group["input_activations"]);
    let (element, size) = (parse_element(weights)?, weights["group_size"].as_u64().map(|size| size as usize));
    let (grain, scale) =
        match (weights["strategy"].as_str().unwrap_or(if size.is_some() { "group" } else { "tensor" }), element) {
            ("tensor", _) => (Grain::Tensor, None),
            ("channel", _) => (Grain::Row, None),
            ("block", _) => (parse_tile(&weights["block_structure"])?, None),
            ("tensor_group", _) => (Grain::Group(size?), Some(Scalar::E4m3)),
            ("group", _) => {
                let is_power = element == Element::E2m1 || weights["scale_dtype"] == "torch.uint8";
                (Grain::Group(size?), is_power.then_some(Scalar::E8m0))
            }
            _ => return None,
        };
    let format = group["format"].as_str().or(top_format.as_str()).unwrap_or_default();
    let inputs = match &inputs["dynamic"] {
        _ if inputs.is_null() => Inputs::Plain,
        Value::Bool(true) => Inputs::Dynamic(parse_element(inputs)?),
        _ => Inputs::Static,
    };
    let signed_bytes = ["int-quantized", "naive-quantized"].contains(&format) && element.is_integer();
    Some(Scheme { element, grain, scale, zero_points: weights["symmetric"] == false, signed_bytes, inputs })
}

impl Declaration {
    /// Reads a checkpoint's config.
    pub fn read(inventory: &Inventory) -> Result<Self> {
        let (dialect, settings) =
            (inventory.checkpoint.quantization.dialect, &inventory.checkpoint.quantization.settings);
        let members = |key: &str| settings[key].as_object().into_iter().flatten();
        let for_all = |name: &Value, scheme| {
            vec![Group { name: name.to_string(), scheme, targets: Names { every_linear: true, ..Names::default() } }]
        };
        let groups = match dialect {
            Dialect::Plain | Dialect::Gguf => Vec::new(),
            Dialect::Unknown => bail!(
                "`quant_method` in config.json is {}, which is not implemented; start from the unquantized model",
                settings["quant_method"]
            ),
            Dialect::CompressedTensors => {
                let group = |(name, group): (&String, &Value)| {
                    let (scheme, targets) =
                        (parse_group(group, &settings["format"]), Names::read(&group["targets"], dialect)?);
                    Ok(Group { name: name.clone(), scheme, targets })
                };
                members("config_groups").map(group).collect::<Result<_>>()?
            }
            Dialect::Modelopt if settings["quant_algo"] == modelopt::MIXED => {
                let mut groups = IndexMap::new();
                for (module, layer) in members("quantized_layers") {
                    let (name, scheme) = (layer["quant_algo"].to_string(), modelopt::parse(layer));
                    let new = || Group { name, scheme, targets: Names { covers_children: true, ..Names::default() } };
                    groups.entry(scheme).or_insert_with(new).targets.exact.insert(inner_name(module).into());
                }
                groups.into_values().collect()
            }
            Dialect::Modelopt => for_all(&settings["quant_algo"], modelopt::parse(settings)),
            Dialect::BlockFp8 => {
                let inputs = if settings["activation_scheme"] == "static" {
                    Inputs::Static
                } else {
                    Inputs::Dynamic(Element::E4m3)
                };
                let grain = parse_tile(&settings["weight_block_size"]).unwrap_or(Grain::Tensor);
                for_all(
                    &settings["quant_method"],
                    Some(Scheme::weights(Element::E4m3, grain, None).with_inputs(inputs)),
                )
            }
        };
        let lists = ["ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert"];
        let ignored = lists.iter().filter_map(|key| settings[key].as_array()).flatten().cloned();
        let mut ignored = Names::read(&ignored.collect(), dialect)?;
        // Loaders of this dialect never quantize the head.
        ignored.exact.extend((dialect == Dialect::BlockFp8).then(|| "lm_head".to_owned()));
        Ok(Self { is_exhaustive: dialect == Dialect::CompressedTensors && !groups.is_empty(), groups, ignored })
    }

    /// The groups that a module is in, unless it is ignored.
    fn groups_of(&self, module: &str, is_linear: bool) -> Option<Vec<&Group>> {
        let groups = self.groups.iter().filter(|group| group.targets.contains(module, is_linear));
        (!self.ignored.contains(module, is_linear)).then(|| groups.collect())
    }

    /// A matrix's scheme, if it is quantized: what its tensors say, and what only the config can say of its inputs.
    pub fn scheme_of(&self, matrix: &Matrix) -> Option<Scheme> {
        let stored = Scheme::of(matrix)?;
        let is_dynamic = |group: &Group| matches!(group.scheme, Some(Scheme { inputs: Inputs::Dynamic(_), .. }));
        let groups = self.groups.iter().any(is_dynamic).then(|| self.groups_of(&matrix.module, true)).flatten();
        let declared =
            groups.into_iter().flatten().filter_map(|group| group.scheme).find(|scheme| scheme.describes(matrix));
        Some(declared.unwrap_or(stored))
    }

    /// `matrix` is none for a plain module outside the units.
    fn disagreement(&self, module: &str, role: Role, matrix: Option<&Matrix>) -> Option<Disagreement> {
        // Engines do not build these from their linear class.
        let is_router = role == Role::Router || (role == Role::Other && module.ends_with("gate"));
        let is_linear = !is_router && role != Role::Embedding;
        let quantized = matrix.filter(|matrix| matrix.layout().is_some());
        let (problem, is_omission) =
            match (quantized, self.groups_of(module, is_linear || quantized.is_some()).as_deref()) {
                (None, None) => return None,
                (None, Some([]))
                    if !self.is_exhaustive
                        || (!is_linear && self.groups.iter().any(|group| group.targets.every_linear)) =>
                {
                    return None;
                }
                (Some(matrix), Some([group])) if group.scheme.is_some_and(|scheme| scheme.describes(matrix)) => {
                    return None;
                }
                (None, Some([])) => ("leaves it out of `ignore`".into(), true),
                (_, None | Some([])) => ("gives it no scheme".into(), false),
                (_, Some([group])) => (format!("gives it the scheme of {}", group.name), false),
                (_, Some(groups)) => (format!("puts it in {} groups", groups.len()), false),
            };
        let format = matrix.map_or_else(|| "plain weights".into(), Matrix::format_name);
        let text = format!("`{module}` is stored as {format}, but config.json {problem}");
        Some(Disagreement {
            text,
            is_omission,
            is_carried: role == Role::Other,
            is_in_draft_head: inner_name(module).starts_with("mtp."),
        })
    }

    pub(crate) fn disagreements(&self, inventory: &Inventory) -> Result<Vec<Disagreement>> {
        if inventory.checkpoint.quantization.dialect == Dialect::Gguf {
            return Ok(Vec::new());
        }
        let in_units = inventory.units.par_iter().filter_map(|unit| {
            let role =
                if unit.role == Role::Other && unit.name.contains("embed") { Role::Embedding } else { unit.role };
            let found = unit.matrices().find_map(|matrix| self.disagreement(&matrix.module, role, Some(matrix)))?;
            Some(Disagreement { is_carried: false, ..found })
        });
        let mut found: Vec<_> = in_units.collect();
        for matrix in inventory.carried() {
            let matrix = matrix?;
            found.extend(self.disagreement(&matrix.module, Role::Other, Some(&matrix)));
        }
        if inventory.family != Inventory::UNKNOWN {
            let is_matrix = |module: &&str| {
                let weight = inventory.checkpoint.get(&format!("{module}.weight"));
                weight.is_none_or(|weight| weight.spec.shape.len() == 2 && inventory.role_of(weight) == Role::Other)
            };
            let plain = other_plain_modules(inventory).filter(is_matrix).filter(|module| !module.contains("embed"));
            found.extend(plain.filter_map(|module| self.disagreement(module, Role::Other, None)));
        }
        Ok(found)
    }
}

/// Every unit, and every carried matrix, that a folder's config describes otherwise than its tensors are.
pub fn disagreements(inventory: &Inventory) -> Result<Vec<String>> {
    Ok(Declaration::read(inventory)?.disagreements(inventory)?.into_iter().map(|found| found.text).collect())
}
