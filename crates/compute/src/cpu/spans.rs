//! Products of a few rows with GGUF's types whose codes and scales lie together.

use latentq_codec::ggml::BlockType;
use latentq_codec::registers::Registers;
use ndarray::{ArrayViewMut2, Axis};

use super::lanes::{AHEAD, prefetch};

/// `inputs` holds the rows of activations, end to end.
pub fn multiply<S: Registers>(simd: S, kind: BlockType, codes: &[u8], inputs: &[S::f32s], mut out: ArrayViewMut2<f32>) {
    let per_row = inputs.len() / out.nrows();
    for (inputs, mut out) in inputs.chunks(4 * per_row).zip(out.axis_chunks_iter_mut(Axis(0), 4)) {
        if out.nrows() == 4 {
            multiply_rows::<S, 4>(simd, kind, codes, inputs, out);
            continue;
        }
        for (inputs, out) in inputs.chunks(per_row).zip(out.axis_chunks_iter_mut(Axis(0), 1)) {
            multiply_rows::<S, 1>(simd, kind, codes, inputs, out);
        }
    }
}

fn multiply_rows<S: Registers, const ROWS: usize>(
    simd: S,
    kind: BlockType,
    codes: &[u8],
    inputs: &[S::f32s],
    mut out: ArrayViewMut2<f32>,
) {
    let ((weights, size), per_row) = (kind.block(), inputs.len() / ROWS);
    simd.within(
        #[inline(always)]
        move || {
            for (output, codes) in codes.chunks_exact(codes.len() / out.ncols()).enumerate() {
                let mut sums = [[simd.splat_f32s(0.0); 4]; ROWS];
                for (index, span) in codes.chunks_exact(size).enumerate() {
                    for line in 0..size.div_ceil(64) {
                        prefetch(span.as_ptr().wrapping_add(AHEAD + 64 * line));
                    }
                    let inputs: [_; ROWS] =
                        std::array::from_fn(|row| &inputs[row * per_row + index * weights / S::COUNT..]);
                    kind.decode_span(
                        simd,
                        span,
                        #[inline(always)]
                        |at, weights| {
                            for (sums, inputs) in sums.iter_mut().zip(inputs) {
                                // Sums take turns, so that few operations wait on others.
                                let [first, second, third, fourth] = *sums;
                                *sums =
                                    [second, third, fourth, simd.mul_add_e_f32s(weights, inputs[at / S::COUNT], first)];
                            }
                        },
                    );
                }
                for (row, [a, b, c, d]) in sums.into_iter().enumerate() {
                    out[[row, output]] = simd.reduce_sum_f32s(simd.add_f32s(simd.add_f32s(a, b), simd.add_f32s(c, d)));
                }
            }
        },
    );
}
