//! The tensors that make up a quantized module in the compressed-tensors layout, read and written.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use latentq_codec::{Element, Format, Layout, Packed, Scalar};
use num_integer::gcd;
use safetensors::Dtype;

use crate::matrix::{Encoding, Packing};
use crate::tensor::dtype_of;
use crate::{Grain, Matrix, Spec, Tensor};

/// Codes, scales, and then NVFP4's global scale or an integer format's shape.
pub fn layout_specs(module: &str, rows: usize, layout: Layout) -> Vec<Spec> {
    let codes = match layout.element {
        Element::E2m1 => Spec::of_module(module, "weight_packed", Dtype::U8, &[rows, layout.code_bytes()]),
        Element::E4m3 => Spec::of_module(module, "weight", Dtype::F8_E4M3, &[rows, layout.code_bytes()]),
        Element::Int4 | Element::Int8 => {
            Spec::of_module(module, "weight_packed", Dtype::I32, &[rows, layout.code_bytes() / 4])
        }
        Element::Spans(kind) => unreachable!("no folder is planned with {kind}"),
    };
    let mut specs = vec![
        codes,
        Spec::of_module(module, "weight_scale", dtype_of(layout.scale), &[rows, layout.columns / layout.block]),
    ];
    if layout.element.is_integer() {
        specs.push(Spec::of_module(module, "weight_shape", Dtype::I64, &[2]));
    } else if Format::of_layout(layout) == Some(Format::Nvfp4) {
        specs.push(Spec::of_module(module, "weight_global_scale", Dtype::F32, &[1]));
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
    Tensor::new(Spec::of_module(module, "input_global_scale", Dtype::F32, &[1]), divisor.to_le_bytes().to_vec())
}

/// Finds a module's weights by the tensors that are there, since published configs leave modules out.
pub(crate) fn find(
    module: &str,
    [rows, columns]: [usize; 2],
    tile: [usize; 2],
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
        Some(scales) => Encoding::Packed(Box::new(packing(&data, scales, [rows, columns], tile, lookup)?)),
    };
    Ok(Some(Matrix::new(module.into(), [rows, columns], data, encoding)))
}

fn packing(
    codes: &Tensor,
    scales: Arc<Tensor>,
    [rows, columns]: [usize; 2],
    tile: [usize; 2],
    lookup: impl Fn(&str) -> Option<Arc<Tensor>>,
) -> Result<Packing> {
    let element = infer_element(codes, columns)?;
    let unimplemented = ["weight_g_idx", "pre_quant_scale", "input_zero_point", "weight_zero_point"];
    let unimplemented = &unimplemented[..unimplemented.len() - usize::from(element == Element::Int4)];
    if let Some(extra) = unimplemented.iter().find_map(|suffix| lookup(suffix)) {
        bail!("{extra} changes what its module computes, which is not implemented; start from the unquantized model");
    }
    codes.expect_shape(&[rows, columns * element.bits() / codes.spec.dtype.bitsize()])?;
    let scale = scales.scalar().or((scales.spec.dtype == Dtype::U8).then_some(Scalar::E8m0));
    let Some((scale, (grain, block))) = scale.zip(infer_grain(&scales.spec.shape, element, [rows, columns], tile))
    else {
        bail!(
            "{scales} is {} {:?}, which gives no scales to {rows} rows of {columns}; \
             check the block size in config.json",
            scales.spec.dtype,
            scales.spec.shape
        )
    };
    let layout = Layout { element, scale, block, columns };
    let is_nvfp4 = Format::of_layout(layout) == Some(Format::Nvfp4);
    let packing = Packing {
        divisor: lookup("weight_global_scale").filter(|_| is_nvfp4),
        input_scale: lookup(if is_nvfp4 { "input_global_scale" } else { "input_scale" }),
        zero_points: lookup("weight_zero_point").filter(|_| element == Element::Int4),
        shape: lookup("weight_shape"),
        layout,
        grain,
        scales,
    };
    ensure!(packing.divisor.is_some() == is_nvfp4, "{codes} has no global scale; check that all shards are there");
    for single in packing.divisor.iter().chain(&packing.input_scale) {
        ensure!(single.spec.size() == 1, "{single} must hold one number");
    }
    if let Some(zero_points) = &packing.zero_points {
        ensure!(zero_points.spec.dtype == Dtype::I32, "{zero_points} must be packed into I32; save it again");
        zero_points.expect_shape(&[rows.div_ceil(8), columns / block])?;
    }
    Ok(packing)
}

fn infer_element(codes: &Tensor, columns: usize) -> Result<Element> {
    let row_length = codes.spec.shape.get(1).copied().unwrap_or(0);
    let element = match codes.spec.dtype {
        Dtype::U8 if columns.is_multiple_of(2) => Some(Element::E2m1),
        Dtype::F8_E4M3 => Some(Element::E4m3),
        Dtype::I8 => Some(Element::Int8),
        Dtype::I32 if row_length * 8 == columns => Some(Element::Int4),
        Dtype::I32 if row_length * 4 == columns => Some(Element::Int8),
        _ => None,
    };
    element.with_context(|| {
        format!(
            "{codes} is {} {:?}, which is no known packing of {columns} columns",
            codes.spec.dtype, codes.spec.shape
        )
    })
}

/// What shares a scale, and the longest run of a row that always does.
fn infer_grain(shape: &[usize], element: Element, size: [usize; 2], tile: [usize; 2]) -> Option<(Grain, usize)> {
    let ([rows, columns], tiles) = (size, [size[0].div_ceil(tile[0]), size[1].div_ceil(tile[1])]);
    match *shape {
        [] | [1] => Some((Grain::Tensor, columns)),
        [count, 1] if count == rows && Grain::of_row(element, columns) == Grain::Row => Some((Grain::Row, columns)),
        _ if element == Element::E4m3 && shape == tiles => Some((Grain::Tile(tile), gcd(tile[1], columns))),
        [count, groups] if count == rows && groups > 0 && columns.is_multiple_of(groups) => {
            Some((Grain::Group(columns / groups), columns / groups))
        }
        _ => None,
    }
}

/// The shape of a quantized module that no config describes.
pub(crate) fn implied_shape(module: &str, lookup: impl Fn(&str) -> Option<Arc<Tensor>>) -> Result<[usize; 2]> {
    let codes = lookup("weight_packed").or_else(|| lookup("weight"));
    let codes =
        codes.with_context(|| format!("`{module}` has scales and no weights; check that all shards are there"))?;
    let stated = lookup("weight_shape").filter(|shape| shape.spec.dtype == Dtype::I64);
    let stated = stated.and_then(|shape| Some(u64::from_le_bytes(*shape.bytes.last_chunk()?) as usize));
    match (codes.spec.shape.as_slice(), codes.spec.dtype, stated) {
        ([0, _] | [_, 0], ..) => bail!("{codes} is empty; download it again"),
        (&[rows, bytes], Dtype::U8, _) => Ok([rows, 2 * bytes]),
        (&[rows, _], Dtype::I32, Some(columns)) => Ok([rows, columns]),
        (&[rows, columns], Dtype::F8_E4M3 | Dtype::I8, _) => Ok([rows, columns]),
        (shape, dtype, _) => bail!("{codes} is {dtype} {shape:?}, which is no known packing of one matrix"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn tensor(dtypes: &'static [Dtype]) -> impl Strategy<Value = Arc<Tensor>> {
        let shape = prop::collection::vec(prop::sample::select(&[1, 2, 3, 8, 16, 32][..]), 0..3);
        (prop::sample::select(dtypes), shape).prop_map(|(dtype, shape)| {
            let spec = Spec { name: "any".into(), dtype, shape };
            Arc::new(Tensor::new(spec.clone(), vec![0x30; spec.bytes() as usize]))
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 20_000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn any_tensors_are_refused_or_give_a_whole_finite_matrix(
            codes in tensor(&[Dtype::U8, Dtype::I8, Dtype::I32, Dtype::F8_E4M3, Dtype::BF16]),
            scales in tensor(&[Dtype::U8, Dtype::F8_E4M3, Dtype::F32, Dtype::I32]),
            extra in prop::option::of(tensor(&[Dtype::F32, Dtype::I32])),
            extra_suffix in prop::sample::select(&["weight_global_scale", "weight_zero_point", "input_scale"][..]),
            words in prop::sample::select(&[1, 2, 4, 8][..]),
            tile in prop::array::uniform2(1..20usize),
        ) {
            let lookup = |suffix: &str| match suffix {
                "weight" => Some(codes.clone()),
                "weight_scale" => Some(scales.clone()),
                _ => extra.clone().filter(|_| suffix == extra_suffix),
            };
            let size = |axis: usize| codes.spec.shape.get(axis).copied().unwrap_or(1);
            if let Ok(Some(matrix)) = find("module", [size(0), size(1) * words], tile, lookup)
                && let Ok(weights) = matrix.weights()
            {
                let values = weights.stored().to_vec();
                prop_assert!(values.len() == matrix.size() && values.iter().all(|value| value.is_finite()));
            }
        }
    }
}
