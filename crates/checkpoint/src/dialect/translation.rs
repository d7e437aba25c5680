//! Shows ModelOpt's and DeepSeek's tensors as compressed-tensors would have written them.

use std::sync::Arc;

use anyhow::{Result, bail};
use indexmap::IndexMap;
use safetensors::Dtype;

use super::modelopt::reciprocal;
use super::{Dialect, Quantization};
use crate::Tensor;

type Tensors = IndexMap<String, Arc<Tensor>>;

/// All tensors in their order, unless none needs translating.
pub(crate) fn translate(tensors: &Tensors, quantization: &Quantization) -> Result<Option<Tensors>> {
    let is_foreign = |name: &String| name.ends_with(".weight_scale_2") || name.ends_with(".weight_scale_inv");
    if ![Dialect::Modelopt, Dialect::BlockFp8].contains(&quantization.dialect) && !tensors.keys().any(is_foreign) {
        return Ok(None);
    }
    let mut translated = Tensors::with_capacity(tensors.len());
    for tensor in tensors.values() {
        let tensor = translate_one(tensor, tensors)?.map_or_else(|| tensor.clone(), Arc::new);
        if let Some(first) = translated.insert(tensor.name().to_owned(), tensor.clone()) {
            bail!("{first} and {tensor} are the same thing in two dialects; remove the one that is stale");
        }
    }
    Ok(Some(translated))
}

fn translate_one(tensor: &Tensor, all: &Tensors) -> Result<Option<Tensor>> {
    let Some((module, suffix)) = tensor.name().rsplit_once('.') else { return Ok(None) };
    let (shape, name) = (tensor.spec.shape.as_slice(), |suffix: &str| format!("{module}.{suffix}"));
    Ok(Some(match (suffix, shape) {
        ("weight", _) if tensor.spec.dtype == Dtype::U8 && all.contains_key(&name("weight_scale")) => {
            tensor.renamed(name("weight_packed"), shape)
        }
        ("weight_scale_2", _) => reciprocal(tensor, name("weight_global_scale"), &[1])?,
        ("input_scale", _) if all.contains_key(&name("weight_scale_2")) => {
            reciprocal(tensor, name("input_global_scale"), &[1])?
        }
        ("input_scale", []) => tensor.renamed(name(suffix), &[1]),
        // In spite of its name, `weight_scale_inv` multiplies.
        ("weight_scale" | "weight_scale_inv", _) => match *shape {
            [] | [1] => tensor.renamed(name("weight_scale"), &[1]),
            [rows] => tensor.renamed(name("weight_scale"), &[rows, 1]),
            [rows, 1, columns, 1] => tensor.renamed(name("weight_scale"), &[rows, columns]),
            _ => tensor.renamed(name("weight_scale"), shape),
        },
        // The cache's scales belong to the attention module, and not to its projections.
        ("k_scale" | "v_scale", [] | [1]) => match module.strip_suffix(&format!("{}_proj", &suffix[..1])) {
            Some(attention) => tensor.renamed(format!("{attention}{suffix}"), &[1]),
            None => return Ok(None),
        },
        _ => return Ok(None),
    }))
}
