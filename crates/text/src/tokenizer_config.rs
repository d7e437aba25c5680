//! The side files of a tokenizer: `tokenizer_config.json` and the older `special_tokens_map.json`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use crate::text_blocks::read_whole;

/// The settings beside a vocabulary. Missing files give empty settings.
pub struct TokenizerConfig {
    /// Where `tokenizer_config.json` is, or would be.
    pub path: PathBuf,
    settings: Map<String, Value>,
}

impl TokenizerConfig {
    /// Reads the settings in a model's folder.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer_config.json");
        let mut settings = read_optional_object(&path)?;
        // transformers consults the older file only for configs that predate `added_tokens_decoder`.
        if !settings.contains_key("added_tokens_decoder") {
            settings.extend(read_optional_object(&folder.join("special_tokens_map.json"))?);
        }
        Ok(Self { path, settings })
    }

    /// The `chat_template` setting.
    pub fn chat_template(&self) -> Option<&Value> {
        self.settings.get("chat_template").filter(|template| !template.is_null())
    }

    /// Pairs such as `("eos_token", "</s>")`, which chat templates use as variables.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let settings = self.settings.iter().filter(|(name, _)| name.ends_with("_token"));
        settings.filter_map(|(name, token)| Some((name.as_str(), spelling(token)?)))
    }

    /// The spelling of each id in `added_tokens_decoder`.
    pub fn added_tokens(&self) -> Result<BTreeMap<u32, &str>> {
        let entries = self.settings.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
        entries
            .map(|(id, token)| {
                id.parse().ok().zip(spelling(token)).with_context(|| {
                    format!("{}: added_tokens_decoder.{id} must map a token id to its `content`", self.path.display())
                })
            })
            .collect()
    }
}

/// The JSON object in a file, or an empty one if there is no such file.
pub fn read_optional_object(path: &Path) -> Result<Map<String, Value>> {
    if !path.exists() {
        return Ok(Map::new());
    }
    serde_json::from_str(&read_whole(path)?)
        .with_context(|| format!("{} is not a JSON object; copy it again from the original model", path.display()))
}

/// A token is written either as a string or as an object with a `content`.
fn spelling(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}
