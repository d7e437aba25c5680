//! BF16 products on Intel's matrix unit, which no Rust GEMM library drives and which is several times faster.

use std::arch::asm;
use std::arch::x86_64::*;
use std::sync::LazyLock;

use ndarray::{ArrayView2, ArrayViewMut2, s};
use rayon::prelude::*;

use crate::Product;

/// Proof that this processor has AMX and that this process may use it.
#[derive(Clone, Copy)]
pub struct Amx(());

/// Sixteen rows of sixteen pairs of BF16 values.
type Tile = [__m512i; 16];
/// Rows or columns in a strip, and the depth of one step along it.
const STEP: usize = 32;
/// Steps in one pass: a left strip of that depth stays in the first-level cache.
const PASS: usize = 16;

/// An operand cut into strips of 32 rows or columns, each a run of steps of two tiles, padded with zeros.
pub struct Tiles {
    steps: Vec<[Tile; 2]>,
    depth: usize,
}

impl Amx {
    pub fn detect() -> Option<Self> {
        static USABLE: LazyLock<bool> = LazyLock::new(|| {
            const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
            const REQUEST_PERMISSION: libc::c_long = 0x1023;
            const TILE_DATA: libc::c_long = 18;
            is_x86_feature_detected!("avx512bf16")
                && __cpuid_count(7, 0).edx & BF16_AND_TILES == BF16_AND_TILES
                // SAFETY: this request takes no pointers; it only lets the kernel save tile registers for us.
                && unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) } == 0
        });
        USABLE.then_some(Self(()))
    }

    /// Readies `[rows, depth]`, or the rows of it that `picks` names.
    pub fn left(self, a: ArrayView2<f32>, picks: Option<&[u32]>) -> Tiles {
        self.pack(a, picks, false)
    }

    /// Readies `[depth, columns]`.
    pub fn right(self, b: ArrayView2<f32>) -> Tiles {
        self.pack(b.t(), None, true)
    }

    /// A left tile holds a line in each row; a right tile holds a line in each column of pairs.
    fn pack(self, x: ArrayView2<f32>, picks: Option<&[u32]>, lines_as_columns: bool) -> Tiles {
        let (lines, depth) = (picks.map_or(x.nrows(), <[u32]>::len), x.ncols().div_ceil(STEP));
        let along_depth = x.strides()[1] == 1 || x.ncols() == 1;
        let source = if along_depth { x } else { x.t() };
        let runs: Vec<&[f32]> = match picks {
            Some(picks) => {
                picks.iter().map(|&row| x.index_axis_move(ndarray::Axis(0), row as usize)).map(adjacent).collect()
            }
            None => source.into_outer_iter().map(adjacent).collect(),
        };
        let count = lines.div_ceil(STEP) * depth;
        let mut steps = Vec::with_capacity(count);
        let strips = steps.spare_capacity_mut()[..count].par_chunks_mut(depth).with_min_len(64usize.div_ceil(depth));
        strips.enumerate().for_each(|(strip, steps)| {
            for (step, tiles) in steps.iter_mut().enumerate() {
                // SAFETY: `self` proves that the processor has the instructions.
                tiles.write(unsafe { pack_step(&runs, strip * STEP, step * STEP, along_depth, lines_as_columns) });
            }
        });
        // SAFETY: the loop above wrote each of the first `count` steps.
        unsafe { steps.set_len(count) };
        Tiles { steps, depth }
    }
}

fn adjacent(run: ndarray::ArrayView1<'_, f32>) -> &[f32] {
    run.to_slice().expect("an operand has adjacent values along one axis")
}

/// Sixteen values of a run, with zeros past its end or in place of a run that is not there.
#[inline]
#[target_feature(enable = "avx512f")]
fn load(run: Option<&&[f32]>, start: usize) -> __m512 {
    let values = run.and_then(|run| run.get(start..)).unwrap_or_default();
    let mask = ((1u32 << values.len().min(16)) - 1) as u16;
    // SAFETY: the mask leaves out every lane past the end of `values`.
    unsafe { _mm512_maskz_loadu_ps(mask, values.as_ptr()) }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
fn pack_step(runs: &[&[f32]], line: usize, depth: usize, along_depth: bool, lines_as_columns: bool) -> [Tile; 2] {
    let interleave: __m512i = bytemuck::cast(std::array::from_fn::<u16, 32, _>(|at| (at / 2 + at % 2 * 16) as u16));
    // SAFETY: both types are 64 plain bytes.
    let narrow = |low, high| unsafe { std::mem::transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low)) };
    let mut tiles = [[_mm512_setzero_si512(); 16]; 2];
    for (tile, line) in tiles.iter_mut().zip([line, line + 16]) {
        for (row, pairs) in tile.iter_mut().enumerate() {
            *pairs = if along_depth {
                narrow(load(runs.get(line + row), depth), load(runs.get(line + row), depth + 16))
            } else {
                let (even, odd) = (runs.get(depth + 2 * row), runs.get(depth + 2 * row + 1));
                _mm512_permutexvar_epi16(interleave, narrow(load(even, line), load(odd, line)))
            };
        }
        if along_depth == lines_as_columns {
            transpose(tile);
        }
    }
    tiles
}

/// Four perfect shuffles of sixteen rows transpose them.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose(tile: &mut Tile) {
    let [low, high] = [0, 8]
        .map(|first| bytemuck::cast(std::array::from_fn::<u32, 16, _>(|at| (first + at / 2 + at % 2 * 16) as u32)));
    for _ in 0..4 {
        let before = *tile;
        for row in 0..8 {
            tile[2 * row] = _mm512_permutex2var_epi32(before[row], low, before[row + 8]);
            tile[2 * row + 1] = _mm512_permutex2var_epi32(before[row], high, before[row + 8]);
        }
    }
}

#[repr(C, align(64))]
struct Sums([[f32; STEP]; STEP]);

impl Tiles {
    fn strip(&self, line: usize) -> &[[Tile; 2]] {
        &self.steps[line / STEP * self.depth..][..self.depth]
    }

    /// Writes the part of `self · right` that starts at `row` and `column`, both multiples of 32.
    pub fn multiply(&self, row: usize, right: &Self, column: usize, mut out: ArrayViewMut2<f32>, product: Product) {
        assert!(self.depth == right.depth && row % STEP == 0 && column % STEP == 0);
        let (rows, columns) = out.dim();
        let mut sums = Sums([[0.0; STEP]; STEP]);
        configure_tiles();
        for pass in (0..self.depth).step_by(PASS) {
            let (steps, accumulate) = (pass..self.depth.min(pass + PASS), product.accumulate || pass > 0);
            for (top, first) in
                (0..rows).step_by(STEP).flat_map(|top| (0..columns).step_by(STEP).map(move |first| (top, first)))
            {
                let (a, b) = (&self.strip(row + top)[steps.clone()], &right.strip(column + first)[steps.clone()]);
                let mut block = out.slice_mut(s![top..rows.min(top + STEP), first..columns.min(first + STEP)]);
                if block.dim() == (STEP, STEP) && block.strides()[1] == 1 && product.scale == 1.0 {
                    // SAFETY: the block is 32 rows of 32 adjacent values, which this call borrows alone.
                    unsafe { multiply_strips(a, b, block.as_mut_ptr(), block.strides()[0] as usize, accumulate) };
                    continue;
                }
                // SAFETY: `sums` is 32 rows of 32 adjacent values.
                unsafe { multiply_strips(a, b, sums.0.as_mut_ptr().cast(), STEP, false) };
                for (mut values, sums) in block.outer_iter_mut().zip(&sums.0) {
                    for (value, sum) in values.as_slice_mut().expect("adjacent values").iter_mut().zip(sums) {
                        *value = sum * product.scale + if accumulate { *value } else { 0.0 };
                    }
                }
            }
        }
    }
}

/// Makes all eight of this thread's tile registers 16 rows of 64 bytes.
fn configure_tiles() {
    let mut config = [0u8; 64];
    config[0] = 1;
    for tile in 0..8 {
        (config[16 + 2 * tile], config[48 + tile]) = (64, 16);
    }
    // SAFETY: only `Tiles` calls this, and they exist only where `Amx` does. The compiler never uses these registers.
    unsafe { asm!("ldtilecfg [{}]", in(reg) config.as_ptr(), options(nostack, readonly)) };
}

/// # Safety
/// `out` must be 32 writable rows of 32 values, `stride` values apart, and the tiles must be configured.
#[inline(always)]
unsafe fn multiply_strips(a: &[[Tile; 2]], b: &[[Tile; 2]], out: *mut f32, stride: usize, accumulate: bool) {
    // SAFETY: each load reads a whole tile of a slice, and the caller vouches for `out`.
    unsafe {
        let (lower, stride) = (out.add(16 * stride), stride * size_of::<f32>());
        if accumulate {
            asm!(
                "tileloadd tmm0, [{0} + {2}]", "tileloadd tmm1, [{0} + {2} + 64]",
                "tileloadd tmm2, [{1} + {2}]", "tileloadd tmm3, [{1} + {2} + 64]",
                in(reg) out, in(reg) lower, in(reg) stride, options(nostack, readonly),
            );
        } else {
            asm!("tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3", options(nostack, nomem));
        }
        for (a, b) in a.iter().zip(b) {
            asm!(
                "tileloadd tmm4, [{0} + {2}]", "tileloaddt1 tmm6, [{1} + {2}]", "tdpbf16ps tmm0, tmm4, tmm6",
                "tileloaddt1 tmm7, [{1} + {2} + 1024]", "tdpbf16ps tmm1, tmm4, tmm7",
                "tileloadd tmm5, [{0} + {2} + 1024]", "tdpbf16ps tmm2, tmm5, tmm6", "tdpbf16ps tmm3, tmm5, tmm7",
                in(reg) a.as_ptr(), in(reg) b.as_ptr(), in(reg) 64usize, options(nostack, readonly),
            );
        }
        asm!(
            "tilestored [{0} + {2}], tmm0", "tilestored [{0} + {2} + 64], tmm1",
            "tilestored [{1} + {2}], tmm2", "tilestored [{1} + {2} + 64], tmm3",
            in(reg) out, in(reg) lower, in(reg) stride, options(nostack),
        );
    }
}
