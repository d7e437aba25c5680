//! Finds a model's Jinja chat template and renders it in the environment that transformers provides.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail};
use chrono::{DateTime, Utc};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use regex::Regex;
use serde_json::Value;

use crate::python_json;
use crate::text_blocks::read_whole;
use crate::tokenizer_config::{TokenizerConfig, read_optional_object};

/// Template instructions allowed for one conversation. A message takes about a hundred.
const FUEL: u64 = 3_000_000;

/// The names that transformers gives to the general template, and to the one for conversations with tools.
const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// What `strftime_now` reports, so that tokens do not depend on the day: midnight on 1 January 2025.
const FIXED_TIME: DateTime<Utc> = DateTime::from_timestamp_secs(1_735_689_600).expect("a valid time");

/// A model's chat template, or its set of named templates.
pub struct ChatTemplate {
    path: PathBuf,
    sources: BTreeMap<String, String>,
    named_tokens: Vec<(String, String)>,
    /// Compiled at first use, so that a template we cannot read does not stand in the way of plain text.
    environment: OnceLock<Result<Environment<'static>, Error>>,
}

impl ChatTemplate {
    /// Looks in `chat_template.jinja`, `tokenizer_config.json` and `chat_template.json`, in that order.
    pub fn find(folder: &Path, config: &TokenizerConfig) -> Result<Option<Self>> {
        let (jinja, json) = (folder.join("chat_template.jinja"), folder.join("chat_template.json"));
        let (setting, path) = if jinja.exists() {
            (Value::String(read_whole(&jinja)?), jinja)
        } else if let Some(setting) = config.chat_template() {
            (setting.clone(), config.path.clone())
        } else if let Some(setting) = read_optional_object(&json)?.remove("chat_template") {
            (setting, json)
        } else {
            return Ok(None);
        };
        let sources = sources_by_name(&setting).with_context(|| {
            format!("{}: chat_template must be a string or a list of {{name, template}} objects", path.display())
        })?;
        let named_tokens = config.named_tokens().map(|(name, token)| (name.into(), token.into())).collect();
        Ok(Some(Self { path, sources, named_tokens, environment: OnceLock::new() }))
    }

    /// Each template's text, by name.
    pub fn into_sources(self) -> BTreeMap<String, String> {
        self.sources
    }

    /// Lays out one conversation.
    pub fn render(&self, messages: &[Value], tools: Option<&Value>, add_generation_prompt: bool) -> Result<String> {
        let environment =
            self.environment.get_or_init(|| self.compile()).as_ref().map_err(|error| self.explain(error))?;
        let name = if tools.is_some() && self.sources.contains_key(TOOL_USE) { TOOL_USE } else { DEFAULT };
        let variables = minijinja::context! {
            messages => minijinja::Value::from(Serde(messages)),
            tools => minijinja::Value::from(Serde(tools)),
            documents => (),
            add_generation_prompt,
        };
        let rendered = environment.get_template(name).and_then(|template| template.render(variables));
        rendered.map_err(|error| self.explain(&error))
    }

    fn compile(&self) -> Result<Environment<'static>, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", python_json::tojson);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        for (name, token) in &self.named_tokens {
            environment.add_global(name.clone(), token.as_str());
        }
        for (name, source) in &self.sources {
            environment.add_template_owned(name.clone(), to_standard_jinja(source))?;
        }
        Ok(environment)
    }

    fn explain(&self, error: &Error) -> anyhow::Error {
        let path = self.path.display();
        match error.kind() {
            ErrorKind::OutOfFuel => {
                anyhow!("the chat template in {path} did not finish in {FUEL} steps; fix its loops, or use plain text")
            }
            _ => anyhow!("the chat template in {path} failed: {error}; fix it or the conversation, or use plain text"),
        }
    }
}

/// The layout for models that have no template, described at [`crate::Tokenizer::render_chat`].
pub fn render_without_template(
    messages: &[Value],
    tools: Option<&Value>,
    add_generation_prompt: bool,
) -> Result<String> {
    let mut text = tools.map(|tools| format!("tools: {tools}\n")).unwrap_or_default();
    for (message, number) in messages.iter().zip(1..) {
        let role = message["role"].as_str().with_context(|| format!("message {number} needs a `role` string"))?;
        let content = match &message["content"] {
            Value::Null => String::new(),
            Value::String(content) => content.clone(),
            Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
            _ => bail!("the `content` of message {number} must be a string or a list of parts"),
        };
        let calls = Some(&message["tool_calls"]).filter(|calls| !calls.is_null());
        text += &format!("{role}: {content}{}\n", calls.map(Value::to_string).unwrap_or_default());
    }
    if add_generation_prompt {
        text += "assistant:";
    }
    Ok(text)
}

fn sources_by_name(setting: &Value) -> Option<BTreeMap<String, String>> {
    if let Some(source) = setting.as_str() {
        return Some([(DEFAULT.into(), source.into())].into());
    }
    let named = |entry: &Value| Some((entry["name"].as_str()?.into(), entry["template"].as_str()?.into()));
    setting.as_array()?.iter().map(named).collect()
}

/// Jinja2 reads CRLF as LF, and transformers adds a `generation` block that only marks what the assistant said.
fn to_standard_jinja(source: &str) -> String {
    let generation_tag = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid");
    generation_tag.replace_all(&source.replace("\r\n", "\n"), "${1}with${2}").into_owned()
}

fn raise_exception(message: String) -> Result<String, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: String) -> Result<String, Error> {
    let mut text = String::new();
    let written = FIXED_TIME.format(&format).write_to(&mut text);
    written.map(|()| text).or_else(|_| raise_exception(format!("`{format}` is not a format for dates")))
}
