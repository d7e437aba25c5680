use anyhow::{Result, ensure};
use latentq_codec::simd::amax;
use latentq_codec::{Format, Packed, Scalar, Stored, encode_codes, nearest_scales, round_activations};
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
/// A sweep must lower it further.
pub fn panels(bench: &Bench) -> Result<()> {
    let (device, inputs, outputs) = (&bench.device, 128, 70);
    let (x, _) = bench.random([1, inputs, 132], 3)?;
    let hessian = device.product(x.view(), x.view().transposed(), Product::ASSIGN.exact())?;
    let lower = Cholesky::new(device, hessian.view())?.lower;
    let (upper, weights) = (device.download(lower.view().transposed())?, noise(outputs * inputs, 4));
    let residual = |rounded: &[f32]| -> Vec<f64> {
        let errors: Vec<_> = weights.iter().zip(rounded).map(|(weight, rounded)| weight - rounded).collect();
        upper.chunks(inputs).flat_map(|row| errors.chunks(inputs).map(|errors| dot(row, errors))).collect()
    };
    let loss = |rounded: &[f32]| residual(rounded).iter().map(|term| term * term).sum::<f64>();
    for format in Format::ALL {
        let (divisors, rounding) = (divisors(&weights, inputs, format), format.rounding(Scalar::Bf16));
        let store = |values: &[f32], scales: &[f32]| {
            Packed::new(
                format,
                Scalar::Bf16,
                encode_codes(format.element(), values, scales, &divisors),
                scales,
                &divisors,
            )
            .stored()
            .to_vec()
        };
        let mut errors = device.copy(device.upload([1, outputs, inputs], &weights)?.view().transposed())?;
        let (mut carry, mut rounded) = (device.zeros(errors.shape())?, device.zeros(errors.shape())?);
        let (mut scales, on_device) =
            (device.zeros([1, inputs / format.block(), outputs])?, device.upload([1, 1, outputs], &divisors)?);
        device.round_panel(Panel {
            rounding,
            factor: lower.view(),
            divisors: on_device.view(),
            weights: errors.view_mut(),
            carry: carry.view_mut(),
            rounded: rounded.view_mut(),
            scales: scales.view_mut(),
        })?;
        let (first, chosen) =
            (device.download(rounded.view().transposed())?, device.download(scales.view().transposed())?);
        bench.expect(&format!("the carry in {format}"), carry.view(), &residual(&first), 1e-4)?;
        let gradient = device.product(hessian.view(), errors.view(), Product::ASSIGN.exact())?;
        let (hessian, scales, on_device) = (hessian.view(), scales.view(), on_device.view());
        let views = (errors.view_mut(), rounded.view_mut());
        device.refine_panel(Refinement {
            rounding,
            hessian,
            divisors: on_device,
            scales,
            gradient,
            errors: views.0,
            rounded: views.1,
        })?;
        let refined = device.download(rounded.view().transposed())?;
        let left: Vec<_> = weights.iter().zip(&refined).map(|(weight, value)| f64::from(weight - value)).collect();
        bench.expect(&format!("the errors in {format}"), errors.view().transposed(), &left, 1e-4)?;
        ensure!(
            [&first, &refined].iter().all(|values| store(values, &chosen) == **values),
            "{format}: not what would be stored"
        );

        let nearest = store(&weights, &nearest_scales(&rounding, &weights, &divisors));
        let losses = [&refined, &first, &nearest].map(|values| loss(values));
        ensure!(losses[0] < losses[1] && losses[1] < 0.75 * losses[2], "{format}: losses of {losses:?}");
    }
    Ok(())
}
