//! The tensors that make up a quantized module in the compressed-tensors layout, read and written.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use latentq_codec::{Element, Format, Layout, Packed, Scalar};
use safetensors::Dtype;

use crate::matrix::{Encoding, Packing};
use crate::tensor::dtype_of;
use crate::{Matrix, Spec, Tensor};

fn spec(module: &str, suffix: &str, dtype: Dtype, shape: &[usize]) -> Spec {
    Spec { name: format!("{module}.{suffix}"), dtype, shape: shape.to_vec() }
}

/// Codes, scales, and then NVFP4's global scale or an integer format's shape.
fn layout_specs(module: &str, rows: usize, layout: Layout) -> Vec<Spec> {
    let codes = match layout.element {
        Element::E2m1 => spec(module, "weight_packed", Dtype::U8, &[rows, layout.code_bytes()]),
        Element::E4m3 => spec(module, "weight", Dtype::F8_E4M3, &[rows, layout.code_bytes()]),
        Element::Int4 | Element::Int8 => spec(module, "weight_packed", Dtype::I32, &[rows, layout.code_bytes() / 4]),
    };
    let mut specs =
        vec![codes, spec(module, "weight_scale", dtype_of(layout.scale), &[rows, layout.columns / layout.block])];
    if layout.element.is_integer() {
        specs.push(spec(module, "weight_shape", Dtype::I64, &[2]));
    } else if Format::of_layout(layout) == Some(Format::Nvfp4) {
        specs.push(spec(module, "weight_global_scale", Dtype::F32, &[1]));
    }
    specs
}

/// The tensors that `matrix` becomes under `layout`.
pub fn packed_specs(matrix: &Matrix, layout: Layout) -> Vec<Spec> {
    layout_specs(&matrix.module, matrix.rows, layout)
}

/// The tensors that store a quantized module.
pub fn packed_tensors(module: &str, packed: Packed) -> Vec<Tensor> {
    let (rows, layout) = (packed.rows(), packed.layout);
    let last = match packed.divisor {
        Some(divisor) => divisor.to_le_bytes().to_vec(),
        None => [rows, layout.columns].map(|size| (size as i64).to_le_bytes()).concat(),
    };
    let data = [packed.codes, packed.scales, last];
    layout_specs(module, rows, layout).into_iter().zip(data).map(|(spec, bytes)| Tensor::new(spec, bytes)).collect()
}

/// The tensor that makes engines round a module's inputs to NVFP4.
pub fn input_scale_tensor(module: &str, divisor: f32) -> Tensor {
    Tensor::new(spec(module, "input_global_scale", Dtype::F32, &[1]), divisor.to_le_bytes().to_vec())
}

/// Finds a module's weights by the tensors that are there, since published configs leave modules out.
pub(crate) fn find(
    module: &str,
    [rows, columns]: [usize; 2],
    lookup: impl Fn(&str) -> Option<Arc<Tensor>>,
) -> Result<Option<Matrix>> {
    let (packed, plain) = (lookup("weight_packed"), lookup("weight"));
    if let (Some(packed), Some(_)) = (&packed, &plain) {
        bail!("{packed} stands beside a plain `weight`; remove the one that is stale");
    }
    let is_packed = packed.is_some();
    let Some(data) = packed.or(plain) else { return Ok(None) };
    let encoding = match lookup("weight_scale") {
        None if is_packed => bail!("{data} has no `{module}.weight_scale`; check that all shards are there"),
        None => {
            let scalar = data.weight_scalar()?;
            data.expect_shape(&[rows, columns])?;
            Encoding::Plain(scalar)
        }
        Some(scales) => {
            let layout = infer_layout(&data, &scales, columns)?;
            let mut packing = Packing { layout, scales, divisor: None, input_divisor: None, extras: Vec::new() };
            let specs = layout_specs(module, rows, layout);
            data.expect_shape(&specs[0].shape)?;
            packing.scales.expect_shape(&specs[1].shape)?;
            if Format::of_layout(layout) == Some(Format::Nvfp4) {
                packing.divisor = lookup("weight_global_scale");
                ensure!(
                    packing.divisor.is_some(),
                    "{data} has no `{module}.weight_global_scale`; check that all shards are there"
                );
                packing.input_divisor = lookup("input_global_scale");
            }
            for divisor in packing.divisor.iter().chain(&packing.input_divisor) {
                ensure!(divisor.spec.shape.iter().product::<usize>() == 1, "{divisor} must hold one number");
            }
            packing.extras.extend(lookup("weight_shape"));
            Encoding::Packed(Box::new(packing))
        }
    };
    Ok(Some(Matrix { module: module.into(), rows, columns, data, first_row: 0, encoding }))
}

fn infer_layout(codes: &Tensor, scales: &Tensor, columns: usize) -> Result<Layout> {
    let row_length = |tensor: &Tensor| tensor.spec.shape.get(1).copied().unwrap_or(0);
    let element = match codes.spec.dtype {
        Dtype::U8 if columns.is_multiple_of(2) => Some(Element::E2m1),
        Dtype::F8_E4M3 => Some(Element::E4m3),
        Dtype::I32 if row_length(codes) * 8 == columns => Some(Element::Int4),
        Dtype::I32 if row_length(codes) * 4 == columns => Some(Element::Int8),
        _ => None,
    };
    let element = element.with_context(|| {
        format!(
            "{codes} is {} {:?}, which is no known packing of {columns} columns",
            codes.spec.dtype, codes.spec.shape
        )
    })?;
    let scale = scales.scalar().or((scales.spec.dtype == Dtype::U8).then_some(Scalar::E8m0));
    let blocks = row_length(scales);
    match scale {
        Some(scale) if blocks > 0 && columns.is_multiple_of(blocks) => {
            Ok(Layout { element, scale, block: columns / blocks, columns })
        }
        _ => bail!(
            "{scales} is {} {:?}, which gives no scales to rows of {columns}",
            scales.spec.dtype,
            scales.spec.shape
        ),
    }
}
