//! The options of `quantize`. One definition serves the command line and TOML recipes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use latentq_checkpoint::read_toml_text;
use latentq_codec::Format;
use latentq_export::Engine;
use latentq_model::Role;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Bytes, CalibrationOptions, DeviceOptions, Method};

/// The format of activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Activations {
    /// Unquantized.
    Source,
    /// NVFP4 wherever the weights are, with calibrated global scales (W4A4).
    Nvfp4,
}

/// Fixes the format of the units that it matches. All that it gives must match.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// Whole module or tensor names, where `*` stands for anything.
    pub tensors: Option<String>,
    /// A role.
    #[serde(default, deserialize_with = "role_in_any_case")]
    pub role: Option<Role>,
    /// Layer numbers; negative ones count from the end.
    pub layers: Option<Vec<i64>>,
    /// A format, or `source`.
    pub format: String,
}

fn role_in_any_case<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Role>, D::Error> {
    let name = Option::<String>::deserialize(deserializer)?.map(|name| name.to_lowercase().replace('_', "-"));
    name.map(|name| Role::deserialize(name.into_deserializer())).transpose()
}

/// Everything that `quantize` can be told. What is left out takes its default.
#[derive(Args, Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
#[command(next_help_heading = "Formats and budgets")]
pub struct Recipe {
    /// The experts' format: nvfp4, mxfp4, int4, int4-g64, int4-g128, int8 or fp8; for llama.cpp also iq4_xs, iq4_nl, q4_k, q6_k or q8_0 [default: nvfp4 where the target loads it; q4_k for llama.cpp]
    #[arg(long)]
    pub format: Option<Format>,
    /// First and last expert-bearing layers that keep 8 bits or more [default: 1]
    #[arg(long, value_name = "N")]
    pub edge_layers: Option<usize>,
    /// Every routed expert in --format, and no other tensor changed
    #[arg(long)]
    pub uniform: bool,
    /// The most that the weight files may take, such as 900MB or 20GiB
    #[arg(long, value_name = "BYTES")]
    pub size: Option<Bytes>,
    /// The same, as bits for each parameter of the whole model
    #[arg(long, value_name = "B")]
    pub bits: Option<f64>,
    /// The smallest model whose measured KL stays under this; exits 1 if it is missed
    #[arg(long, value_name = "X")]
    pub max_kl: Option<f64>,
    /// Whose load rules bind the plan [default: llama.cpp for -o FILE.gguf, else vLLM's rules on schemes]
    #[arg(long, ignore_case = true)]
    pub target: Option<Engine>,
    /// The GPUs that the target will split each matrix across
    #[arg(long, value_name = "N")]
    pub tensor_parallel: Option<usize>,
    /// The format of activations [default: source]
    #[arg(long, ignore_case = true)]
    pub activations: Option<Activations>,
    /// Plan from this output of `analyze`, without measuring again
    #[arg(long, value_name = "FILE")]
    pub sensitivity: Option<PathBuf>,
    /// Text for the final score; repeatable [default: text that calibration did not see]
    #[arg(long, value_name = "FILE")]
    pub text: Vec<PathBuf>,
    /// The most data in one weight file [default: 5GB]
    #[arg(long, value_name = "BYTES")]
    pub shard_size: Option<Bytes>,
    /// Show the plan and its exact size, and write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Replace an earlier output
    #[arg(long)]
    pub force: bool,
    /// What to calibrate on.
    #[command(flatten)]
    #[serde(flatten)]
    pub data: CalibrationOptions,
    /// Where to compute.
    #[command(flatten)]
    #[serde(flatten)]
    pub compute: DeviceOptions,
    /// Overrides, of which the last that matches a unit wins.
    #[arg(skip)]
    pub rule: Vec<Rule>,
}

fn is_set(value: &Value) -> bool {
    !matches!(value, Value::Null | Value::Bool(false)) && value.as_array().is_none_or(|list| !list.is_empty())
}

impl Recipe {
    fn entries(&self) -> serde_json::Map<String, Value> {
        serde_json::from_value(serde_json::json!(self)).expect("a structure is an object")
    }

    /// Reads a TOML file, or the stock recipe of that name. Its paths are relative to its own folder.
    pub fn read(path: &Path) -> Result<Self> {
        let stock = latentq_calibration::RECIPES.iter().find(|(name, _)| path == Path::new(name) && !path.is_file());
        let text = stock.map_or_else(|| read_toml_text(path), |(_, text)| Ok((*text).into()))?;
        let mut recipe = Self::parse(&text).with_context(|| format!("{} is not a valid recipe", path.display()))?;
        let calibration =
            recipe.data.calibration.iter_mut().filter(|file| file.as_os_str() != crate::forward::text::SELF);
        let files = calibration.chain(&mut recipe.text).chain(&mut recipe.sensitivity);
        for file in files.chain(&mut recipe.data.spill_folder) {
            *file = path.with_file_name("").join(&*file);
        }
        Ok(recipe)
    }

    fn parse(text: &str) -> Result<Self> {
        let (known, mut table) = (Self::default().entries(), toml::Table::new());
        for (spelling, mut value) in text.parse::<toml::Table>()? {
            let key = spelling.to_lowercase().replace('_', "-");
            let keys: Vec<_> = known.keys().map(String::as_str).collect();
            let default =
                known.get(&key).with_context(|| format!("unknown key `{spelling}`; use one of {}", keys.join(", ")))?;
            match &mut value {
                toml::Value::String(_) if default.is_array() => value = toml::Value::Array(vec![value]),
                toml::Value::String(name) if !["sensitivity", "spill-folder"].contains(&key.as_str()) => {
                    name.make_ascii_lowercase()
                }
                _ => {}
            }
            // Key by key, since an error inside a flattened structure would not say where it is.
            toml::Table::from_iter([(key.clone(), value.clone())])
                .try_into::<Self>()
                .map_err(|error| anyhow!("in `{spelling}`: {}", error.message()))?;
            ensure!(table.insert(key, value).is_none(), "`{spelling}` is given twice");
        }
        Ok(table.try_into()?)
    }

    /// This recipe, with `base` filling in what it leaves out.
    pub fn over(&self, base: &Self) -> Result<Self> {
        let (mut entries, own) = (base.entries(), self.entries());
        if self.uniform || self.has_budget() {
            entries.retain(|key, _| !["uniform", "size", "bits", "max-kl"].contains(&key.as_str()));
        }
        entries.extend(own.into_iter().filter(|(_, value)| is_set(value)));
        Ok(serde_json::from_value(entries.into())?)
    }

    /// What decides the output's bytes, with files by name alone.
    pub(crate) fn for_manifest(&self) -> Value {
        let mut recipe = Self { force: false, ..self.clone() };
        for file in recipe.data.calibration.iter_mut().chain(&mut recipe.text).chain(&mut recipe.sensitivity) {
            *file = file.file_name().unwrap_or_default().into();
        }
        recipe.data.spill_folder = None;
        let DeviceOptions { seed, precision, .. } = self.compute;
        recipe.compute = DeviceOptions { seed, precision, ..DeviceOptions::default() };
        recipe.entries().into_iter().filter(|(_, value)| is_set(value)).collect()
    }

    /// Whether the planner has a budget to spend.
    pub fn has_budget(&self) -> bool {
        self.size.is_some() || self.bits.is_some() || self.max_kl.is_some()
    }

    /// Whether it is a dry run that has nothing to measure, and so needs no weights.
    pub fn reads_only_headers(&self) -> bool {
        self.dry_run && !self.is_calibrated() && self.sensitivity.is_none()
    }

    pub(crate) fn is_calibrated(&self) -> bool {
        self.data.method != Some(Method::Nearest)
    }

    pub(crate) fn rounds_activations(&self) -> bool {
        self.activations == Some(Activations::Nvfp4)
    }

    /// Refuses options that contradict each other.
    pub(crate) fn check(&self) -> Result<()> {
        let is_positive = |value: Option<f64>| value.is_none_or(|value| value.is_finite() && value > 0.0);
        ensure!(is_positive(self.bits) && is_positive(self.max_kl), "--bits and --max-kl must be positive numbers");
        ensure!(
            self.tensor_parallel.is_none_or(|ranks| (1..=1024).contains(&ranks)),
            "--tensor-parallel must be from 1 to 1024"
        );
        ensure!(self.size.is_none() || self.bits.is_none(), "--size and --bits both give a size; keep one");
        ensure!(
            !(self.uniform && self.has_budget()),
            "--uniform leaves nothing for a budget to choose; drop one of them"
        );
        ensure!(
            !self.uniform || self.edge_layers.unwrap_or(0) == 0,
            "--uniform has no edge layers; drop it or --edge-layers"
        );
        let needs_model = [("--max-kl", self.max_kl.is_some()), ("--activations nvfp4", self.rounds_activations())];
        for (option, _) in needs_model.into_iter().filter(|(_, given)| *given) {
            ensure!(self.is_calibrated(), "{option} needs a forward pass, which --method nearest skips");
        }
        let is_nvfp4 = self.format.is_none_or(|format| format == Format::Nvfp4);
        ensure!(is_nvfp4 || !self.rounds_activations(), "--activations nvfp4 needs --format nvfp4");
        Ok(())
    }
}
