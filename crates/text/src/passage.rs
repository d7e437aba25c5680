//! A passage is what one thread tokenizes: a stretch of a text file, or one record of a data set.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::Tokenizer;

/// The fields of a record that are read.
pub const RECORD_FIELDS: [&str; 4] = ["text", "messages", "conversations", "tools"];

/// A file's passages, in order.
pub type Passages<'a> = Box<dyn Iterator<Item = Result<Passage>> + 'a>;

/// Text that can be tokenized without its neighbours.
pub enum Passage {
    /// Running text. Its first `context_tokens` tokens repeat the end of the previous passage and are dropped.
    Text { text: String, context_tokens: usize },
    /// A conversation, and the line or row to name if the chat template refuses it.
    Chat { messages: Vec<Value>, tools: Option<Value>, place: String },
}

impl Passage {
    /// A whole document. A blank line follows it, so that it does not run into the next.
    pub fn document(text: &str) -> Self {
        let body = text.trim_end_matches('\n');
        Self::Text { text: if body.is_empty() { String::new() } else { format!("{body}\n\n") }, context_tokens: 0 }
    }

    /// Interprets the JSONL line or Parquet row at `place`.
    pub fn from_record(record: Value, place: String) -> Result<Self> {
        Self::interpret(record, &place).context(place)
    }

    fn interpret(record: Value, place: &str) -> Result<Self> {
        let Value::Object(mut fields) = record else { bail!(r#"expected one object, such as {{"text": "..."}}"#) };
        if !["text", "messages", "conversations"].iter().any(|name| fields.contains_key(*name)) {
            let found: Vec<_> = fields.keys().collect();
            bail!("no `text`, `messages` or `conversations` among the fields {found:?}; rename the one to read");
        }
        if let Some(turns) = take_list(&mut fields, "messages")?.or(take_list(&mut fields, "conversations")?) {
            let messages = turns.into_iter().zip(1..).map(|(turn, number)| to_message(turn, number));
            let tools = take_list(&mut fields, "tools")?.map(Value::Array);
            return Ok(Self::Chat { messages: messages.collect::<Result<_>>()?, tools, place: place.into() });
        }
        match fields.get("text") {
            Some(Value::String(text)) => Ok(Self::document(text)),
            // Data sets have empty rows.
            None | Some(Value::Null) => Ok(Self::document("")),
            Some(_) => bail!("`text` must be a string"),
        }
    }

    /// About how much text there is, in bytes.
    pub fn size(&self) -> usize {
        match self {
            Self::Text { text, .. } => text.len(),
            Self::Chat { messages, .. } => messages.iter().map(|message| message.to_string().len()).sum(),
        }
    }

    /// The passage's tokens.
    pub fn encode(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        match self {
            Self::Text { text, context_tokens } => {
                Ok(tokenizer.encode(text)?.into_iter().skip(*context_tokens).collect())
            }
            Self::Chat { messages, tools, place } => tokenizer
                .encode(&tokenizer.render_chat(messages, tools.as_ref(), false).with_context(|| place.clone())?),
        }
    }
}

/// A list that is not empty. Data sets often store one as a JSON string, since its items differ in shape.
fn take_list(fields: &mut Map<String, Value>, name: &str) -> Result<Option<Vec<Value>>> {
    let list = match fields.remove(name) {
        None | Some(Value::Null) => Vec::new(),
        Some(Value::Array(list)) => list,
        Some(Value::String(json)) if json.is_empty() => Vec::new(),
        Some(Value::String(json)) => serde_json::from_str(&json)
            .with_context(|| format!("`{name}` must be a list, or a list written as JSON"))?,
        Some(_) => bail!("`{name}` must be a list"),
    };
    Ok(Some(list).filter(|list| !list.is_empty()))
}

/// Checks one turn of a conversation, and renames ShareGPT's `from` and `value` to `role` and `content`.
fn to_message(mut turn: Value, number: usize) -> Result<Value> {
    if let Some(speaker) = turn["from"].as_str().filter(|_| turn["role"].is_null()) {
        turn["role"] = Value::from(match speaker {
            "human" => "user",
            "gpt" | "function_call" => "assistant",
            "observation" => "tool",
            other => other,
        });
        turn["content"] = turn["value"].take();
    }
    ensure!(
        turn["role"].is_string() && !(turn["content"].is_null() && turn["tool_calls"].is_null()),
        "message {number} needs `role` and `content`, or `from` and `value`"
    );
    // A message that only calls tools often has no content, and templates expect a string.
    if turn["content"].is_null() {
        turn["content"] = "".into();
    }
    Ok(turn)
}
