//! Applies an engine's load rules to a folder as it is, whoever wrote it.

use anyhow::Result;
use latentq_checkpoint::{Dialect, Matrix};
use latentq_codec::{Element, Format, Scalar};
use latentq_model::{Inventory, Model, Role, Unit};
use latentq_text::has_tokenizer;
use rayon::prelude::*;

use crate::compressed_tensors::{MXFP4, PACKED_INTEGERS};
use crate::rules::transformers_loses_plain_experts;
use crate::{Declaration, Engine, Inputs, LoadRules, Objection, Scheme, Severity, stacks_plain_experts};

/// An objection, and the unit that it is to, unless it is to the whole checkpoint.
pub(crate) type Finding<'a> = (Option<&'a str>, Objection);

impl LoadRules {
    pub(crate) fn findings<'a>(&self, inventory: &'a Inventory, model: Option<&Model>) -> Result<Vec<Finding<'a>>> {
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
        // Engines also read older forms of a tokenizer.
        let folder = &inventory.checkpoint.folder;
        if !has_tokenizer(folder) && !["tokenizer.model", "vocab.json"].iter().any(|name| folder.join(name).exists()) {
            let lack = "it has no tokenizer; copy the tokenizer files from the original model";
            findings.push((None, Objection::new(Severity::Reported, lack)));
        }
        if model.is_none() {
            let unknown = "the family is unknown, so only its config and the usual fused names were checked";
            findings.push((None, Objection::new(Severity::Reported, unknown)));
        }
        Ok(findings)
    }

    /// What rules the whole checkpoint out, whatever its schemes.
    fn objection_to_model(&self, inventory: &Inventory, model: Option<&Model>) -> Option<Objection> {
        let (target, is_transformers) = (self.target, self.target == Engine::Transformers);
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
                (true, _) if target != Engine::Sglang => None,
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
                Engine::Transformers if transformers_loses_plain_experts(inventory) => Objection::misreading(
                    "transformers skips plain experts that are not stacked, once anything is quantized",
                ),
                Engine::Transformers => {
                    Objection::misreading("transformers decodes all experts under one scheme, and they have several")
                }
                _ => Objection::refusal(format!(
                    "{target} cannot load these formats side by side; quantize with --target {target}"
                )),
            });
        } else if target == Engine::Sglang && has_integer_experts && top_format != PACKED_INTEGERS {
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
        let (fuses, is_experts) = (target != Engine::Transformers, unit.role == Role::Experts);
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
        if target == Engine::Transformers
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
