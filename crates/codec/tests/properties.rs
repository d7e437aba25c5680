//! What must hold for every input.

use latentq_codec::{
    Element, Format, Packed, Scalar, UNEVEN_LEVELS, encode_codes, nearest_scales, round_to_nearest, simd,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const ELEMENTS: [Element; 4] = [Element::E2m1, Element::E4m3, Element::Int4, Element::Int8];
const COLUMNS: usize = 128;

fn values(element: Element) -> impl Iterator<Item = f32> {
    (0..1u32 << element.bits()).map(move |code| element.decode(code as u8)).filter(|value| !value.is_nan())
}

fn nearest(format: Format, model: Scalar, weights: &[f32]) -> Packed {
    let divisors = format.divisors(&weights.chunks(COLUMNS).map(simd::amax).collect::<Vec<_>>(), model);
    let scales = nearest_scales(&format.rounding(model), weights, &divisors);
    Packed::new(format, model, encode_codes(format.element(), weights, &scales, &divisors), &scales, &divisors)
}

#[test]
fn float_codes_have_their_specified_values() {
    assert_eq!(values(Element::E2m1).take(8).collect::<Vec<_>>(), [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]);
    for code in 0..127u8 {
        let (exponent, mantissa) = (i32::from(code >> 3), f32::from(code & 7) / 8.0);
        let expected = if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2f32.powi(exponent - 7) };
        assert_eq!((Element::E4m3.decode(code), Element::E4m3.decode(code | 128)), (expected, -expected));
    }
    assert!(Element::E4m3.decode(0x7f).is_nan() && Element::E4m3.decode(0xff).is_nan());
}

#[test]
fn ties_go_to_the_even_code() {
    for (tie, even) in [(0.25, 0.0), (0.75, 1.0), (1.25, 1.0), (1.75, 2.0), (2.5, 2.0), (3.5, 4.0), (5.0, 4.0)] {
        assert_eq!((Element::E2m1.grid().snap(tie), Element::E2m1.grid().snap(-tie)), (even, -even));
        assert_eq!(Element::E2m1.decode(Element::E2m1.encode(tie)), even);
    }
}

#[test]
fn zeros_get_finite_scales_and_stay_zero() {
    let mut beside_small = [0.0; 2 * COLUMNS];
    beside_small[COLUMNS..].fill(1e-3);
    for (format, model) in Format::ALL.into_iter().flat_map(|format| [(format, Scalar::Bf16), (format, Scalar::F16)]) {
        for weights in [&[0.0; 2 * COLUMNS], &beside_small] {
            let packed = nearest(format, model, weights);
            assert!(packed.layout.scale.to_vec(&packed.scales).iter().all(|scale| scale.is_normal()), "{format}");
            assert_eq!(packed.stored().to_vec()[..COLUMNS], [0.0; COLUMNS], "{format}");
        }
    }
}

#[test]
fn zeros_stay_zero_in_gguf_beside_weights_of_any_size() {
    for (format, other) in Format::GGUF.into_iter().flat_map(|format| [0.0, 1e-20, -1e-3, 40.0].map(|at| (format, at)))
    {
        let mut weights = [0.0; 256];
        weights[32..].fill(other);
        let decoded = round_to_nearest(format, Scalar::Bf16, &weights, &[1.0]).stored().to_vec();
        assert_eq!(decoded[..32], [0.0; 32], "{format}");
        assert!(
            decoded[32..].iter().all(|value| (value - other).abs() <= 0.02 * other.abs() + 1e-7),
            "{format}: {other}"
        );
    }
}

#[test]
fn the_first_non_finite_value_is_found() {
    for scalar in [Scalar::F32, Scalar::F16, Scalar::Bf16] {
        let mut numbers = vec![65_000.0; 40_000];
        assert_eq!(scalar.first_non_finite(&scalar.encode(&numbers)), None);
        (numbers[33_333], numbers[39_000]) = (f32::NEG_INFINITY, f32::NAN);
        assert_eq!(scalar.first_non_finite(&scalar.encode(&numbers)), Some(33_333));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn snapping_and_encoding_give_a_nearest_value(mantissa in -1f32..1.0, exponent in -12..12) {
        let value = mantissa * 2f32.powi(exponent);
        for element in ELEMENTS {
            let snapped = element.grid().snap(value);
            prop_assert_eq!(element.decode(element.encode(value)), snapped);
            prop_assert!(values(element).all(|other| (snapped - value).abs() <= (other - value).abs()));
        }
    }

    #[test]
    fn uneven_snapping_gives_a_nearest_level(mut values in prop::array::uniform32(-140f32..140.0)) {
        let before = values;
        Format::Iq4Xs.rounding(Scalar::Bf16).snap(&mut values);
        for (value, snapped) in before.into_iter().zip(values) {
            let levels = UNEVEN_LEVELS.map(f32::from);
            prop_assert!(levels.contains(&snapped));
            prop_assert!(levels.iter().all(|other| (snapped - value).abs() <= (other - value).abs()));
        }
    }

    /// Sums of two uniform numbers, in blocks of unlike sizes and means, as far as F16 units reach.
    #[test]
    fn gguf_formats_keep_their_error_budgets(
        pairs in prop::collection::vec(prop::array::uniform2(-1f32..1.0), 512),
        blocks in prop::collection::vec((0.3f32..1.0, -0.3f32..0.3), 16),
        exponent in -8..12,
    ) {
        let weight = |(at, [a, b]): (usize, &[f32; 2])| (a + b + blocks[at / 32].1) * blocks[at / 32].0 * 2f32.powi(exponent);
        let weights: Vec<_> = pairs.iter().enumerate().map(weight).collect();
        for format in Format::GGUF {
            let decoded = round_to_nearest(format, Scalar::Bf16, &weights, &[1.0; 2]).stored().to_vec();
            let error: f32 = decoded.iter().zip(&weights).map(|(a, b)| (a - b).powi(2)).sum();
            let error = error / weights.iter().map(|weight| weight * weight).sum::<f32>();
            let budget = match format { Format::Q8_0 => 3e-5, Format::Q6K => 5e-4, _ => 0.008 };
            prop_assert!(error < budget, "{format}: {error}");
        }
    }

    #[test]
    fn nearest_rounding_keeps_its_error_budget_at_any_magnitude(
        weights in prop::collection::vec(-1f32..1.0, 3 * COLUMNS),
        exponent in -40..30,
    ) {
        let weights: Vec<_> = weights.iter().map(|weight| weight * 2f32.powi(exponent)).collect();
        let energy = |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>();
        for format in Format::ALL {
            let decoded = nearest(format, Scalar::Bf16, &weights).stored().to_vec();
            let error = energy(&mut decoded.iter().zip(&weights).map(|(a, b)| a - b)) / energy(&mut weights.iter().copied());
            let budget = match format { Format::Int8 => 3e-5, Format::Fp8 => 1.1e-3, Format::Mxfp4 => 0.02, _ => 0.01 };
            prop_assert!(error < budget, "{format}: {error}");
        }
    }
}
