//! Which formats each engine loads, for which weights.

use std::fmt;

use latentq_codec::Format;
use latentq_compute::Activation;
use latentq_model::{Body, Inventory, Role, Unit};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The program that will load a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Target {
    /// vLLM.
    Vllm,
    /// SGLang.
    Sglang,
    /// Hugging Face transformers.
    Transformers,
    /// latentq's own runtime, which loads every format.
    Native,
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// How much an objection weighs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// It loads but may not run as written: the planner never picks it, and a user who does is told.
    Avoided,
    /// A kernel refuses the width, and no target was named: it is allowed and reported.
    Reported,
    /// The model would fail to load, or load wrong.
    Refused,
}

/// Why a format does not suit a unit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Objection {
    /// How much it weighs.
    pub severity: Severity,
    /// What would go wrong.
    pub reason: String,
}

/// Formats that an engine can load side by side in one model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Menu {
    /// For routed experts.
    pub experts: Vec<Format>,
    /// Whether some layers' experts may stay unquantized.
    pub plain_experts: bool,
    /// For everything else.
    pub others: Vec<Format>,
}

impl Menu {
    /// Whether a unit may have this format, or none.
    pub fn allows(&self, unit: &Unit, format: Option<Format>) -> bool {
        match (unit.role, format) {
            (Role::Experts, Some(format)) => self.experts.contains(&format),
            (Role::Experts, None) => self.plain_experts,
            (_, format) => format.is_none_or(|format| self.others.contains(&format)),
        }
    }
}

/// One engine's rules.
#[derive(Clone, Copy, Debug)]
pub struct LoadRules {
    /// The engine.
    pub target: Target,
    /// The GPUs that each matrix is split across.
    pub tensor_parallel: usize,
    /// Whether a width that its kernels refuse is an error, and not a remark.
    pub strict_widths: bool,
}

impl LoadRules {
    /// Without a target, vLLM's rules on schemes bind and its rules on widths are only reported.
    pub fn new(target: Option<Target>, tensor_parallel: Option<usize>) -> Self {
        let strict_widths = target.is_some() || tensor_parallel.is_some();
        Self { target: target.unwrap_or(Target::Vllm), tensor_parallel: tensor_parallel.unwrap_or(1), strict_widths }
    }

    /// The sets of formats that load together. A plan must stay within one.
    pub fn menus(&self, inventory: &Inventory) -> Vec<Menu> {
        let only = |keep: fn(&Format) -> bool| Format::ALL.into_iter().filter(keep).collect::<Vec<_>>();
        let menu = |experts, plain_experts, others| Menu { experts, plain_experts, others };
        let (all, integers) = (Format::ALL.to_vec(), only(|format| format.element().is_integer()));
        match self.target {
            Target::Sglang if inventory.family == "kimi_k3" => vec![menu(vec![Format::Mxfp4], false, Vec::new())],
            Target::Sglang => vec![
                menu(only(|format| !format.element().is_integer()), true, all),
                menu(integers.clone(), true, integers),
            ],
            Target::Transformers => Format::ALL.map(|format| menu(vec![format], true, all.clone())).to_vec(),
            Target::Vllm | Target::Native => vec![menu(all.clone(), true, all)],
        }
    }

    /// What speaks against storing `unit` in `format`, whatever the other units have.
    pub fn objection(&self, inventory: &Inventory, unit: &Unit, format: Format) -> Option<Objection> {
        let objection = |severity, reason: String| Some(Objection { severity, reason });
        if let Some(reason) = unit.pinned {
            return objection(Severity::Refused, reason.into());
        }
        if let Some(linear) = unit.linears().iter().find(|linear| !linear.inputs().is_multiple_of(format.block())) {
            return objection(
                Severity::Refused,
                format!("rows of {} weights are not whole blocks of {}", linear.inputs(), format.block()),
            );
        }
        if let Some(reason) = self.refused_scheme(inventory, unit, format) {
            return objection(Severity::Refused, format!("{} {reason}", self.target));
        }
        if self.target == Target::Vllm && format == Format::Mxfp4 && unit.role != Role::Experts {
            return objection(Severity::Avoided, "vllm may round the activations of dense MXFP4 layers too".into());
        }
        let severity = if self.strict_widths { Severity::Refused } else { Severity::Reported };
        objection(severity, format!("{} {}", self.target, self.refused_width(unit, format)?))
    }

    fn refused_scheme(&self, inventory: &Inventory, unit: &Unit, format: Format) -> Option<&'static str> {
        let is_swiglu = matches!(&unit.body, Body::Bank(bank) if bank.activation == Activation::Swiglu);
        match (self.target, unit.role) {
            (Target::Native, _) => None,
            (_, Role::Router) => Some("builds routers unquantized"),
            (Target::Transformers, Role::Experts) if format == Format::Nvfp4 => {
                Some("decodes NVFP4 experts without their global scale")
            }
            (Target::Vllm | Target::Sglang, Role::Experts) if format == Format::Fp8 => {
                Some("refuses weight-only FP8 experts")
            }
            (Target::Vllm, Role::Embedding) if !format.element().is_integer() => {
                Some("loads quantized embeddings only as integers")
            }
            (Target::Sglang | Target::Transformers, Role::Embedding) => Some("does not load quantized embeddings"),
            (Target::Sglang, Role::Experts) if inventory.family == "kimi_k3" && format != Format::Mxfp4 => {
                Some("loses Kimi K3's experts unless they are MXFP4")
            }
            (Target::Sglang, Role::Experts) if format.element().is_integer() && !is_swiglu => {
                Some("runs integer experts only with a gated SiLU")
            }
            (Target::Sglang, role) if inventory.family == "kimi_k3" && role != Role::Experts => {
                Some("loses Kimi K3's packed dense tensors")
            }
            _ => None,
        }
    }

    fn refused_width(&self, unit: &Unit, format: Format) -> Option<String> {
        if !matches!(self.target, Target::Vllm | Target::Sglang) {
            return None;
        }
        let (linears, ranks) = (unit.linears(), self.tensor_parallel);
        // An MLP's down matrix and a mixer's output are split along their inputs.
        let split = linears[linears.len() - 1].inputs();
        let needed = match (self.target, unit.role, format) {
            (Target::Sglang, Role::Experts, Format::Nvfp4) => 64,
            _ => format.block(),
        };
        if (unit.writes_stream || linears.len() == 2) && !split.is_multiple_of(ranks * needed) {
            return Some(format!("needs whole blocks of {needed} on each of {ranks} ranks, and the width is {split}"));
        }
        let is_marlin =
            unit.role == Role::Experts && format != Format::Mxfp4 && !linears[0].inputs().is_multiple_of(128);
        is_marlin.then(|| {
            format!("needs the experts' input width to be a multiple of 128, and it is {}", linears[0].inputs())
        })
    }
}
