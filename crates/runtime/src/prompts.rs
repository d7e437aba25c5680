//! Prompts from text, from conversations and from JSONL files.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use latentq_checkpoint::read_text;
use latentq_text::Tokenizer;
use serde_json::{Value, json};

use crate::prefixes::shared_length;

/// Tokens to continue.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Prompt {
    /// The ids.
    pub tokens: Vec<u32>,
    /// In a conversation, how many of them the next turn will start with, however the template lays out the reply.
    pub(crate) settled: usize,
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens, settled: 0 }
    }
}

impl Prompt {
    /// Text, after whatever token the tokenizer starts a text with.
    pub fn text(tokenizer: &Tokenizer, text: &str) -> Result<Self> {
        tokenizer.encode_prompt(text).map(Self::from)
    }

    /// Messages such as `{"role": "user", "content": "Hi"}`, through the model's template.
    pub fn chat(tokenizer: &Tokenizer, messages: &[Value], tools: Option<&Value>) -> Result<Self> {
        let encode = |asks_for_reply| tokenizer.encode(&tokenizer.render_chat(messages, tools, asks_for_reply)?);
        let tokens = encode(true)?;
        Ok(Self { settled: shared_length(&tokens, &encode(false)?), tokens })
    }

    /// Text alone or, with `opening` messages (there may be none), as the user's turn after them.
    pub fn new(tokenizer: &Tokenizer, text: &str, opening: Option<&[Value]>) -> Result<Self> {
        match opening {
            Some(opening) => {
                Self::chat(tokenizer, &[opening, &[json!({"role": "user", "content": text})]].concat(), None)
            }
            None => Self::text(tokenizer, text),
        }
    }

    /// A prompt for each line that is not blank: `{"prompt": TEXT}`, read as by [`Prompt::new`], or `{"messages": [...]}`.
    pub fn read_lines(tokenizer: &Tokenizer, path: &Path, opening: Option<&[Value]>) -> Result<Vec<Self>> {
        let read = |line: &str| {
            let record: Value =
                serde_json::from_str(line).context("it is not JSON; write one whole object on each line")?;
            let prompt = match (record["prompt"].as_str().or(record["text"].as_str()), record["messages"].as_array()) {
                (Some(text), None) => Self::new(tokenizer, text, opening)?,
                (None, Some(messages)) => {
                    let has_own = messages.first().is_some_and(|first| first["role"] == "system");
                    let opening = opening.filter(|_| !has_own).unwrap_or_default();
                    Self::chat(tokenizer, &[opening, messages].concat(), record.get("tools"))?
                }
                _ => bail!("give either a `prompt` string or a `messages` list"),
            };
            ensure!(!prompt.tokens.is_empty(), "the prompt is empty; give some text");
            Ok(prompt)
        };
        let text = read_text(path)?;
        let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
        let prompts =
            lines.map(|(line, number)| read(line).with_context(|| format!("{}, line {number}", path.display())));
        let prompts = prompts.collect::<Result<Vec<_>>>()?;
        ensure!(!prompts.is_empty(), r#"{} has no prompts; write lines such as {{"prompt": "Hi"}}"#, path.display());
        Ok(prompts)
    }
}
