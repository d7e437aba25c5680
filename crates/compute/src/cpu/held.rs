//! Products with weights that stay as they are stored.
//!
//! A few rows meet the weights in registers, in F32. For many, a band of weights is decoded into the cache.

use latentq_codec::registers::{Registers, WithRegisters, dispatch};
use latentq_codec::{Element, Layout, Scalar, Stored};
use ndarray::{ArrayView2, ArrayViewMut2, Axis};
use rayon::prelude::*;

use super::bf16::Bf16;
use super::lanes::{Code, Nibbles, OffsetBytes, SmallFloats, UpperBits};
use super::matmul::gemm;
use super::reader::{Reader, STRIP};
use super::spans;
use crate::{Lender, Product};

/// Up to this many rows, decoding the weights again for every four beats a matrix product.
const FEW: usize = 16;
/// Bytes of weights in one task of a few rows.
const TASK_BYTES: usize = 64 << 10;
/// Outputs in one task of many rows.
const BAND: usize = 64;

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

impl WithRegisters for Job<'_, '_> {
    fn run<S: Registers>(self, simd: S) {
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
    fn run_as<S: Registers, C: Code<N>, const N: usize>(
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

        let band = if is_few {
            (TASK_BYTES * if decodes_first { 8 } else { N } / 4).div_ceil(columns).next_multiple_of(STRIP)
        } else {
            BAND
        };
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
            if let (true, Stored::Packed { layout: Layout { element: Element::Spans(kind), .. }, codes, .. }) =
                (is_few, piece)
            {
                return spans::multiply(simd, kind, codes, &inputs, out);
            }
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
                out *= divisor.recip();
            }
        });
    }
}

fn matrix_of<S: Registers>(registers: &[S::f32s], per_row: usize) -> ArrayView2<'_, f32> {
    ArrayView2::from_shape((registers.len() / per_row, per_row * S::COUNT), bytemuck::cast_slice(registers))
        .expect("whole rows")
}
