//! Elementary functions without branches or calls, so that loops over them vectorize.

use latentq_codec::simd::{self, max, min};

/// Splits `eˣ` into `2ⁿ` and `eʳ − 1`, with `|r| ≤ ln(2) / 2`.
#[inline(always)]
fn exp_parts(x: f32) -> (f32, f32) {
    const ROUND: f32 = 12_582_912.0;
    // ln(2) in two parts, the first short enough that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = min(88.0, max(-87.0, x));
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUND);
    let n = shifted - ROUND;
    let r = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], x));
    let mut series = 1.0f32 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0] {
        series = series.mul_add(r, coefficient);
    }
    (f32::from_bits(shifted.to_bits().wrapping_add(127) << 23), series * r)
}

/// `eˣ`. Tiny results are zero, since products with them would be subnormal and very slow.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let (power, rest) = exp_parts(x);
    if x < -60.0 { 0.0 } else { power.mul_add(rest, power) }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(min(60.0, -x)))
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let (power, rest) = exp_parts(min(40.0, 2.0 * x));
    let less_one = power.mul_add(rest, power - 1.0);
    less_one / (less_one + 2.0)
}

#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    // ln(1 + y) = 2 · atanh(y / (2 + y)), whose argument is at most a third here.
    let small = exp(-x.abs());
    let ratio = small / (2.0 + small);
    let mut series = 1.0f32 / 13.0;
    for coefficient in [1.0 / 11.0, 1.0 / 9.0, 1.0 / 7.0, 0.2, 1.0 / 3.0, 1.0] {
        series = series.mul_add(ratio * ratio, coefficient);
    }
    (2.0 * ratio).mul_add(series, max(0.0, x))
}

/// Turns scores into `exp(score − largest)`, and returns the largest and the new sum.
#[inline(always)]
pub fn exponentiate(scores: &mut [f32]) -> (f32, f32) {
    let top = simd::largest(scores);
    for score in scores.iter_mut() {
        *score = exp(*score - top);
    }
    (top, simd::sum(scores))
}

/// `out += factor · x`.
#[inline(always)]
pub fn add_scaled(out: &mut [f32], factor: f32, x: &[f32]) {
    for (out, x) in out.iter_mut().zip(x) {
        *out = x.mul_add(factor, *out);
    }
}
