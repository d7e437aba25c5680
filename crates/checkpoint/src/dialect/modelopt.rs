//! The tensors of NVIDIA ModelOpt's layout.

use anyhow::{Result, ensure};
use latentq_codec::ggml::flip_signs;
use latentq_codec::{Scalar, Stored};
use safetensors::Dtype;

use crate::{Grain, Spec, Tensor};

/// The file in which ModelOpt describes a checkpoint.
pub const CONFIG: &str = "hf_quant_config.json";

/// A global scale in the other convention: ModelOpt multiplies by it, and compressed-tensors divides.
pub(super) fn reciprocal(tensor: &Tensor, name: String, shape: &[usize]) -> Result<Tensor> {
    ensure!(tensor.spec.size() == 1, "{tensor} must hold one number; store each expert as a module of its own");
    let value = tensor.weight_scalar()?.to_vec(&tensor.bytes)[0].recip();
    Ok(tensor
        .standing_for(Spec { name, dtype: Dtype::F32, shape: shape.to_vec() }, value.to_le_bytes().to_vec().into()))
}

/// What a compressed-tensors tensor is called here, with its type and shape, unless it has no counterpart.
///
/// It is part of a module with scales of this `grain`, or of none. Integers must have 8 bits.
pub fn spec(source: &Spec, grain: Option<Grain>) -> Option<Spec> {
    let Some((module, suffix)) = source.name.rsplit_once('.') else { return Some(source.clone()) };
    let spec = |suffix, dtype, shape: &[usize]| Some(Spec::of_module(module, suffix, dtype, shape));
    match (suffix, grain, source.shape.as_slice()) {
        ("weight_packed", Some(_), &[rows, words]) if source.dtype == Dtype::I32 => {
            spec("weight", Dtype::I8, &[rows, 4 * words])
        }
        ("weight_packed", Some(_), shape) => spec("weight", source.dtype, shape),
        ("weight_global_scale", Some(_), _) => spec("weight_scale_2", Dtype::F32, &[]),
        ("input_global_scale" | "input_scale", Some(_), _) => spec("input_scale", Dtype::F32, &[]),
        ("weight_scale", Some(Grain::Tensor), _) => spec(suffix, Dtype::F32, &[]),
        ("weight_scale", Some(Grain::Row), &[rows, _]) => spec(suffix, Dtype::F32, &[rows]),
        ("weight_scale", Some(Grain::Tile(_)), &[rows, columns]) => spec(suffix, Dtype::F32, &[rows, 1, columns, 1]),
        ("weight_shape", Some(_), _) => None,
        ("k_scale" | "v_scale", None, [1]) => spec(&format!("{}_proj.{suffix}", &suffix[..1]), source.dtype, &[]),
        _ => Some(source.clone()),
    }
}

/// The tensor that [`spec`] describes.
pub fn tensor(source: &Tensor, grain: Option<Grain>) -> Result<Option<Tensor>> {
    let Some(spec) = spec(&source.spec, grain) else { return Ok(None) };
    Ok(Some(match (source.spec.dtype, spec.dtype) {
        _ if grain.is_some() && source.name().ends_with("_global_scale") => reciprocal(source, spec.name, &spec.shape)?,
        (from, to) if from == to => source.renamed(spec.name, &spec.shape),
        (_, Dtype::I8) => {
            let mut codes = vec![0; source.bytes.len()];
            flip_signs(&source.bytes, &mut codes);
            Tensor::new(spec, codes)
        }
        _ => Tensor::new(spec, Scalar::F32.encode(&Stored::Plain(source.weight_scalar()?, &source.bytes).to_vec())),
    }))
}
