use anyhow::{Result, ensure};
use latentq_codec::simd::amax;
use latentq_codec::{
    Format, Packed, Scalar, Scaling, Stored, encode_codes, nearest_scales, round_activations, round_to_nearest,
};
use latentq_compute::{Cholesky, Panel, Product, Refinement};

use super::{Bench, dot, noise};

fn divisors(values: &[f32], columns: usize, format: Format) -> Vec<f32> {
    format.divisors(&values.chunks(columns).map(amax).collect::<Vec<_>>(), Scalar::Bf16)
}

pub fn codecs(bench: &Bench) -> Result<()> {
    let (device, shape) = (&bench.device, [1, 1100, 256]);
    let (tensor, values) = bench.random(shape, 1)?;
    for format in Format::ALL {
        let divisors = divisors(&values, 256, format);
        let scales = nearest_scales(&format.rounding(Scalar::Bf16), &values, &divisors);
        let codes = encode_codes(format.element(), &values, &scales, &divisors);
        let on_device = device.upload([1, 1100, 256 / format.block()], &scales)?;
        ensure!(
            device.pack(format.element(), tensor.view(), on_device.view(), &divisors)? == codes,
            "codes of {format}"
        );
        let packed = Packed::new(format, Scalar::Bf16, codes, &scales, &divisors);
        let pieces = [packed.stored().rows(0..3, 256), packed.stored().rows(3..1100, 256)];
        ensure!(
            device.download(device.load(shape, &pieces)?.view())? == packed.stored().to_vec(),
            "values of {format}"
        );
    }
    for format in Format::GGUF {
        let encoded = round_to_nearest(format, Scalar::Bf16, &values, &[1.0; 1100]);
        let pieces = [encoded.stored().rows(0..3, 256), encoded.stored().rows(3..1100, 256)];
        ensure!(
            device.download(device.load(shape, &pieces)?.view())? == encoded.stored().to_vec(),
            "values of {format}"
        );
    }
    for scalar in [Scalar::F32, Scalar::F16, Scalar::Bf16] {
        let bytes = scalar.encode(&values);
        ensure!(
            device.download(device.load(shape, &[Stored::Plain(scalar, &bytes)])?.view())? == scalar.to_vec(&bytes),
            "{scalar:?}"
        );
    }
    Ok(())
}

pub fn activations(bench: &Bench) -> Result<()> {
    let ((mut x, mut values), divisors) = (bench.random([1, 3, 48], 2)?, [0.01, 300.0, 1e5]);
    bench.device.round_activations(&mut x, &divisors)?;
    values.chunks_mut(48).zip(divisors).for_each(|(row, divisor)| round_activations(row, divisor));
    ensure!(bench.device.download(x.view())? == values);
    Ok(())
}

/// The carry must end as the term whose square is the loss, and that loss must be well under nearest rounding's.
/// A sweep must lower it further, and both must give values that the format stores. One row is zeros.
pub fn panels(bench: &Bench) -> Result<()> {
    let (device, inputs, outputs) = (&bench.device, 128, 70);
    let (x, _) = bench.random([1, inputs, 132], 3)?;
    let hessian = device.product(x.view(), x.view().transposed(), Product::ASSIGN.exact())?;
    let lower = Cholesky::new(device, hessian.view())?.lower;
    let (upper, mut weights) = (device.download(lower.view().transposed())?, noise(outputs * inputs, 4));
    weights[inputs..2 * inputs].fill(0.0);
    let residual = |rounded: &[f32]| -> Vec<f64> {
        let errors: Vec<_> = weights.iter().zip(rounded).map(|(weight, rounded)| weight - rounded).collect();
        upper.chunks(inputs).flat_map(|row| errors.chunks(inputs).map(|errors| dot(row, errors))).collect()
    };
    let loss = |rounded: &[f32]| residual(rounded).iter().map(|term| term * term).sum::<f64>();
    // A panel is half of a span, so rows go in pairs.
    let paired = |values: &[f32], format: Format| divisors(values, inputs.max(format.span()), format);
    for format in Format::every() {
        let (divisors, rounding, block) =
            (divisors(&weights, inputs, format), format.rounding(Scalar::Bf16), format.block());
        let rule = rounding.unit_rule();
        let units: Vec<_> =
            rule.iter().flat_map(|rule| weights.chunks(rule.span).map(|span| rule.unit(amax(span)))).collect();
        let by_block =
            (0..weights.len() / block).map(|at| units.get(at * block / format.span()).copied().unwrap_or(f32::NAN));
        let by_input =
            |width: usize, values: &[f32]| device.copy(device.upload([1, outputs, width], values)?.view().transposed());
        let (mut errors, mut scales) =
            (by_input(inputs, &weights)?, by_input(inputs / block, &by_block.collect::<Vec<_>>())?);
        let (mut carry, mut rounded) = (device.zeros(errors.shape())?, device.zeros(errors.shape())?);
        let (mut offsets, on_device) = (device.blank(scales.shape())?, device.upload([1, 1, outputs], &divisors)?);
        device.round_panel(Panel {
            rounding,
            factor: lower.view(),
            divisors: on_device.view(),
            weights: errors.view_mut(),
            carry: carry.view_mut(),
            rounded: rounded.view_mut(),
            scales: scales.view_mut(),
            offsets: offsets.view_mut(),
        })?;
        let first = device.download(rounded.view().transposed())?;
        bench.expect(&format!("the carry in {format}"), carry.view(), &residual(&first), 1e-4)?;
        let gradient = device.product(hessian.view(), errors.view(), Product::ASSIGN.exact())?;
        device.refine_panel(Refinement {
            rounding,
            hessian: hessian.view(),
            divisors: on_device.view(),
            scales: scales.view(),
            offsets: offsets.view(),
            gradient,
            errors: errors.view_mut(),
            rounded: rounded.view_mut(),
        })?;
        let refined = device.download(rounded.view().transposed())?;
        let left: Vec<_> = weights.iter().zip(&refined).map(|(weight, value)| f64::from(weight - value)).collect();
        bench.expect(&format!("the errors in {format}"), errors.view().transposed(), &left, 1e-4)?;

        let (scales, offsets) =
            (device.download(scales.view().transposed())?, device.download(offsets.view().transposed())?);
        let divisors = paired(&weights, format);
        for values in [&first, &refined] {
            let shifted: Vec<_> = values.iter().enumerate().map(|(at, value)| value + offsets[at / block]).collect();
            let (shifted, on_device) = (
                device.upload([1, divisors.len(), values.len() / divisors.len()], &shifted)?,
                device.upload([1, 1, scales.len()], &scales)?,
            );
            let codes = device.pack(format.element(), shifted.view(), on_device.view(), &divisors)?;
            let scaling = Scaling { scales: &scales, offsets: &offsets, units: &units, divisors: &divisors };
            let stored = Packed::encode(format, Scalar::Bf16, codes, scaling).stored().to_vec();
            ensure!(stored == *values, "{format}: not what would be stored");
        }

        let nearest = round_to_nearest(format, Scalar::Bf16, &weights, &divisors).stored().to_vec();
        let losses = [&refined, &first, &nearest].map(|values| loss(values));
        ensure!(losses[0] < losses[1] && losses[1] < 0.75 * losses[2], "{format}: losses of {losses:?}");
    }
    Ok(())
}
