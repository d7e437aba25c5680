//! Whether an engine loads a checkpoint as it was meant, judged by the engine's load rules.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use indexmap::IndexMap;
use latentq_model::{Inventory, Model};
use serde::{Deserialize, Serialize};

use crate::findings::Finding;
use crate::{LoadRules, Objection, Severity, gguf};

/// A program that loads models.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    /// vLLM.
    Vllm,
    /// SGLang.
    Sglang,
    /// Hugging Face transformers.
    Transformers,
    /// llama.cpp, which loads one GGUF file.
    #[serde(rename = "llama.cpp")]
    #[value(name = "llama.cpp")]
    LlamaCpp,
    /// latentq's own runtime, which loads every format of a folder.
    Native,
}

impl fmt::Display for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// What an engine makes of a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// No rule speaks against it.
    Loads,
    /// It stops with an error.
    Refuses,
    /// It may run with other weights than those stored, and say nothing.
    Misreads,
}

/// One engine's load rules, applied to one checkpoint.
#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    /// The engine.
    pub engine: Engine,
    /// What it makes of the checkpoint.
    pub status: Status,
    /// Why it does not load it as meant, with what would go unnoticed first.
    pub problems: Vec<String>,
    /// What may matter even if it loads.
    pub warnings: Vec<String>,
    /// The shell command that serves the checkpoint, if the engine loads it.
    pub command: Option<String>,
}

impl Engine {
    /// Those that serve models.
    pub const SERVERS: [Self; 4] = [Self::Vllm, Self::Sglang, Self::Transformers, Self::LlamaCpp];

    /// Judges a checkpoint that is served from `path` on `ranks` GPUs. `model` is there if its family is known.
    pub fn judge(self, inventory: &Inventory, model: Option<&Model>, path: &Path, ranks: usize) -> Result<Verdict> {
        let mut findings = match self {
            Self::LlamaCpp => gguf::findings(inventory, model, path),
            Self::Native => {
                Vec::from_iter(model.is_none().then(|| (None, Objection::refusal("the family is unknown"))))
            }
            _ => LoadRules::new(Some(self), Some(ranks)).findings(inventory, model)?,
        };
        findings.sort_by_key(|(_, objection)| !objection.silent);
        let status = match findings.iter().find(|(_, objection)| objection.severity == Severity::Refused) {
            Some((_, objection)) if objection.silent => Status::Misreads,
            Some(_) => Status::Refuses,
            None => Status::Loads,
        };
        let (problems, warnings) =
            findings.into_iter().partition(|(_, objection)| objection.severity == Severity::Refused);
        let command = (status == Status::Loads).then(|| self.command(path, inventory, ranks));
        Ok(Verdict { engine: self, status, problems: summarize(problems), warnings: summarize(warnings), command })
    }

    fn command(self, path: &Path, inventory: &Inventory, ranks: usize) -> String {
        let (serve, split) = match self {
            Self::Vllm => ("vllm serve", Some("--tensor-parallel-size")),
            Self::Sglang => ("python -m sglang.launch_server --model-path", Some("--tp-size")),
            Self::Transformers => ("transformers serve", None),
            Self::LlamaCpp => ("llama-server -m", None),
            Self::Native => ("latentq run --interactive", None),
        };
        let mut command = format!("{serve} {}", quoted(path));
        if let Some(option) = split.filter(|_| ranks > 1) {
            command += &format!(" {option} {ranks}");
        }
        // Kimi's tokenizer is a class in the checkpoint's own files.
        if ![Self::LlamaCpp, Self::Native].contains(&self)
            && inventory.checkpoint.folder.join("tiktoken.model").exists()
        {
            command += " --trust-remote-code";
        }
        command
    }
}

/// A path as one word of a shell command, and never as an option.
pub(crate) fn quoted(path: &Path) -> String {
    let path = path.to_string_lossy();
    let path = if path.starts_with('-') { format!("./{path}") } else { path.into_owned() };
    shlex::try_quote(&path).expect("a path has no NUL").into_owned()
}

/// One line for each reason, however many units it applies to.
fn summarize(findings: Vec<Finding>) -> Vec<String> {
    let mut reasons = IndexMap::<_, Vec<_>>::new();
    findings.into_iter().for_each(|(unit, objection)| reasons.entry(objection.reason).or_default().extend(unit));
    let line = |(reason, mut units): (String, Vec<&str>)| {
        units.dedup();
        match units[..] {
            [] => reason,
            [unit] => format!("`{unit}`: {reason}"),
            [unit, ..] => format!("`{unit}` and {} more: {reason}", units.len() - 1),
        }
    };
    reasons.into_iter().map(line).collect()
}
