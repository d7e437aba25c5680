//! Which formats each engine loads, for which weights.

use latentq_checkpoint::{Dialect, Grain};
use latentq_codec::{Element, Format, Scalar};
use latentq_compute::Activation;
use latentq_model::{Body, Inventory, Role, Unit};

use crate::Engine;
use crate::scheme::{Inputs, Scheme};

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
    /// Whether the engine would run the model wrongly, and not stop.
    pub silent: bool,
}

impl Objection {
    pub(crate) fn new(severity: Severity, reason: impl Into<String>) -> Self {
        Self { severity, reason: reason.into(), silent: false }
    }

    pub(crate) fn refusal(reason: impl Into<String>) -> Self {
        Self::new(Severity::Refused, reason)
    }

    pub(crate) fn misreading(reason: impl Into<String>) -> Self {
        Self { silent: true, ..Self::refusal(reason) }
    }
}

/// Whether engines expect a family's plain experts in two stacked tensors, and not one by one.
pub fn stacks_plain_experts(inventory: &Inventory) -> bool {
    inventory.family == "granitemoe"
}

/// Once anything is quantized, transformers takes experts that come one by one for packed ones, and skips the others.
pub(crate) fn transformers_loses_plain_experts(inventory: &Inventory) -> bool {
    inventory.units.iter().any(|unit| unit.stacks.is_some() && unit.first().scalar().is_some())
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
    pub target: Engine,
    /// The GPUs that each matrix is split across.
    pub tensor_parallel: usize,
    /// Whether a width that its kernels refuse is an error, and not a remark.
    pub strict_widths: bool,
}

impl LoadRules {
    /// Without a target, vLLM's rules on schemes bind and its rules on widths are only reported.
    pub fn new(target: Option<Engine>, tensor_parallel: Option<usize>) -> Self {
        let strict_widths = target.is_some() || tensor_parallel.is_some();
        Self { target: target.unwrap_or(Engine::Vllm), tensor_parallel: tensor_parallel.unwrap_or(1), strict_widths }
    }

    /// The formats that the target's files can hold.
    pub fn formats(&self) -> Vec<Format> {
        match self.target {
            Engine::LlamaCpp => Format::GGUF.into_iter().chain([Format::Nvfp4, Format::Mxfp4]).collect(),
            _ => Format::ALL.to_vec(),
        }
    }

    /// The menus that a plan must stay within one of. FP8, which is no default, is never the only choice in one.
    pub fn menus(&self, inventory: &Inventory) -> Vec<Menu> {
        let mut menus = self.loadable_menus(inventory);
        menus.retain(|menu| menu.plain_experts || menu.experts != [Format::Fp8]);
        menus
    }

    /// The sets of formats that load together.
    pub(crate) fn loadable_menus(&self, inventory: &Inventory) -> Vec<Menu> {
        let only = |keep: fn(&Format) -> bool| Format::ALL.into_iter().filter(keep).collect::<Vec<_>>();
        let menu = |experts, plain_experts, others| Menu { experts, plain_experts, others };
        let (all, integers) = (self.formats(), only(|format| format.element().is_integer()));
        match self.target {
            Engine::Sglang if inventory.family == "kimi_k3" => vec![menu(vec![Format::Mxfp4], false, Vec::new())],
            Engine::Sglang => vec![
                menu(only(|format| !format.element().is_integer()), true, all),
                menu(integers.clone(), true, integers),
            ],
            Engine::Transformers => {
                let plain_experts = !transformers_loses_plain_experts(inventory);
                Format::ALL.map(|format| menu(vec![format], plain_experts, all.clone())).to_vec()
            }
            Engine::Vllm | Engine::LlamaCpp | Engine::Native => vec![menu(all.clone(), true, all)],
        }
    }

    /// What speaks against storing `unit` in `format`, whatever the other units have.
    ///
    /// For llama.cpp, [`crate::gguf::Slot::objection`] says it of each matrix.
    pub fn objection(&self, inventory: &Inventory, unit: &Unit, format: Format) -> Option<Objection> {
        if self.target == Engine::LlamaCpp {
            return None;
        }
        if Format::GGUF.contains(&format) {
            return Some(Objection::refusal("only GGUF files have it, under --target llama.cpp"));
        }
        if let Some(reason) = unit.pinned {
            return Some(Objection::refusal(reason));
        }
        if let Some(linear) = unit.linears().iter().find(|linear| !linear.inputs().is_multiple_of(format.block())) {
            let (inputs, block) = (linear.inputs(), format.block());
            return Some(Objection::refusal(format!("rows of {inputs} weights are not whole blocks of {block}")));
        }
        let scheme = Scheme::new(format.layout(unit.first().columns, Scalar::Bf16), false);
        self.objection_to(inventory, unit, scheme, Dialect::CompressedTensors)
    }

    /// The same for any scheme, in any dialect of safetensors.
    pub(crate) fn objection_to(
        &self,
        inventory: &Inventory,
        unit: &Unit,
        scheme: Scheme,
        dialect: Dialect,
    ) -> Option<Objection> {
        let severity = if self.strict_widths { Severity::Refused } else { Severity::Reported };
        let width = self.refused_width(unit, scheme, dialect).map(|reason| Objection::new(severity, reason));
        let is_dense_mxfp4 = scheme.nearest_format() == Format::Mxfp4 && unit.role != Role::Experts;
        let doubt = (self.target == Engine::Vllm && is_dense_mxfp4)
            .then(|| Objection::new(Severity::Avoided, "may round the activations of dense MXFP4 layers too"));
        let (refused_width, reported_width) = if self.strict_widths { (width, None) } else { (None, width) };
        let objection =
            self.refused_scheme(inventory, unit, scheme, dialect).or(refused_width).or(doubt).or(reported_width)?;
        Some(Objection { reason: format!("{} {}", self.target, objection.reason), ..objection })
    }

    fn refused_scheme(
        &self,
        inventory: &Inventory,
        unit: &Unit,
        scheme: Scheme,
        dialect: Dialect,
    ) -> Option<Objection> {
        use Engine::{LlamaCpp, Native, Sglang, Transformers, Vllm};
        let (refuses, misreads) = (Objection::refusal, Objection::misreading);
        let is_swiglu = matches!(&unit.body, Body::Bank(bank) if bank.activation == Activation::Swiglu);
        let (is_integer, is_fp8) = (scheme.element.is_integer(), scheme.element == Element::E4m3);
        let (is_weight_only, is_k3) = (scheme.inputs == Inputs::Plain, inventory.family == "kimi_k3");
        let (is_modelopt, is_own) = (dialect == Dialect::Modelopt, dialect == Dialect::CompressedTensors);
        Some(match (self.target, unit.role) {
            (LlamaCpp | Native, _) => return None,
            (_, Role::Router) => refuses("builds routers unquantized"),
            (Transformers, _) if is_own && inventory.family == "kimi_linear" => {
                misreads("loses Kimi Linear's convolutions once anything is quantized")
            }
            (Transformers, Role::Experts) if stacks_plain_experts(inventory) => misreads(
                "finds this family's experts only when they are stacked and plain, and else draws them at random",
            ),
            (Transformers, Role::Experts) if scheme.is_nvfp4() => {
                misreads("decodes NVFP4 experts without their global scale")
            }
            (Transformers, Role::Experts) if is_own && matches!(scheme.grain, Grain::Tile(_)) => {
                refuses("cannot apply block scales to experts")
            }
            (Transformers, Role::Experts) if scheme.zero_points || scheme.signed_bytes => {
                refuses("decodes integer experts only when they are packed and symmetric")
            }
            (Vllm | Sglang, Role::Experts) if is_fp8 && is_weight_only => refuses("refuses weight-only FP8 experts"),
            (Vllm | Sglang, _) if is_own && scheme.signed_bytes && is_weight_only => {
                refuses("loads weight-only integers only when they are packed into words")
            }
            (Vllm, Role::Experts) if is_modelopt && is_fp8 && scheme.grain == Grain::Row => {
                refuses("has no method for ModelOpt's per-channel FP8 experts")
            }
            (Sglang, _)
                if is_modelopt && (is_integer || (is_fp8 && (is_weight_only || scheme.grain == Grain::Row))) =>
            {
                refuses("has no method for this ModelOpt algorithm")
            }
            (Vllm, Role::Embedding) if ["kimi", "qwen3_5"].iter().any(|name| inventory.family.starts_with(name)) => {
                refuses("builds this family's embeddings unquantized")
            }
            (Vllm, Role::Embedding | Role::Head) if inventory.family == "qwen3_next" => {
                refuses("builds Qwen3-Next's embeddings and head unquantized")
            }
            (Vllm, Role::Embedding) if !(is_own && is_integer) => {
                refuses("loads quantized embeddings only as compressed-tensors' integers")
            }
            (Sglang | Transformers, Role::Embedding) => refuses("does not load quantized embeddings"),
            (Sglang, Role::Experts) if is_k3 && !is_modelopt && scheme.nearest_format() != Format::Mxfp4 => {
                misreads("loses Kimi K3's experts unless they are MXFP4")
            }
            (Sglang, Role::Experts) if is_integer && !is_swiglu => {
                refuses("runs integer experts only with a gated SiLU")
            }
            (Sglang, Role::SharedBasis) if is_k3 => refuses("builds Kimi K3's latent projections unquantized"),
            (Sglang, role) if is_k3 && is_own && role != Role::Experts => {
                misreads("loses Kimi K3's packed dense tensors")
            }
            _ => return None,
        })
    }

    fn refused_width(&self, unit: &Unit, scheme: Scheme, dialect: Dialect) -> Option<String> {
        if !matches!(self.target, Engine::Vllm | Engine::Sglang) {
            return None;
        }
        let (linears, ranks, format) = (unit.linears(), self.tensor_parallel, scheme.nearest_format());
        // An MLP's down matrix and a mixer's output are split along their inputs.
        let split = linears[linears.len() - 1].inputs();
        let needed = match (self.target, unit.role, scheme.grain) {
            (Engine::Sglang, Role::Experts, _) if format == Format::Nvfp4 => 64,
            (.., Grain::Group(block)) => block,
            (_, role, Grain::Tile([_, block])) if role == Role::Experts || ranks > 1 => block,
            _ => 1,
        };
        if (unit.writes_stream || linears.len() == 2) && !split.is_multiple_of(ranks * needed) {
            return Some(format!("needs whole blocks of {needed} on each of {ranks} ranks, and the width is {split}"));
        }
        if let (Grain::Tile([height, _]), false) = (scheme.grain, dialect == Dialect::BlockFp8) {
            let parts = linears[0].parts_of(0..1);
            let checked = if parts.len() > 1 { &parts[..parts.len() - usize::from(ranks == 1)] } else { &[] };
            if let Some(part) = checked.iter().find(|part| !part.rows.is_multiple_of(ranks * height)) {
                return Some(format!(
                    "needs fused parts to have whole blocks of {height} rows on each of {ranks} ranks, and one has {}",
                    part.rows
                ));
            }
        }
        let is_marlin = unit.role == Role::Experts && ![Format::Mxfp4, Format::Fp8].contains(&format);
        (is_marlin && !linears[0].inputs().is_multiple_of(128)).then(|| {
            format!("needs the experts' input width to be a multiple of 128, and it is {}", linears[0].inputs())
        })
    }
}
