//! BF16 products with AVX-512 or AMX, which no Rust GEMM library drives and which are twice as fast or more.

mod amx;
mod avx512;

use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use ndarray::{ArrayView2, ArrayViewMut2, s};
use rayon::prelude::*;

use crate::Product;

/// Proof that this processor multiplies BF16.
#[derive(Clone, Copy)]
pub struct Bf16 {
    has_amx: bool,
}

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
    unit: Bf16,
}

impl Bf16 {
    pub fn detect() -> Option<Self> {
        let converts = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512bf16");
        converts.then(|| Self { has_amx: amx::is_usable() })
    }

    pub fn name(self) -> &'static str {
        if self.has_amx { "AMX" } else { "BF16" }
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
        // Across the runs, several strips go together, so that each run is read in long pieces.
        let together = if along_depth { 64usize.div_ceil(depth) } else { 16 };
        steps.spare_capacity_mut()[..count].par_chunks_mut(together * depth).enumerate().for_each(|(task, steps)| {
            let strips = steps.len() / depth;
            for turn in 0..steps.len() {
                let (strip, step) =
                    if along_depth { (turn / depth, turn % depth) } else { (turn % strips, turn / strips) };
                let (line, out) = ((task * together + strip) * STEP, &mut steps[strip * depth + step]);
                // SAFETY: `self` proves that the processor has the instructions.
                unsafe { pack_step(&runs, line, step * STEP, along_depth, lines_as_columns, out) };
            }
        });
        // SAFETY: the loop above wrote each of the first `count` steps.
        unsafe { steps.set_len(count) };
        Tiles { steps, depth, unit: self }
    }
}

fn adjacent(run: ndarray::ArrayView1<'_, f32>) -> &[f32] {
    run.to_slice().expect("an operand has adjacent values along one axis")
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
fn pack_step(
    runs: &[&[f32]],
    line: usize,
    depth: usize,
    along_depth: bool,
    lines_as_columns: bool,
    out: &mut MaybeUninit<[Tile; 2]>,
) {
    let (first_run, start) = if along_depth { (line, depth) } else { (depth, line) };
    let runs = &runs[first_run..runs.len().min(first_run + STEP)];
    let present = runs[0].len().saturating_sub(start).min(STEP);
    let masks = [0, 16].map(|half| (((1u64 << present) - 1) >> half) as u16);
    // Half of a run's 32 values, with zeros past its end or in place of a run that is not there.
    let load = |run: usize, half: usize| match runs.get(run) {
        // SAFETY: all runs are equally long, and the mask leaves out every lane past their end.
        Some(run) => unsafe { _mm512_maskz_loadu_ps(masks[half], run.as_ptr().wrapping_add(start + 16 * half)) },
        None => _mm512_setzero_ps(),
    };
    let interleave: __m512i = bytemuck::cast(std::array::from_fn::<u16, 32, _>(|at| (at / 2 + at % 2 * 16) as u16));
    // SAFETY: both types are 64 plain bytes.
    let narrow = |low, high| unsafe { std::mem::transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low)) };
    let mut tiles = [[_mm512_setzero_si512(); 16]; 2];
    for (half, tile) in tiles.iter_mut().enumerate() {
        for (row, pairs) in tile.iter_mut().enumerate() {
            *pairs = if along_depth {
                narrow(load(16 * half + row, 0), load(16 * half + row, 1))
            } else {
                _mm512_permutexvar_epi16(interleave, narrow(load(2 * row, half), load(2 * row + 1, half)))
            };
        }
        if along_depth == lines_as_columns {
            transpose(tile);
        }
    }
    out.write(tiles);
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

/// Sets or adds to 32 rows of 32 values, `stride` values apart, which the caller must be free to write.
type Kernel = unsafe fn(a: &[[Tile; 2]], b: &[[Tile; 2]], out: *mut f32, stride: usize, accumulate: bool);

#[repr(C, align(64))]
struct Sums([[f32; STEP]; STEP]);

impl Tiles {
    fn strip(&self, line: usize) -> &[[Tile; 2]] {
        &self.steps[line / STEP * self.depth..][..self.depth]
    }

    /// Writes the part of `self · right` that starts at `row` and `column`, both multiples of 32.
    pub fn multiply(&self, row: usize, right: &Self, column: usize, mut out: ArrayViewMut2<f32>, product: Product) {
        assert!(self.depth == right.depth && row.is_multiple_of(STEP) && column.is_multiple_of(STEP));
        let (rows, columns) = out.dim();
        let mut sums = Sums([[0.0; STEP]; STEP]);
        let multiply_strips = if self.unit.has_amx { amx::start() } else { avx512::multiply_strips };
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
