//! A model as llama.cpp wants it: its names, keys and orders, and the tokenizer.
//!
//! A [`Blueprint`] lists the [`Slot`]s. The caller gives each a type, and then feeds an [`Output`] in any order.

mod architecture;
mod blueprint;
mod feed_forward;
mod mixers;
mod output;
mod tokenizer;

use std::path::Path;

use latentq_checkpoint::Dialect;
use latentq_model::{Inventory, Model};

pub use blueprint::{Blueprint, Slot};
pub use output::Output;
pub use tokenizer::TokenizerKeys;

use crate::engines::quoted;
use crate::findings::Finding;
use crate::{Objection, Severity};

/// llama.cpp's load rules.
pub(crate) fn findings<'a>(inventory: &'a Inventory, model: Option<&Model>, path: &Path) -> Vec<Finding<'a>> {
    let blueprint = match model.map(Blueprint::build) {
        Some(Ok(blueprint)) => blueprint,
        Some(Err(error)) => {
            return vec![(None, Objection::refusal(format!("llama.cpp cannot run this model: {error:#}")))];
        }
        None => return vec![(None, Objection::refusal("llama.cpp loads GGUF files only, and this family is unknown"))],
    };
    if inventory.checkpoint.quantization.dialect != Dialect::Gguf {
        let command = format!("latentq convert {} --to gguf -o model.gguf", quoted(path));
        return vec![(None, Objection::refusal(format!("llama.cpp loads GGUF files only; run: {command}")))];
    }
    blueprint.caveat().into_iter().map(|caveat| (None, Objection::new(Severity::Reported, caveat))).collect()
}
