//! What a byte-level BPE tokenizer consists of, for formats that carry their own copy.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::chat_template::ChatTemplate;
use crate::text_blocks::read_whole;
use crate::tiktoken;
use crate::tokenizer::vocabulary_file;
use crate::tokenizer_config::TokenizerConfig;

/// How GPT-2 splits text, which is what a `ByteLevel` step does unless it is told not to.
pub const GPT2_PATTERN: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

/// How a token came to be in a vocabulary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// It is a byte or a merge.
    Learned,
    /// It is matched whole, and is text.
    Added,
    /// It is matched whole, and is markup.
    Special,
}

/// A tokenizer's parts.
#[derive(Clone, Debug, Default)]
pub struct Vocabulary {
    /// Each id's spelling and kind. Learned tokens are spelt in GPT-2's characters for bytes.
    pub tokens: BTreeMap<usize, (String, TokenKind)>,
    /// The two halves of each merge with a space between, in order of rank.
    pub merges: Vec<String>,
    /// The patterns that split text, in turn.
    pub patterns: Vec<String>,
    /// Whether a word that is a token is taken whole, whatever merging would give.
    pub looks_words_up: bool,
    /// Whether text is normalized to NFC first.
    pub composes: bool,
    /// The token that every text starts with, if there is one.
    pub prefix: Option<usize>,
    /// Chat templates by name. The general one is `default`.
    pub chat_templates: BTreeMap<String, String>,
    /// Spellings by setting, such as `eos_token`.
    named: BTreeMap<String, String>,
}

/// The steps of a normalizer, a pre-tokenizer or a post-processor.
fn steps<'a>(stage: &'a Value, key: &str) -> Vec<&'a Value> {
    match stage[key].as_array() {
        Some(inner) => inner.iter().flat_map(|step| steps(step, key)).collect(),
        None => Vec::from_iter(Some(stage).filter(|stage| !stage.is_null())),
    }
}

fn split_pattern(step: &Value) -> Result<Option<String>> {
    Ok(Some(match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
        (Some("ByteLevel"), _) if step["add_prefix_space"] != true && step["use_regex"] == false => return Ok(None),
        (Some("ByteLevel"), _) if step["add_prefix_space"] != true => GPT2_PATTERN.into(),
        (Some("Digits"), _) if step["individual_digits"] == true => r"\p{N}".into(),
        (Some("Split"), Some(pattern)) if step["behavior"] == "Isolated" && step["invert"] != true => pattern.into(),
        (Some("Split"), Some(pattern)) if step["behavior"] == "Removed" && step["invert"] == true => pattern.into(),
        _ => bail!("its pre-tokenizer has the step {step}"),
    }))
}

impl Vocabulary {
    /// Reads a model's folder. It fails on a tokenizer that does more than these parts say.
    pub fn read(folder: &Path) -> Result<Self> {
        let (path, config) = (vocabulary_file(folder)?, TokenizerConfig::read(folder)?);
        let text = read_whole(&path)?;
        let parsed = match path.ends_with(tiktoken::FILE) {
            true => tiktoken::vocabulary(&text, &config.added_tokens()?),
            false => serde_json::from_str(&text).map_err(Into::into).and_then(|file| Self::from_json(&file)),
        };
        let mut vocabulary = parsed.with_context(|| format!("{} is not a plain byte-level BPE", path.display()))?;
        vocabulary.named = config.named_tokens().map(|(name, token)| (name.into(), token.into())).collect();
        vocabulary.chat_templates =
            ChatTemplate::find(folder, &config)?.map(ChatTemplate::into_sources).unwrap_or_default();
        Ok(vocabulary)
    }

    fn from_json(file: &Value) -> Result<Self> {
        let (model, splits) = (&file["model"], steps(&file["pre_tokenizer"], "pretokenizers"));
        let is_byte_level = splits.iter().any(|step| step["type"] == "ByteLevel");
        ensure!(model["merges"].is_array() && is_byte_level, "it has no merges, or no `ByteLevel` step");
        let normalizers = steps(&file["normalizer"], "normalizers");
        if let Some(step) = normalizers.iter().find(|step| step["type"] != "NFC") {
            bail!("its normalizer has the step {step}");
        }
        let id = |id: &Value| Some(id.as_u64()? as usize);
        let learned = model["vocab"].as_object().into_iter().flatten();
        let learned = learned.map(|(token, number)| Some((id(number)?, (token.clone(), TokenKind::Learned))));
        let added = file["added_tokens"].as_array().into_iter().flatten().map(|token| {
            let kind = if token["special"] == true { TokenKind::Special } else { TokenKind::Added };
            Some((id(&token["id"])?, (token["content"].as_str()?.into(), kind)))
        });
        let merges = model["merges"].as_array().into_iter().flatten().map(|merge| match merge.as_str() {
            Some(merge) => Some(merge.into()),
            None => Some(format!("{} {}", merge[0].as_str()?, merge[1].as_str()?)),
        });
        let prefix = steps(&file["post_processor"], "processors")
            .into_iter()
            .find_map(|step| id(&step["special_tokens"][step["single"][0]["SpecialToken"]["id"].as_str()?]["ids"][0]));
        Ok(Self {
            tokens: learned.chain(added).collect::<Option<_>>().context("a token has no id")?,
            merges: merges.collect::<Option<_>>().context("a merge is not a pair of tokens")?,
            patterns: splits.into_iter().filter_map(|step| split_pattern(step).transpose()).collect::<Result<_>>()?,
            looks_words_up: model["ignore_merges"] == true,
            composes: !normalizers.is_empty(),
            prefix,
            ..Self::default()
        })
    }

    pub(crate) fn of_ranks(tokens: BTreeMap<usize, (String, TokenKind)>, merges: Vec<String>, pattern: &str) -> Self {
        Self { tokens, merges, patterns: vec![pattern.into()], looks_words_up: true, ..Self::default() }
    }

    /// The id of the token that the tokenizer's settings name `bos`, `eos`, `pad` or `unk`.
    pub fn named(&self, name: &str) -> Option<usize> {
        let spelling = self.named.get(&format!("{name}_token"))?;
        self.tokens.iter().rev().find(|(_, (token, _))| token == spelling).map(|(id, _)| *id)
    }
}
