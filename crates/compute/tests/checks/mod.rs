mod experts;
mod mixers;
mod products;
mod rounding;
mod rows;

use anyhow::{Result, ensure};
use latentq_compute::{Device, Precision, Shape, Tensor, View, compile_kernels};
use latentq_kernels::Source;

type Check = fn(&Bench) -> Result<()>;

pub const ALL: &[(&str, Check)] = &[
    ("products", products::products),
    ("grouped_projection", products::grouped_projection),
    ("held_weights", experts::held_weights),
    ("held_spans", experts::held_spans),
    ("routed_experts", experts::routed_experts),
    ("cholesky", products::cholesky),
    ("elementwise", rows::elementwise),
    ("routing", rows::routing),
    ("divergence", rows::divergence),
    ("attention", mixers::attention),
    ("attention_over_a_past", mixers::attention_over_a_past),
    ("convolution", mixers::convolution),
    ("long_rows_give_their_largest", rows::largest),
    ("results_may_be_narrow", rows::narrow_results),
    ("scans_match_the_recurrences", mixers::scans),
    ("codecs_match_the_host", rounding::codecs),
    ("activations_round_as_on_the_host", rounding::activations),
    ("panels_minimize_their_loss", rounding::panels),
];

pub struct Bench {
    pub device: Device,
    pub precision: Precision,
}

/// Seeded values from −1 to 1.
pub fn noise(count: usize, seed: u64) -> Vec<f32> {
    let mix = |x: u64| (x ^ x >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (0..count as u64).map(|at| (mix(mix(at + (seed << 40) + 1)) >> 40) as f32 / 8_388_608.0 - 1.0).collect()
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

impl Bench {
    pub fn random(&self, shape: Shape, seed: u64) -> Result<(Tensor, Vec<f32>)> {
        let values = noise(shape.iter().product(), seed);
        Ok((self.device.upload(shape, &values)?, values))
    }

    /// For results that went through matrix products.
    pub fn product_tolerance(&self) -> f64 {
        if self.precision == Precision::Exact { 1e-5 } else { 1e-2 }
    }

    /// The largest difference, over the largest expected value. NaN fails.
    pub fn expect(&self, what: &str, found: View, expected: &[f64], tolerance: f64) -> Result<()> {
        let (found, scale) =
            (self.device.download(found)?, expected.iter().fold(0.0, |top: f64, value| top.max(value.abs())));
        ensure!(found.len() == expected.len() && scale > 0.0, "{what}: nothing to compare");
        for (at, (found, expected)) in found.into_iter().zip(expected).enumerate() {
            ensure!(
                (f64::from(found) - expected).abs() <= tolerance * scale,
                "{what}: {found} at {at}, and {expected} was expected"
            );
        }
        Ok(())
    }
}

pub fn kernels_compile(capability: i32) -> Result<()> {
    let scans = [true, false].map(|exact| Source::Scan { key_width: 128, exact, stages: 2 });
    let stored = [("E2M1_CODES", 3, true), ("INT8_CODES", 2, false)].map(|(code, scalar, is_fine)| Source::Stored {
        code,
        scalar,
        is_fine,
    });
    let on_hopper = (capability == 90).then_some(Source::HopperAttention([192, 128]));
    let sources = [
        Source::Codec,
        Source::Elementwise,
        Source::Rows,
        Source::Routing,
        Source::Factor,
        Source::Convolution(4),
        Source::Latest,
        Source::Attention([192, 128]),
        Source::Rounding { block: 16, is_uneven: false },
        Source::Rounding { block: 32, is_uneven: true },
        Source::Rounding { block: 128, is_uneven: false },
    ];
    for source in sources.into_iter().chain(scans).chain(stored).chain(on_hopper) {
        ensure!(compile_kernels(source, capability)?.starts_with(b"\x7fELF"), "{source:?} gave no machine code");
    }
    Ok(())
}
