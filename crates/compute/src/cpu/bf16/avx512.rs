//! The inner product with AVX-512's dot product of BF16 pairs.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::Tile;

/// With two registers for each, enough sums to hide the instruction's latency.
const ROWS: usize = 8;

/// # Safety
/// As for [`super::Kernel`], on a processor with these instructions.
#[target_feature(enable = "avx512f,avx512bf16")]
pub unsafe fn multiply_strips(a: &[[Tile; 2]], b: &[[Tile; 2]], out: *mut f32, stride: usize, accumulate: bool) {
    // SAFETY: both types are 64 plain bytes.
    let as_pairs = |bits| unsafe { transmute::<__m512i, __m512bh>(bits) };
    for top in (0..32).step_by(ROWS) {
        let mut sums = [[_mm512_setzero_ps(); 2]; ROWS];
        for (a, b) in a.iter().zip(b) {
            let rows: &[[i32; 16]] = bytemuck::cast_slice(&a.as_flattened()[top..top + ROWS]);
            for pair in 0..16 {
                let columns = [as_pairs(b[0][pair]), as_pairs(b[1][pair])];
                for row in 0..ROWS {
                    let value = as_pairs(_mm512_set1_epi32(rows[row][pair]));
                    sums[row] = [
                        _mm512_dpbf16_ps(sums[row][0], value, columns[0]),
                        _mm512_dpbf16_ps(sums[row][1], value, columns[1]),
                    ];
                }
            }
        }
        for (at, sum) in sums.as_flattened().iter().enumerate() {
            // SAFETY: the caller vouches for these rows of `out`.
            unsafe {
                let out = out.add((top + at / 2) * stride + at % 2 * 16);
                _mm512_storeu_ps(out, if accumulate { _mm512_add_ps(*sum, _mm512_loadu_ps(out)) } else { *sum });
            }
        }
    }
}
