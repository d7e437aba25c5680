//! Converts to a GGUF file.

use std::collections::BTreeMap;
use std::path::Path;
use std::slice;

use anyhow::Result;
use latentq_checkpoint::Matrix;
use latentq_checkpoint::gguf::CANARY;
use latentq_codec::ggml::BlockType;
use latentq_codec::{Element, Layout, Scalar};
use latentq_export::gguf::{Blueprint, Output, Slot, TokenizerKeys};
use latentq_model::{Model, Role};

use super::job::{self, Job};
use super::source::Source;
use super::{ConversionOptions, Loss};
use crate::Events;
use crate::host::files::require_space;

/// The type that takes a matrix's weights or codes as they are.
fn own_type(matrix: &Matrix) -> Option<BlockType> {
    match matrix.layout() {
        Some(layout) if matrix.has_zero_points() => BlockType::of_layout(Layout { element: Element::Int8, ..layout }),
        Some(layout) => BlockType::of_layout(layout),
        None => matrix.block_type().or_else(|| BlockType::of_scalar(matrix.scalar()?)),
    }
}

/// A slot's type, with the reason if its matrices are quantized and have to be decoded.
pub fn choose(slot: &Slot, allow_lossy: bool) -> (BlockType, Option<&'static str>) {
    let (first, own) = (slot.matrices[0], own_type(slot.matrices[0]));
    let reason = match own {
        _ if slot.matrices.iter().any(|matrix| own_type(matrix) != own) => "the experts differ in format",
        None => "no GGUF type has their codes",
        Some(kind) => match slot.objection(kind) {
            None => return (kind, None),
            Some(reason) => reason,
        },
    };
    // BF16 holds all of MXFP4. FP8 fills whole models, which F32 would make four times as large.
    let suits_bf16 = |layout: Layout| layout.element == Element::E4m3 || layout.scale == Scalar::E8m0;
    let is_narrow = !slot.is_exact && (allow_lossy || first.layout().is_some_and(suits_bf16));
    (if is_narrow { BlockType::Bf16 } else { BlockType::F32 }, first.layout().map(|_| reason))
}

/// Writes a matrix with its values, as far as `kind` holds them.
pub fn write_matrix(output: &Output, matrix: &Matrix, kind: BlockType) -> Result<Loss> {
    let (weights, Matrix { module, columns, .. }) = (matrix.weights()?, matrix);
    if let Some(scalar) = kind.scalar().filter(|_| own_type(matrix) != Some(kind)) {
        let mut bytes = vec![0; kind.bytes(matrix.size())];
        let loss = Loss::decode(module, weights.stored(), *columns, scalar, &mut bytes)?;
        return output.write(matrix, &bytes, None).map(|()| loss);
    }
    let ((blocks, is_exact), divisor) = (kind.pack(weights.stored()), matrix.divisor()?);
    output.write(matrix, &blocks, divisor)?;
    if is_exact {
        return Ok(Loss::default());
    }
    let written = kind.unpack(&blocks, *columns, divisor);
    Loss::between(module, weights.stored(), written.stored(), *columns).map(Loss::unless_negligible)
}

/// The tensors that llama.cpp's text model has no use for.
pub fn dropped(model: &Model) -> Vec<String> {
    let inventory = &model.inventory;
    let unused = inventory.checkpoint.tensors().filter(|tensor| inventory.role_of(tensor) == Role::Other);
    let input_scales = inventory.units.iter().flat_map(|unit| unit.matrices()).filter_map(Matrix::input_scale);
    unused.chain(input_scales).map(|tensor| tensor.name().to_owned()).collect()
}

/// Writes the file `path`.
pub fn write(
    source: &Source,
    path: &Path,
    options: &ConversionOptions,
    notes: &mut Vec<String>,
    events: Events,
) -> Result<Loss> {
    let model = source.subject.known()?;
    let blueprint = Blueprint::new(model)?;
    let TokenizerKeys { mut keys, caveats } = TokenizerKeys::read(model)?;
    notes.extend(caveats);

    let (mut kinds, mut jobs, mut decoded) = (Vec::new(), Vec::new(), BTreeMap::<_, usize>::new());
    for slot in &blueprint.slots {
        let (kind, reason) = choose(slot, options.allow_lossy);
        if let Some(reason) = reason {
            *decoded.entry((slot.matrices[0].format_name(), kind.to_string(), reason)).or_default() +=
                slot.matrices.len();
        }
        let job = |&matrix| {
            Job::on_matrices(slice::from_ref(matrix), reason.is_some(), move |output| {
                write_matrix(output, matrix, kind)
            })
        };
        jobs.extend(slot.matrices.iter().map(job));
        kinds.push(kind);
    }
    notes.extend(
        decoded
            .iter()
            .map(|((before, after, reason), count)| format!("{count} matrices go from {before} to {after}: {reason}")),
    );

    // The header is laid out before any loss is known, so the canary goes along only where none is possible.
    let canary = source.canary()?;
    if !options.allow_lossy && !canary.is_empty() {
        keys.insert(CANARY.into(), serde_json::to_string(&canary)?.into());
    }
    require_space(path.parent().unwrap_or(path), Output::bytes(&blueprint, &kinds, keys.clone())?)?;
    let output = Output::create(path, &blueprint, &kinds, keys)?;
    let loss = job::run(source, jobs, (&output, Output::sync), Loss::dropping(dropped(model)), options, events)?;
    output.finish()?;
    if loss.vanished_weights > 0 {
        notes.push(format!(
            "{} weights are too small for F16 scales; no matrix changes by 1e-12 of its norm",
            loss.vanished_weights
        ));
    }
    Ok(loss)
}
