//! Whether an engine loads a checkpoint as it was meant, judged by the engine's load rules.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use indexmap::IndexMap;
use latentq_checkpoint::{Dialect, Matrix};
use latentq_codec::{Element, Format, Scalar};
use latentq_model::{Inventory, Model, Role, Unit};
use rayon::prelude::*;
use serde::Serialize;

use crate::compressed_tensors::{MXFP4, PACKED_INTEGERS};
use crate::rules::transformers_loses_plain_experts;
use crate::{Declaration, Inputs, LoadRules, Objection, Scheme, Severity, Target, gguf, stacks_plain_experts};

/// A program that serves models.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    /// vLLM
    Vllm,
    /// SGLang
    Sglang,
    /// Hugging Face transformers
    Transformers,
    /// llama.cpp
    #[serde(rename = "llama.cpp")]
    #[value(name = "llama.cpp")]
    LlamaCpp,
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

/// An objection, and the unit that it is to, unless it is to the whole checkpoint.
pub(crate) type Finding<'a> = (Option<&'a str>, Objection);

impl Engine {
    /// Every engine.
    pub const ALL: [Self; 4] = [Self::Vllm, Self::Sglang, Self::Transformers, Self::LlamaCpp];

    /// Judges a checkpoint that is served from `path` on `ranks` GPUs. `model` is there if its family is known.
    pub fn judge(self, inventory: &Inventory, model: Option<&Model>, path: &Path, ranks: usize) -> Result<Verdict> {
        let target = match self {
            Self::Vllm => Some(Target::Vllm),
            Self::Sglang => Some(Target::Sglang),
            Self::Transformers => Some(Target::Transformers),
            Self::LlamaCpp => None,
        };
        let mut findings = match target {
            Some(target) => LoadRules::new(Some(target), Some(ranks)).findings(inventory, model)?,
            None => gguf::findings(inventory, model, path),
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
        };
        let mut command = format!("{serve} {}", quoted(path));
        if let Some(option) = split.filter(|_| ranks > 1) {
            command += &format!(" {option} {ranks}");
        }
        // Kimi's tokenizer is a class in the checkpoint's own files.
        if self != Self::LlamaCpp && inventory.checkpoint.folder.join("tiktoken.model").exists() {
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

impl LoadRules {
    fn findings<'a>(&self, inventory: &'a Inventory, model: Option<&Model>) -> Result<Vec<Finding<'a>>> {
        if let Some(objection) = self.objection_to_model(inventory, model) {
            return Ok(vec![(None, objection)]);
        }
        let declaration = Declaration::read(inventory)?;
        let by_unit = inventory.units.par_iter().map(|unit| {
            let objections = self.objections_to_unit(inventory, unit, &declaration)?;
            Ok(objections.into_iter().map(|objection| (Some(unit.name.as_str()), objection)).collect::<Vec<_>>())
        });
        let mut findings: Vec<_> = by_unit.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        findings
            .extend(self.objections_to_config(inventory, &declaration)?.into_iter().map(|objection| (None, objection)));
        if model.is_none() {
            let unknown = "the family is unknown, so only its config and the usual fused names were checked";
            findings.push((None, Objection::new(Severity::Reported, unknown)));
        }
        Ok(findings)
    }

    /// What rules the whole checkpoint out, whatever its schemes.
    fn objection_to_model(&self, inventory: &Inventory, model: Option<&Model>) -> Option<Objection> {
        let (target, is_transformers) = (self.target, self.target == Target::Transformers);
        let convert = "convert it with --to compressed-tensors";
        Some(match (inventory.checkpoint.quantization.dialect, model.and_then(Model::variation)) {
            (Dialect::Gguf, _) => Objection::refusal(format!("{target} is served from a folder; {convert}")),
            (_, Some(variation)) => Objection {
                silent: is_transformers,
                ..Objection::refusal(format!("{target} does not implement {variation}"))
            },
            _ if is_transformers && inventory.family == "kimi_k3" => {
                Objection::refusal("transformers has no code of its own for Kimi K3")
            }
            (Dialect::Modelopt, _) if is_transformers => {
                // Only the shapes of 4-bit tensors give them away.
                let is_narrow = |unit: &Unit| unit.first().layout().is_some_and(|layout| layout.element.bits() == 4);
                let silent = !inventory.units.iter().any(is_narrow);
                Objection { silent, ..Objection::refusal(format!("transformers skips ModelOpt's scales; {convert}")) }
            }
            _ => return None,
        })
    }

    fn objections_to_config(&self, inventory: &Inventory, declaration: &Declaration) -> Result<Vec<Objection>> {
        let (target, quantization) = (self.target, &inventory.checkpoint.quantization);
        let top_format = quantization.settings["format"].as_str().unwrap_or_default();
        let format_of = |unit: &Unit| Scheme::of(unit.first()).map(Scheme::nearest_format);
        let experts = || inventory.units.iter().filter(|unit| unit.role == Role::Experts);
        if inventory.family == "kimi_k3" && top_format == MXFP4 {
            let fits = |unit: &Unit| format_of(unit) == (unit.role == Role::Experts).then_some(Format::Mxfp4);
            let reason = format!(
                "under the top-level format `{MXFP4}`, {target} takes all experts for MXFP4 and all else for plain; \
                 write `mixed-precision`"
            );
            return Ok(Vec::from_iter((!inventory.units.iter().all(fits)).then(|| Objection::misreading(reason))));
        }
        let disagreements = declaration.disagreements(inventory)?.into_iter();
        let mut objections: Vec<_> = disagreements
            .filter_map(|found| match (found.is_omission, found.is_carried) {
                (true, _) if target != Target::Sglang => None,
                // A name alone does not say whether an engine builds a vision tower's module as a quantized linear.
                (_, true) if !found.is_in_draft_head => Some(Objection::new(Severity::Reported, found.text)),
                (_, true) => Some(Objection::refusal(found.text)),
                (true, false) => Some(Objection::refusal(found.text)),
                (false, false) => Some(Objection::misreading(found.text)),
            })
            .collect();
        if quantization.dialect != Dialect::CompressedTensors {
            return Ok(objections);
        }
        let on_menu = |menu: &crate::Menu| inventory.units.iter().all(|unit| menu.allows(unit, format_of(unit)));
        let has_integer_experts = experts().filter_map(format_of).any(|format| format.element().is_integer());
        if !self.loadable_menus(inventory).iter().any(on_menu) {
            objections.push(match target {
                Target::Transformers if transformers_loses_plain_experts(inventory) => Objection::misreading(
                    "transformers skips plain experts that are not stacked, once anything is quantized",
                ),
                Target::Transformers => {
                    Objection::misreading("transformers decodes all experts under one scheme, and they have several")
                }
                _ => Objection::refusal(format!(
                    "{target} cannot load these formats side by side; quantize with --target {target}"
                )),
            });
        } else if target == Target::Sglang && has_integer_experts && top_format != PACKED_INTEGERS {
            objections.push(Objection::refusal(format!(
                "sglang loads integer experts only under the top-level format `{PACKED_INTEGERS}`"
            )));
        }
        Ok(objections)
    }

    fn objections_to_unit(
        &self,
        inventory: &Inventory,
        unit: &Unit,
        declaration: &Declaration,
    ) -> Result<Vec<Objection>> {
        let (target, dialect) = (self.target, inventory.checkpoint.quantization.dialect);
        let (fuses, is_experts) = (target != Target::Transformers, unit.role == Role::Experts);
        let mut objections = Vec::new();
        for linear in unit.linears() {
            let leader = if is_experts { unit.first() } else { &linear.parts()[0] };
            if (fuses || is_experts) && linear.parts().iter().any(|part| Scheme::of(part) != Scheme::of(leader)) {
                objections.push(Objection::misreading(format!(
                    "{target} gives all of its matrices one scheme, and they differ"
                )));
            }
            let schemes = linear.parts_of(0..1).iter().filter_map(|part| declaration.scheme_of(part));
            objections.extend(schemes.filter_map(|scheme| self.objection_to(inventory, unit, scheme, dialect)));
            if !fuses || !Scheme::of(leader).is_some_and(Scheme::is_nvfp4) {
                continue;
            }
            for parts in (0..linear.count).map(|expert| linear.parts_of(expert..expert + 1)) {
                let divisors = parts.iter().map(Matrix::divisor).collect::<Result<Vec<_>>>()?;
                if divisors.iter().any(|divisor| *divisor != divisors[0]) {
                    objections.push(Objection::misreading(format!(
                        "{target} uses one global scale for fused matrices, and theirs differ"
                    )));
                    break;
                }
            }
            if linear.parts().par_iter().any(has_flushed_scales) {
                let is_marlin = Scheme::of(leader).is_some_and(|scheme| scheme.inputs == Inputs::Plain);
                let when = if is_marlin { "" } else { " on GPUs before Blackwell" };
                objections.push(Objection::new(
                    Severity::Reported,
                    format!("{target}'s Marlin kernel{when} zeroes its least block scales"),
                ));
            }
            inventory.checkpoint.release_pages();
        }
        if target == Target::Transformers
            && unit.stacks.is_some()
            && stacks_plain_experts(inventory)
            && unit.first().scalar().is_some()
        {
            objections.push(Objection::misreading(
                "transformers finds these experts only when they are stacked; convert it with --to bf16",
            ));
        }
        Ok(objections)
    }
}

/// Marlin raises NVFP4's block scales by a power of two, as far as they go, and zeroes those that stay subnormal.
fn has_flushed_scales(matrix: &Matrix) -> bool {
    let Some(scales) = matrix.tensors().nth(1).filter(|scales| scales.scalar() == Some(Scalar::E4m3)) else {
        return false;
    };
    let bounds = |(least, greatest): (u8, u8), &code: &u8| (least.min(code.wrapping_sub(1)), greatest.max(code));
    let (below_least, greatest) = scales.bytes.iter().fold((u8::MAX, 0), bounds);
    let (grid, [least, greatest]) =
        (Element::E4m3.grid(), [below_least.wrapping_add(1), greatest].map(|code| Element::E4m3.decode(code)));
    least > 0.0 && least * (grid.max / greatest).log2().floor().exp2() < grid.first_binade
}
