//! Products with weights that stay as they are stored.
//!
//! A few rows meet the weights in registers, in F32. For many, a band of weights is decoded into the cache.

use std::ops::Range;

use bytemuck::Zeroable;
use latentq_codec::{Element, Layout, Scalar, Stored};
use ndarray::{ArrayView2, ArrayViewMut2, Axis};
use rayon::prelude::*;

use super::bf16::Bf16;
use super::lanes::{Code, Lanes, Nibbles, OffsetBytes, SmallFloats, UpperBits, WithLanes, dispatch};
use super::matmul::gemm;
use crate::{Lender, Product};

/// Up to this many rows, decoding the weights again for every four beats a matrix product.
const FEW: usize = 16;
/// Bytes of weights in one task of a few rows.
const TASK_BYTES: usize = 64 << 10;
/// Outputs in one task of many rows.
const BAND: usize = 128;
/// Outputs whose scales are decoded together.
const STRIP: usize = 16;
/// How far ahead of the reading memory is asked for. A processor's own prefetching stops at each page.
const AHEAD: usize = 2048;

/// `out = x · piecesᵀ`, for the pieces of one matrix.
pub fn multiply(bf16: Option<Bf16>, mut out: ArrayViewMut2<f32>, x: &[&[f32]], pieces: &[Box<dyn Lender>]) {
    let layout = |piece: &dyn Lender| match piece.stored() {
        Stored::Plain(scalar, _) => (Some(scalar), None),
        Stored::Packed { layout, .. } => (None, Some(layout)),
    };
    for pieces in pieces.chunk_by(|a, b| layout(&**a) == layout(&**b)) {
        let pieces: Vec<_> = pieces.iter().map(|piece| piece.stored()).collect();
        let (own, rest) = out.split_at(Axis(1), pieces.iter().map(Stored::size).sum::<usize>() / x[0].len());
        out = rest;
        dispatch(Job { bf16, out: own, x, pieces });
    }
}

/// A product whose pieces have one format.
struct Job<'a, 'b> {
    bf16: Option<Bf16>,
    out: ArrayViewMut2<'b, f32>,
    x: &'a [&'a [f32]],
    pieces: Vec<Stored<'a>>,
}

impl WithLanes for Job<'_, '_> {
    fn run<S: Lanes>(self, simd: S) {
        let fills_lanes = |layout: Layout| (layout.block * layout.element.bits()).is_multiple_of(32);
        match self.pieces[0] {
            Stored::Packed { layout, .. } if fills_lanes(layout) && layout.element.bits() == 4 => {
                let values = std::array::from_fn(|code| layout.element.decode(code as u8));
                self.run_as(simd, Nibbles(values), Some(layout), false)
            }
            Stored::Packed { layout, .. } if fills_lanes(layout) && layout.element == Element::Int8 => {
                self.run_as(simd, OffsetBytes, Some(layout), false)
            }
            Stored::Packed { layout, .. } if fills_lanes(layout) && layout.element == Element::E4m3 => {
                self.run_as::<S, _, 4>(simd, SmallFloats::<4>, Some(layout), false)
            }
            Stored::Plain(Scalar::Bf16, _) => self.run_as::<S, _, 2>(simd, UpperBits, None, false),
            Stored::Plain(Scalar::F16, _) => self.run_as::<S, _, 2>(simd, SmallFloats::<5>, None, false),
            other => self.run_as::<S, _, 1>(simd, UpperBits, None, !matches!(other, Stored::Plain(Scalar::F32, _))),
        }
    }
}

impl Job<'_, '_> {
    /// With `decodes_first`, the codec turns each band into F32.
    fn run_as<S: Lanes, C: Code<N>, const N: usize>(
        self,
        simd: S,
        code: C,
        layout: Option<Layout>,
        decodes_first: bool,
    ) {
        let (columns, is_few) = (self.x[0].len(), self.x.len() <= FEW);
        let reader = Reader::<S, C, N>::new(simd, code, columns, layout);
        let inputs = reader.arrange(self.x);
        let as_matrix = |registers| matrix_of::<S>(registers, reader.steps * N);
        let left = self.bf16.filter(|_| !is_few).map(|bf16| (bf16, bf16.left(as_matrix(&inputs), None)));

        let band = if is_few { (TASK_BYTES * N / 4).div_ceil(columns).next_multiple_of(STRIP) } else { BAND };
        let (mut tasks, mut rest) = (Vec::new(), self.out);
        for piece in self.pieces {
            let rows = piece.size() / columns;
            for start in (0..rows).step_by(band) {
                let (out, after) = rest.split_at(Axis(1), band.min(rows - start));
                tasks.push((piece.rows(start..start + out.ncols(), columns), out));
                rest = after;
            }
        }
        tasks.into_par_iter().with_max_len(2).for_each(|(piece, mut out)| {
            let decoded = decodes_first.then(|| piece.to_vec());
            let (codes, scales, divisor) = match (&decoded, piece) {
                (Some(values), _) => (bytemuck::cast_slice(values), &[][..], 1.0),
                (None, Stored::Plain(_, bytes)) => (bytes, &[][..], 1.0),
                (None, Stored::Packed { codes, scales, divisor, .. }) => (codes, scales, divisor),
            };
            if is_few {
                reader.multiply(codes, scales, &inputs, out.view_mut());
            } else {
                let weights = reader.expand(codes, scales, out.ncols());
                let weights = matrix_of::<S>(&weights, reader.steps * N).reversed_axes();
                match &left {
                    Some((bf16, left)) => left.multiply(0, &bf16.right(weights), 0, out.view_mut(), Product::ASSIGN),
                    None => gemm(out.view_mut(), as_matrix(&inputs), weights, Product::ASSIGN),
                }
            }
            // Dividing last keeps a scaled 4-bit weight exact in BF16.
            if divisor != 1.0 {
                out.rows_mut().into_iter().for_each(|mut row| row *= divisor.recip());
            }
        });
    }
}

fn matrix_of<S: Lanes>(registers: &[S::f32s], per_row: usize) -> ArrayView2<'_, f32> {
    ArrayView2::from_shape((registers.len() / per_row, per_row * S::COUNT), bytemuck::cast_slice(registers))
        .expect("whole rows")
}

/// Reads rows of one format, a register of codes in each step.
struct Reader<S: Lanes, C, const N: usize> {
    simd: S,
    code: C,
    columns: usize,
    steps: usize,
    layout: Option<Layout>,
    /// For each step, its first block, and each lane's block counted from there.
    blocks: Vec<(usize, S::u32s)>,
}

impl<S: Lanes, C: Code<N>, const N: usize> Reader<S, C, N> {
    fn new(simd: S, code: C, columns: usize, layout: Option<Layout>) -> Self {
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
    fn arrange(&self, rows: &[&[f32]]) -> Vec<S::f32s> {
        let mut arranged = vec![S::f32s::zeroed(); rows.len() * self.steps * N];
        let (values, size) = (bytemuck::cast_slice_mut::<_, f32>(&mut arranged), N * S::COUNT);
        self.simd.vectorize(
            #[inline(always)]
            || {
                for (out, row) in values.chunks_exact_mut(self.steps * size).zip(rows) {
                    for (out, row) in out.chunks_exact_mut(size).zip(row.chunks(size)) {
                        let mut own = [0.0; 128];
                        if row.len() == size {
                            own[..N * S::COUNT].copy_from_slice(&row[..N * S::COUNT]);
                        } else {
                            own[..row.len()].copy_from_slice(row);
                        }
                        for index in 0..N {
                            let lanes: [f32; 16] = std::array::from_fn(|lane| own[lane * N + index]);
                            out[index * S::COUNT..][..S::COUNT].copy_from_slice(&lanes[..S::COUNT]);
                        }
                    }
                }
            },
        );
        arranged
    }

    /// Calls `work(rows, their scales)` on strips of rows. The scales have room to read sixteen from any block.
    #[inline(always)]
    fn for_each_strip(&self, stored: &[u8], rows: usize, mut work: impl FnMut(Range<usize>, &[f32])) {
        let mut scales = vec![0.0; STRIP * self.layout.map_or(0, |layout| layout.columns / layout.block) + 16];
        for start in (0..rows).step_by(STRIP) {
            let end = rows.min(start + STRIP);
            if let Some(layout) = self.layout {
                let bytes = &stored[start * layout.scale_bytes()..end * layout.scale_bytes()];
                (0..bytes.len())
                    .step_by(64)
                    .for_each(|at| self.simd.prefetch(bytes.as_ptr_range().end.wrapping_add(at)));
                layout.scale.decode(bytes, &mut scales[..bytes.len() / layout.scale.size()]);
            }
            work(start..end, &scales);
        }
    }

    /// A step's codes and scales. Past the end of a row are finite weights, which meet the activations' zeros.
    #[inline(always)]
    fn read(&self, codes: &[u8], scales: &[f32], step: usize) -> (S::u32s, S::f32s) {
        let (size, (first, offsets)) = (size_of::<S::u32s>(), self.blocks[step]);
        self.simd.prefetch(codes.as_ptr().wrapping_add(step * size + AHEAD));
        let lanes = codes
            .get(step * size..(step + 1) * size)
            .map_or_else(|| padded(&codes[step * size..]), bytemuck::pod_read_unaligned);
        let table = scales[first..].first_chunk().expect("there is room");
        (lanes, if N > 2 { self.simd.look_up(table, offsets) } else { self.simd.splat_f32s(1.0) })
    }

    fn row_bytes_and_blocks(&self) -> (usize, usize) {
        (self.columns * 4 / N, self.layout.map_or(0, |layout| layout.columns / layout.block))
    }

    fn multiply(&self, codes: &[u8], scales: &[u8], inputs: &[S::f32s], mut out: ArrayViewMut2<f32>) {
        let (row_bytes, per_row) = (self.row_bytes_and_blocks().0, self.steps * N);
        self.for_each_strip(scales, out.ncols(), |outputs, scales| {
            let (codes, mut done) = (&codes[outputs.start * row_bytes..], 0);
            while done < out.nrows() {
                let (inputs, out) = (&inputs[done * per_row..], out.slice_mut(ndarray::s![done.., outputs.clone()]));
                done += match out.nrows() {
                    1 => self.multiply_strip::<1>(codes, scales, inputs, out),
                    2 | 3 => self.multiply_strip::<2>(codes, scales, inputs, out),
                    _ => self.multiply_strip::<4>(codes, scales, inputs, out),
                };
            }
        });
    }

    /// Takes the first `ROWS` rows of activations, and says so.
    fn multiply_strip<const ROWS: usize>(
        &self,
        codes: &[u8],
        scales: &[f32],
        inputs: &[S::f32s],
        mut out: ArrayViewMut2<f32>,
    ) -> usize {
        let (simd, code, steps, (row_bytes, blocks)) = (self.simd, self.code, self.steps, self.row_bytes_and_blocks());
        let inputs: [&[[S::f32s; N]]; ROWS] = std::array::from_fn(|row| &inputs.as_chunks().0[row * steps..][..steps]);
        simd.vectorize(
            #[inline(always)]
            move || {
                for output in 0..out.ncols() {
                    let (codes, scales) = (&codes[output * row_bytes..], &scales[output * blocks..]);
                    let mut totals = [S::f32s::zeroed(); ROWS];
                    for step in 0..steps {
                        let ((lanes, scale), mut sums) =
                            (self.read(codes, scales, step), [simd.splat_f32s(-0.0); ROWS]);
                        for index in 0..N {
                            let weights = code.decode(simd, lanes, index as u32);
                            for (sum, inputs) in sums.iter_mut().zip(inputs) {
                                *sum = simd.mul_add_e_f32s(weights, inputs[step][index], *sum);
                            }
                        }
                        for (total, sum) in totals.iter_mut().zip(sums) {
                            *total = simd.mul_add_e_f32s(sum, scale, *total);
                        }
                    }
                    for (row, total) in totals.into_iter().enumerate() {
                        out[[row, output]] = simd.reduce_sum_f32s(total);
                    }
                }
            },
        );
        ROWS
    }

    /// Scaled weights, in the order of [`Self::arrange`].
    fn expand(&self, codes: &[u8], scales: &[u8], rows: usize) -> Vec<S::f32s> {
        let (simd, code, (row_bytes, blocks)) = (self.simd, self.code, self.row_bytes_and_blocks());
        let mut weights = Vec::with_capacity(rows * self.steps * N);
        self.for_each_strip(scales, rows, |outputs, scales| {
            simd.vectorize(
                #[inline(always)]
                || {
                    for (within, output) in outputs.enumerate() {
                        for step in 0..self.steps {
                            let (lanes, scale) =
                                self.read(&codes[output * row_bytes..], &scales[within * blocks..], step);
                            let mut decoded = [scale; N];
                            for (index, weights) in decoded.iter_mut().enumerate() {
                                *weights = simd.mul_f32s(code.decode(simd, lanes, index as u32), scale);
                            }
                            weights.extend_from_slice(&decoded);
                        }
                    }
                },
            );
        });
        weights
    }
}

#[cold]
fn padded<T: bytemuck::Pod>(bytes: &[u8]) -> T {
    let mut lanes = T::zeroed();
    bytemuck::bytes_of_mut(&mut lanes)[..bytes.len()].copy_from_slice(bytes);
    lanes
}
