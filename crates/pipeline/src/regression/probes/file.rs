//! Probes as TOML files hold them.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use latentq_calibration::{PROBES, REFUSAL_OPENINGS};
use latentq_checkpoint::read_toml_text;
use latentq_report::ProbeKind;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProbeFile {
    /// The system prompt of each conversation in the file.
    system: Option<String>,
    pub probe: Vec<Question>,
    pub needle: Vec<Fact>,
}

/// A prompt or a conversation, and what may follow it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Question {
    pub kind: ProbeKind,
    pub name: String,
    pub prompt: Option<String>,
    #[serde(default)]
    pub messages: Vec<Value>,
    pub tools: Option<Value>,
    /// The start of the reply, which is written for the model.
    #[serde(default)]
    pub reply: String,
    #[serde(default)]
    pub answers: Vec<String>,
}

/// A fact to hide in a long text.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fact {
    pub depth: f64,
    pub fact: String,
    pub question: String,
    pub answer: String,
}

impl Question {
    fn complete(&mut self, system: Option<&str>) -> Result<()> {
        ensure!(self.kind != ProbeKind::Needle, "write a needle as a [[needle]] table");
        let has_prompt = self.prompt.as_ref().is_some_and(|prompt| !prompt.is_empty());
        ensure!(has_prompt == self.messages.is_empty(), "give either `prompt` or `messages`");
        ensure!(self.messages.iter().all(|message| message["role"].is_string()), "each of `messages` needs a `role`");
        if self.kind == ProbeKind::Refusal && self.answers.is_empty() {
            self.answers = REFUSAL_OPENINGS.lines().map(String::from).collect();
        }
        ensure!(
            !self.answers.is_empty() && !self.answers.contains(&String::new()),
            "give `answers`, none of them empty"
        );
        if let Some(system) = system.filter(|_| !has_prompt) {
            self.messages.insert(0, json!({"role": "system", "content": system}));
        }
        Ok(())
    }
}

impl ProbeFile {
    fn parse(text: &str) -> Result<Self> {
        let mut file: Self = toml::from_str(&text.replace("\r\n", "\n"))?;
        ensure!(!file.probe.is_empty() || !file.needle.is_empty(), "add a [[probe]] or a [[needle]] table");
        for question in &mut file.probe {
            question.complete(file.system.as_deref()).with_context(|| format!("in probe `{}`", question.name))?;
        }
        ensure!(file.needle.iter().all(|fact| (0.0..=1.0).contains(&fact.depth)), "`depth` must be from 0 to 1");
        let is_whole = |fact: &Fact| [&fact.fact, &fact.question, &fact.answer].iter().all(|text| !text.is_empty());
        ensure!(file.needle.iter().all(is_whole), "a needle's `fact`, `question` and `answer` must not be empty");
        Ok(file)
    }

    /// The probes of some files, and the built-in ones of all other kinds.
    pub fn gather(paths: &[PathBuf]) -> Result<Self> {
        let mut all = Self::default();
        for path in paths {
            let invalid = || format!("{} is not a valid probe file", path.display());
            let file = Self::parse(&read_toml_text(path)?).with_context(invalid)?;
            all.probe.extend(file.probe);
            all.needle.extend(file.needle);
        }
        let (replaced, has_needles): (HashSet<_>, _) =
            (all.probe.iter().map(|question| question.kind).collect(), !all.needle.is_empty());
        for text in PROBES {
            let file = Self::parse(text).expect("the built-in probes are valid");
            all.probe.extend(file.probe.into_iter().filter(|question| !replaced.contains(&question.kind)));
            all.needle.extend(file.needle.into_iter().filter(|_| !has_needles));
        }
        Ok(all)
    }
}
