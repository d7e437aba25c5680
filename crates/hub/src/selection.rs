//! Which of a repository's files make up the model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::cache::is_plain_name;

const INDEX: &str = "model.safetensors.index.json";

/// Configuration, tokenizers, templates, model code and notices. Listing these keeps every other weight format out.
const SIDE_EXTENSIONS: [&str; 9] = ["json", "jinja", "txt", "model", "tiktoken", "py", "md", "yaml", "yml"];
const NOTICES: [&str; 3] = ["LICENSE", "LICENCE", "NOTICE"];

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The top-level files that go with the weights, the safetensors index among them.
pub fn side_files(files: &[String]) -> Vec<String> {
    let is_side_file = |name: &str| match name.rsplit_once('.') {
        Some(_) if name.ends_with(".index.json") => name == INDEX,
        Some((_, extension)) => SIDE_EXTENSIONS.contains(&extension),
        None => NOTICES.iter().any(|notice| name.starts_with(notice)),
    };
    files.iter().filter(|name| is_plain_name(name) && is_side_file(name)).cloned().collect()
}

/// Those of the side files that opening a checkpoint reads.
pub fn configs(files: &[String]) -> Vec<String> {
    files
        .iter()
        .filter(|name| ["config.json", "hf_quant_config.json", INDEX].contains(&name.as_str()))
        .cloned()
        .collect()
}

/// The top-level safetensors files.
pub fn safetensors(files: &[String]) -> Vec<String> {
    files.iter().filter(|name| is_plain_name(name) && name.ends_with(".safetensors")).cloned().collect()
}

/// The weights among `files`: those in the index, if `snapshot` has one.
pub fn weights(files: &[String], snapshot: &Path) -> Result<Vec<String>> {
    let mut available = safetensors(files);
    let path = snapshot.join(INDEX);
    if !path.exists() {
        // Mistral's repositories carry the same weights twice, once under this name.
        if available.iter().any(|name| name == "model.safetensors") {
            available.retain(|name| !name.starts_with("consolidated"));
        }
        return Ok(available);
    }
    let read = || -> Result<Index> { Ok(serde_json::from_slice(&std::fs::read(&path)?)?) };
    let index = read().with_context(|| format!("{} is not a safetensors index", path.display()))?;
    let shards: BTreeSet<String> = index.weight_map.into_values().collect();
    for shard in &shards {
        ensure!(available.contains(shard), "{INDEX} names {shard}, which is not among the top-level safetensors files");
    }
    Ok(shards.into_iter().collect())
}
