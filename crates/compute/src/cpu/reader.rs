//! The inner loops over stored weights: a register of codes, and its scales, in each step.

use std::borrow::Cow;

use bytemuck::Zeroable;
use latentq_codec::Layout;
use latentq_codec::registers::Registers;
use ndarray::ArrayViewMut2;

use super::lanes::{AHEAD, Code, prefetch};

/// Outputs whose scales are decoded together.
pub const STRIP: usize = 16;

/// Reads rows of one format.
pub struct Reader<S: Registers, C, const N: usize> {
    simd: S,
    code: C,
    columns: usize,
    pub steps: usize,
    layout: Option<Layout>,
    /// For each step, its first block, and each lane's block counted from there.
    blocks: Vec<(usize, S::u32s)>,
}

/// One row, with enough after it to read whole registers of codes and sixteen scales from any block.
#[derive(Clone, Copy)]
struct Row<'a, S: Registers> {
    codes: &'a [u8],
    scales: &'a [f32],
    blocks: &'a [(usize, S::u32s)],
}

impl<S: Registers> Row<'_, S> {
    /// A step's codes and scales. Past the end of a row are finite weights, which meet the activations' zeros.
    #[inline(always)]
    fn read(self, simd: S, step: usize, has_scales: bool) -> (S::u32s, S::f32s) {
        let (first, offsets) = self.blocks[step];
        // SAFETY: `Reader::row` cut both slices to what the steps in `blocks` read.
        let (lanes, table) = unsafe {
            let codes = self.codes.as_ptr().cast::<S::u32s>().add(step);
            prefetch(codes.cast::<u8>().wrapping_add(AHEAD));
            (codes.read_unaligned(), &*self.scales.as_ptr().add(first).cast())
        };
        (lanes, if has_scales { simd.look_up(table, offsets) } else { simd.splat_f32s(1.0) })
    }
}

impl<S: Registers, C: Code<N>, const N: usize> Reader<S, C, N> {
    const HAS_SCALES: bool = N > 2;

    pub fn new(simd: S, code: C, columns: usize, layout: Option<Layout>) -> Self {
        let steps = columns.div_ceil(N * S::COUNT);
        let mut blocks = vec![(0, S::u32s::zeroed()); steps];
        if let Some(Layout { block, .. }) = layout {
            let block_of = |lane: usize| (lane * N).min(columns - 1) as u32 / block as u32;
            for (step, (first, offsets)) in blocks.iter_mut().enumerate() {
                *first = block_of(step * S::COUNT) as usize;
                let lanes = bytemuck::cast_slice_mut::<_, u32>(std::slice::from_mut(offsets));
                (step * S::COUNT..).zip(lanes).for_each(|(lane, offset)| *offset = block_of(lane) - *first as u32);
            }
        }
        Self { simd, code, columns, steps, layout, blocks }
    }

    /// Activations in the order in which weights are decoded, padded with zeros.
    pub fn arrange(&self, rows: &[&[f32]]) -> Vec<S::f32s> {
        let mut arranged = vec![S::f32s::zeroed(); rows.len() * self.steps * N];
        let values = bytemuck::cast_slice_mut::<_, f32>(&mut arranged);
        self.simd.within(
            #[inline(always)]
            || {
                for (out, row) in values.chunks_exact_mut(self.steps * N * S::COUNT).zip(rows) {
                    let (mut outs, runs) = (out.chunks_exact_mut(N * S::COUNT), row.chunks_exact(N * S::COUNT));
                    let rest = runs.remainder();
                    for (run, out) in runs.zip(&mut outs) {
                        for index in 0..N {
                            let mut lanes = S::f32s::zeroed();
                            let own = bytemuck::cast_slice_mut::<_, f32>(std::slice::from_mut(&mut lanes));
                            (0..S::COUNT).for_each(|lane| own[lane] = run[lane * N + index]);
                            out[index * S::COUNT..][..S::COUNT].copy_from_slice(own);
                        }
                    }
                    for out in outs {
                        rest.iter().enumerate().for_each(|(at, value)| out[at % N * S::COUNT + at / N] = *value);
                    }
                }
            },
        );
        arranged
    }

    #[inline(always)]
    fn row_bytes(&self) -> usize {
        self.columns * 4 / N
    }

    /// Calls `work(first row, rows' codes, their scales, scales in a row)` on strips of rows.
    #[inline(always)]
    fn for_each_strip(&self, codes: &[u8], stored: &[u8], mut work: impl FnMut(usize, &[u8], &[f32], usize)) {
        let (rows, spare) = (codes.len() / self.row_bytes(), self.steps * size_of::<S::u32s>() - self.row_bytes());
        let codes = if spare == 0 { Cow::from(codes) } else { [codes, &vec![0; spare]].concat().into() };
        let blocks = self.layout.map_or(0, |layout| layout.columns / layout.block);
        let mut scales = vec![0.0; STRIP * blocks + 16];
        for start in (0..rows).step_by(STRIP) {
            if let Some(Layout { scale, .. }) = self.layout {
                let count = STRIP.min(rows - start) * blocks;
                let bytes = &stored[start * blocks * scale.size()..][..count * scale.size()];
                let next = bytes.as_ptr_range().end;
                (0..bytes.len()).step_by(64).for_each(|at| prefetch(next.wrapping_add(at)));
                scale.decode(bytes, &mut scales[..count]);
            }
            work(start, &codes[start * self.row_bytes()..], &scales, blocks);
        }
    }

    #[inline(always)]
    fn row<'a>(&'a self, codes: &'a [u8], scales: &'a [f32], blocks: usize, index: usize) -> Row<'a, S> {
        Row {
            codes: &codes[index * self.row_bytes()..][..self.steps * size_of::<S::u32s>()],
            scales: &scales[index * blocks..][..blocks + 16],
            blocks: &self.blocks[..self.steps],
        }
    }

    pub fn multiply(&self, codes: &[u8], scales: &[u8], inputs: &[S::f32s], mut out: ArrayViewMut2<f32>) {
        let ((rows, outputs), (inputs, _)) = (out.dim(), inputs.as_chunks::<N>());
        self.for_each_strip(codes, scales, |first, codes, scales, blocks| {
            let (count, mut done) = (STRIP.min(outputs - first), 0);
            let strip = (codes, scales, blocks);
            while done < rows {
                let (inputs, mut sums) = (&inputs[done * self.steps..], [[0.0; STRIP]; 4]);
                let taken = match rows - done {
                    1 => self.multiply_strip::<1>(strip, count, inputs, &mut sums),
                    2 | 3 => self.multiply_strip::<2>(strip, count, inputs, &mut sums),
                    _ => self.multiply_strip::<4>(strip, count, inputs, &mut sums),
                };
                for sums in &sums[..taken] {
                    let row = out.row_mut(done).into_slice().expect("adjacent values");
                    row[first..first + count].copy_from_slice(&sums[..count]);
                    done += 1;
                }
            }
        });
    }

    /// Takes the first `ROWS` rows of activations, and says so.
    fn multiply_strip<const ROWS: usize>(
        &self,
        (codes, scales, blocks): (&[u8], &[f32], usize),
        count: usize,
        inputs: &[[S::f32s; N]],
        out: &mut [[f32; STRIP]; 4],
    ) -> usize {
        let (simd, code, steps) = (self.simd, self.code, self.steps);
        simd.within(
            #[inline(always)]
            move || {
                let inputs: [_; ROWS] = std::array::from_fn(|row| &inputs[row * steps..][..steps]);
                // Sums are short chains, and their lanes are added up last, so that few operations wait on others.
                let mut all_totals = [[S::f32s::zeroed(); ROWS]; STRIP];
                for (output, own) in all_totals[..count].iter_mut().enumerate() {
                    let (row, mut totals) = (self.row(codes, scales, blocks, output), [S::f32s::zeroed(); ROWS]);
                    for step in 0..steps {
                        let (lanes, scale) = row.read(simd, step, Self::HAS_SCALES);
                        let (chains, mut sums) =
                            (if ROWS == 1 && N > 4 { 2 } else { 1 }, [[simd.splat_f32s(-0.0); 2]; ROWS]);
                        for index in 0..N {
                            let weights = code.decode(simd, lanes, index as u32);
                            for (sums, inputs) in sums.iter_mut().zip(inputs) {
                                sums[index % chains] =
                                    simd.mul_add_e_f32s(weights, inputs[step][index], sums[index % chains]);
                            }
                        }
                        for (total, [even, odd]) in totals.iter_mut().zip(sums) {
                            *total = simd.mul_add_e_f32s(simd.add_f32s(even, odd), scale, *total);
                        }
                    }
                    *own = totals;
                }
                for (output, totals) in all_totals.iter().enumerate() {
                    for (out, total) in out.iter_mut().zip(totals) {
                        out[output] = simd.reduce_sum_f32s(*total);
                    }
                }
            },
        );
        ROWS
    }

    /// Scaled weights, in the order of [`Self::arrange`].
    pub fn expand(&self, codes: &[u8], scales: &[u8], rows: usize) -> Vec<S::f32s> {
        let (simd, code, steps) = (self.simd, self.code, self.steps);
        let mut weights = Vec::<[S::f32s; N]>::with_capacity(rows * steps);
        self.for_each_strip(codes, scales, |first, codes, scales, blocks| {
            let out = &mut weights.spare_capacity_mut()[first * steps..rows.min(first + STRIP) * steps];
            simd.within(
                #[inline(always)]
                move || {
                    for (index, out) in out.chunks_exact_mut(steps).enumerate() {
                        let row = self.row(codes, scales, blocks, index);
                        for (step, out) in out.iter_mut().enumerate() {
                            let (lanes, scale) = row.read(simd, step, Self::HAS_SCALES);
                            for (index, weights) in out.write([scale; N]).iter_mut().enumerate() {
                                *weights = simd.mul_f32s(code.decode(simd, lanes, index as u32), scale);
                            }
                        }
                    }
                },
            );
        });
        assert_eq!(codes.len(), rows * self.row_bytes());
        // SAFETY: the strips covered every row, and each wrote all of its steps.
        unsafe { weights.set_len(rows * steps) };
        weights.into_flattened()
    }
}
