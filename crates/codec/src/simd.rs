//! Run-time choice of the instruction set, and the reductions that must not depend on it.

/// Runs `work` compiled for the widest instruction set of this processor.
///
/// Only code inlined into the closure gains, so mark it and what it calls `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

const WIDTH: usize = 32;

/// Folds pairs in a fixed order, so that the result is the same for every register width.
#[inline(always)]
fn fold_pairs(
    a: &[f32],
    b: &[f32],
    start: f32,
    step: impl Fn(f32, f32, f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let ((a_body, a_tail), (b_body, b_tail)) = (a.as_chunks::<WIDTH>(), b.as_chunks::<WIDTH>());
    let mut lanes = [start; WIDTH];
    for (a, b) in a_body.iter().zip(b_body) {
        for lane in 0..WIDTH {
            lanes[lane] = step(lanes[lane], a[lane], b[lane]);
        }
    }
    let halves: [f32; 16] = std::array::from_fn(|lane| join(lanes[lane], lanes[lane + 16]));
    let quarters: [f32; 8] = std::array::from_fn(|lane| join(halves[lane], halves[lane + 8]));
    let last: [f32; 4] = std::array::from_fn(|lane| join(quarters[lane], quarters[lane + 4]));
    let total = join(join(last[0], last[2]), join(last[1], last[3]));
    a_tail.iter().zip(b_tail).fold(total, |total, (&a, &b)| step(total, a, b))
}

/// The dot product of two slices of one length.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    fold_pairs(a, b, 0.0, |total, a, b| a.mul_add(b, total), |a, b| a + b)
}

/// The sum of a slice.
#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    fold_pairs(values, values, 0.0, |total, value, _| total + value, |a, b| a + b)
}

/// The largest value of a slice. NaN is passed over.
#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    fold_pairs(values, values, f32::NEG_INFINITY, |top, value, _| max(value, top), max)
}

/// The largest magnitude of a slice. NaN is passed over.
#[inline(always)]
pub fn amax(values: &[f32]) -> f32 {
    fold_pairs(values, values, 0.0, |top, value, _| max(value.abs(), top), max)
}

/// One instruction, where `f32::max` takes three to handle NaN. Gives `b` when either is NaN.
#[inline(always)]
pub fn max(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// The counterpart of [`max`].
#[inline(always)]
pub fn min(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}
