//! Which dialect a folder's configs declare.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::modelopt;
use crate::{ConfigFile, read_json};

/// A family of tensor names and config keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// No quantization is declared.
    Plain,
    /// That of llm-compressor, and our own.
    CompressedTensors,
    /// NVIDIA's.
    Modelopt,
    /// DeepSeek's FP8, with a scale for each tile.
    BlockFp8,
    /// llama.cpp's.
    Gguf,
    /// Any other, such as GPTQ or AWQ.
    Unknown,
}

impl fmt::Display for Dialect {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self {
            Self::Plain => "plain",
            Self::CompressedTensors => "compressed-tensors",
            Self::Modelopt => "modelopt",
            Self::BlockFp8 => "fp8",
            Self::Gguf => "gguf",
            Self::Unknown => "unknown",
        })
    }
}

/// What a checkpoint declares. Modules are read by their tensors, since published configs leave some out.
#[derive(Clone, Debug)]
pub struct Quantization {
    /// Its dialect.
    pub dialect: Dialect,
    /// Its `quantization_config`, or the `quantization` of ModelOpt's own file.
    pub settings: Value,
    /// The rows and columns that share a scale in block FP8.
    pub(crate) tile: [usize; 2],
}

impl Quantization {
    /// The tile of every published checkpoint, and the only one that ModelOpt has.
    pub const USUAL_TILE: [usize; 2] = [128, 128];

    pub(crate) fn of(dialect: Dialect) -> Self {
        Self { dialect, settings: Value::Null, tile: Self::USUAL_TILE }
    }

    pub(crate) fn read(folder: &Path, config: &ConfigFile) -> Result<Self> {
        let separate = folder.join(modelopt::CONFIG);
        let declared = match config.quantization() {
            Some(settings) => settings.clone(),
            None if separate.is_file() => read_json(&separate)?,
            None => return Ok(Self::of(Dialect::Plain)),
        };
        let settings = declared.get("quantization").unwrap_or(&declared).clone();
        let dialect = match declared["quant_method"].as_str() {
            Some("compressed-tensors") => Dialect::CompressedTensors,
            Some("fp8") => Dialect::BlockFp8,
            _ if settings["quant_algo"].is_string() => Dialect::Modelopt,
            _ => Dialect::Unknown,
        };
        let path = folder.join(ConfigFile::NAME);
        ensure!(
            !rotates_at_run_time(&settings),
            "`transform_config` in {} rotates activations at run time, which is not implemented; use the source model",
            path.display()
        );
        let tile = declared_tile(&settings).with_context(|| {
            format!("`quantization_config` in {} must give one block size, such as [128, 128]", path.display())
        })?;
        Ok(Self { dialect, settings, tile })
    }
}

fn members(object: &Value) -> impl Iterator<Item = &Value> {
    object.as_object().into_iter().flat_map(|members| members.values())
}

fn declared_tile(settings: &Value) -> Option<[usize; 2]> {
    let groups = members(&settings["config_groups"]).map(|group| &group["weights"]["block_structure"]);
    let mut tiles = groups.chain([&settings["weight_block_size"]]).filter(|tile| !tile.is_null());
    let Some(first) = tiles.next() else { return Some(Quantization::USUAL_TILE) };
    let tile: [usize; 2] = serde_json::from_value(first.clone()).ok()?;
    (!tile.contains(&0) && tiles.all(|other| other == first)).then_some(tile)
}

fn rotates_at_run_time(settings: &Value) -> bool {
    let groups = members(&settings["transform_config"]["config_groups"]);
    let mut uses = groups.filter_map(|group| group["apply"].as_array()).flatten();
    uses.any(|used| !used["location"].as_str().is_some_and(|location| location.starts_with("weight")))
}
