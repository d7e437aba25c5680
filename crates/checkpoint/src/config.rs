//! `config.json`: reading its keys with checks, and writing it back with only the quantization entry changed.

use std::borrow::Cow;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, ensure};
use regex::{Captures, Regex};
use serde_json::{Map, Value};

use crate::documents::{parse_json, read_up_to};

const QUANTIZATION: &str = "quantization_config";
const TEXT_MODEL: &str = "text_config";
/// Stands for Python's bare `Infinity` and `NaN`, which are not JSON, between reading and writing.
const BARE_FLOAT: &str = "__bare_float__";
/// No width, count or depth of a real model comes near this, and products of three still fit a `usize`.
const MAX_SIZE: u64 = 1 << 21;
/// Room for a config that names each of a quarter of a million quantized modules.
const MAX_BYTES: u64 = 64 << 20;
/// Parsed, even a lone digit takes a hundred bytes.
const MAX_VALUES: usize = 2_000_000;

/// A whole `config.json`.
#[derive(Clone)]
pub struct ConfigFile {
    path: PathBuf,
    root: Map<String, Value>,
}

impl ConfigFile {
    /// The file's name.
    pub const NAME: &str = "config.json";
    /// The file beside it that has the settings for sampling.
    pub const GENERATION: &str = "generation_config.json";

    /// Reads the file.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&read_up_to(path, MAX_BYTES)?, path)
    }

    /// Reads the text of one. Messages name `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let values = text.bytes().filter(|byte| b",[{".contains(byte)).count();
        ensure!(values <= MAX_VALUES, "{} is over the limit of {MAX_VALUES} values", path.display());
        let string_or_bare = Regex::new(r#""(?:[^"\\]|\\.)*"|(-?Infinity|NaN)"#)?;
        let json = string_or_bare.replace_all(text, |found: &Captures| match found.get(1) {
            Some(bare) => format!(r#"{{"{BARE_FLOAT}":"{}"}}"#, bare.as_str()),
            None => found[0].to_owned(),
        });
        Ok(Self { path: path.into(), root: parse_json(&json, path)? })
    }

    /// The top level.
    pub fn root(&self) -> Config<'_> {
        Config { path: &self.path, prefix: String::new(), keys: &self.root }
    }

    /// The language model's keys, which a multimodal wrapper nests.
    pub fn text_model(&self) -> Config<'_> {
        self.root().section(TEXT_MODEL).unwrap_or_else(|| self.root())
    }

    /// The `quantization_config`, at either level.
    pub fn quantization(&self) -> Option<&Value> {
        self.root().value(QUANTIZATION).or_else(|| self.text_model().value(QUANTIZATION))
    }

    /// The file's text with another `quantization_config`, or none, at the level where it had one.
    pub fn with_quantization(&self, quantization: Option<Value>) -> Result<String> {
        let set = |keys: &mut Map<String, Value>| match &quantization {
            Some(value) => keys.insert(QUANTIZATION.into(), value.clone()),
            None => keys.shift_remove(QUANTIZATION),
        };
        let mut root = self.root.clone();
        let nested = root.get_mut(TEXT_MODEL).and_then(Value::as_object_mut);
        let nested = nested.filter(|keys| keys.get(QUANTIZATION).is_some_and(Value::is_object)).map(set);
        if nested.is_none() || root.contains_key(QUANTIZATION) {
            set(&mut root);
        }
        let tagged = Regex::new(&format!(r#"\{{\s*"{BARE_FLOAT}": "([-\w]+)"\s*\}}"#))?;
        Ok(tagged.replace_all(&serde_json::to_string_pretty(&root)?, "$1").into_owned() + "\n")
    }

    /// The same with no `quantization_config` at either level.
    pub fn without_quantization(&self) -> Self {
        let mut changed = self.clone();
        changed.root.shift_remove(QUANTIZATION);
        changed.root.get_mut(TEXT_MODEL).and_then(Value::as_object_mut).map(|keys| keys.shift_remove(QUANTIZATION));
        changed
    }

    /// The same, saying that the weights have the PyTorch type `dtype`.
    pub fn with_dtype(&self, dtype: &str) -> Self {
        let set = |keys: &mut Map<String, Value>| {
            let stated = keys.iter_mut().filter(|(key, _)| ["dtype", "torch_dtype"].contains(&key.as_str()));
            stated.for_each(|(_, value)| *value = dtype.into());
        };
        let mut changed = self.clone();
        set(&mut changed.root);
        changed.root.values_mut().filter_map(Value::as_object_mut).for_each(set);
        changed
    }

    /// The contents, whatever the layout and the order of keys.
    pub(crate) fn canonical(&self) -> String {
        let mut value = Value::Object(self.root.clone());
        value.sort_all_objects();
        value.to_string()
    }
}

/// One object of a config. A key may list aliases as `"name|older_name"`, and a null counts as absent.
#[derive(Clone)]
pub struct Config<'a> {
    path: &'a Path,
    prefix: String,
    keys: &'a Map<String, Value>,
}

fn as_number(value: &Value) -> Option<f64> {
    let tagged = || value.get(BARE_FLOAT).or(value.get("__float__"))?.as_str()?.parse().ok();
    value.as_f64().or_else(tagged).filter(|number: &f64| !number.is_nan())
}

fn as_count(value: &Value) -> Option<usize> {
    value
        .as_f64()
        .filter(|count| count.fract() == 0.0 && (0.0..=MAX_SIZE as f64).contains(count))
        .map(|count| count as usize)
}

impl<'a> Config<'a> {
    fn entry<'k>(&self, key: &'k str) -> Option<(&'k str, &'a Value)> {
        key.split('|').find_map(|name| Some((name, self.keys.get(name).filter(|value| !value.is_null())?)))
    }

    /// A key's raw value.
    pub fn value(&self, key: &str) -> Option<&'a Value> {
        self.entry(key).map(|(_, value)| value)
    }

    /// A nested object.
    pub fn section(&self, key: &str) -> Option<Self> {
        let (name, value) = self.entry(key)?;
        Some(Self { path: self.path, prefix: format!("{}{name}.", self.prefix), keys: value.as_object()? })
    }

    /// An error that names the file, the key and its value.
    pub fn error(&self, key: &str, problem: impl Display) -> Error {
        let (name, value) = match self.entry(key) {
            Some((name, value)) => {
                let written = value[BARE_FLOAT].as_str().map_or_else(|| value.to_string(), String::from);
                (name, Cow::from(written.chars().take(80).collect::<String>()))
            }
            None => (key.split('|').next().unwrap_or(key), "missing".into()),
        };
        anyhow!("`{}{name}` in {} is {value}: {problem}", self.prefix, self.path.display())
    }

    fn read<T>(&self, key: &str, expected: impl Display, parse: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        self.value(key)
            .map(|value| parse(value).ok_or_else(|| self.error(key, format!("expected {expected}"))))
            .transpose()
    }

    /// Turns an absent value into an error.
    pub fn required<T>(&self, key: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| self.error(key, "the model cannot be run without it"))
    }

    /// A whole number that may be zero.
    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        self.read(key, format_args!("a whole number up to {MAX_SIZE}"), as_count)
    }

    /// A positive whole number.
    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.read(key, format_args!("a whole number from 1 to {MAX_SIZE}"), |value| {
            as_count(value).filter(|&size| size > 0)
        })
    }

    /// A positive whole number that must be there.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.required(key, self.optional_size(key)?)
    }

    /// A finite number.
    pub fn number(&self, key: &str) -> Result<Option<f32>> {
        self.read(key, "a finite number", |value| Some(as_number(value)? as f32).filter(|number| number.is_finite()))
    }

    /// A finite number above zero.
    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        self.read(key, "a positive number", |value| {
            Some(as_number(value)? as f32).filter(|number| number.is_normal() && *number > 0.0)
        })
    }

    /// True or false.
    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.read(key, "true or false", Value::as_bool)
    }

    /// A string.
    pub fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.read(key, "a string", Value::as_str)
    }

    /// One of the strings that are implemented. The first is the default.
    pub fn choice(&self, key: &str, known: &[&'static str]) -> Result<&'static str> {
        let Some(given) = self.text(key)? else { return known.first().copied().context("no choices") };
        let found = known.iter().find(|name| name.eq_ignore_ascii_case(given));
        found.copied().ok_or_else(|| self.error(key, format!("only {} is implemented", known.join(" or "))))
    }

    /// A list of whole numbers.
    pub fn counts(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.read(key, "a list of whole numbers", |value| value.as_array()?.iter().map(as_count).collect())
    }

    /// A list of strings.
    pub fn texts(&self, key: &str) -> Result<Option<Vec<&'a str>>> {
        self.read(key, "a list of strings", |value| value.as_array()?.iter().map(Value::as_str).collect())
    }

    /// A lower and an upper bound, which may be infinite.
    pub fn bounds(&self, key: &str) -> Result<Option<(f32, f32)>> {
        self.read(key, "a lower and an upper bound", |value| match value.as_array()?.as_slice() {
            [low, high] => Some((as_number(low)? as f32, as_number(high)? as f32)).filter(|(low, high)| low <= high),
            _ => None,
        })
    }

    /// The size under `key`, which must divide `whole`.
    pub fn divisor(&self, key: &str, default: usize, whole: usize) -> Result<usize> {
        let size = self.optional_size(key)?.unwrap_or(default);
        ensure!(whole.is_multiple_of(size), self.error(key, format!("it must divide {whole}")));
        Ok(size)
    }
}
