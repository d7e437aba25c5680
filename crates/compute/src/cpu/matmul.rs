//! Matrix products, cut into tiles that depend on shapes alone, so that threads cannot change a sum's order.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::triangular_inverse::invert_lower_triangular;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use ndarray::{ArrayView2, ArrayViewMut2, Axis, CowArray, Ix2, s};
use rayon::prelude::*;

use super::bf16::{Bf16, Tiles};
use super::held;
use super::host::{blank, from_rows};
use crate::{Groups, Lender, Product, Shape, Tensor, View, ViewMut, Weights};

const TILE: usize = 512;
/// Smaller, so that more of a symmetric product lies above the diagonal tiles and is skipped.
const SYMMETRIC_TILE: usize = 128;

fn as_faer(x: ArrayView2<'_, f32>) -> MatRef<'_, f32> {
    // SAFETY: the pointer, shape and strides are those of a live view, whose borrow the result keeps.
    unsafe { MatRef::from_raw_parts(x.as_ptr(), x.nrows(), x.ncols(), x.strides()[0], x.strides()[1]) }
}

fn as_faer_mut(mut x: ArrayViewMut2<'_, f32>) -> MatMut<'_, f32> {
    // SAFETY: as above, and the exclusive view is consumed.
    unsafe { MatMut::from_raw_parts_mut(x.as_mut_ptr(), x.nrows(), x.ncols(), x.strides()[0], x.strides()[1]) }
}

/// One product in full precision, on this thread.
pub fn gemm(out: ArrayViewMut2<f32>, a: ArrayView2<f32>, b: ArrayView2<f32>, product: Product) {
    let accumulate = if product.accumulate { Accum::Add } else { Accum::Replace };
    // faer's kernels run down columns, so it gets the transposed problem.
    let (out, a, b) = (as_faer_mut(out).transpose_mut(), as_faer(a).transpose(), as_faer(b).transpose());
    faer::linalg::matmul::matmul(out, accumulate, b, a, product.scale, Par::Seq);
}

/// Calls `work(first row, first column, tile)` on the tiles of `out`, in parallel.
fn for_each_tile(mut out: ArrayViewMut2<f32>, size: usize, work: impl Fn(usize, usize, ArrayViewMut2<f32>) + Sync) {
    out.axis_chunks_iter_mut(Axis(0), size).into_par_iter().enumerate().for_each(|(row, mut band)| {
        let tiles = band.axis_chunks_iter_mut(Axis(1), size).into_par_iter().enumerate();
        tiles.for_each(|(column, tile)| work(row * size, column * size, tile));
    });
}

fn tiled_gemm(out: ArrayViewMut2<f32>, a: ArrayView2<f32>, b: ArrayView2<f32>, product: Product) {
    if product.symmetric {
        // A band stops at the diagonal: wide products pack their operands less often than square tiles would.
        let mut out = out;
        return out.axis_chunks_iter_mut(Axis(0), SYMMETRIC_TILE).into_par_iter().enumerate().for_each(
            |(index, mut band)| {
                let (start, end) = (index * SYMMETRIC_TILE, index * SYMMETRIC_TILE + band.nrows());
                gemm(band.slice_mut(s![.., ..end]), a.slice(s![start..end, ..]), b.slice(s![.., ..end]), product);
            },
        );
    }
    for_each_tile(out, TILE, |row, column, tile| {
        let (a, b) = (a.slice(s![row..row + tile.nrows(), ..]), b.slice(s![.., column..column + tile.ncols()]));
        gemm(tile, a, b, product);
    });
}

fn tiled_bf16(out: ArrayViewMut2<f32>, a: &Tiles, b: &Tiles, product: Product) {
    for_each_tile(out, if product.symmetric { SYMMETRIC_TILE } else { TILE }, |row, column, tile| {
        if !product.symmetric || column <= row {
            a.multiply(row, b, column, tile, product);
        }
    });
}

fn mirror_lower(mut out: ArrayViewMut2<f32>) {
    const BAND: usize = 16;
    for start in (SYMMETRIC_TILE..out.nrows()).step_by(BAND) {
        let (end, done) = (out.nrows().min(start + BAND), start - start % SYMMETRIC_TILE);
        let (lower, mut upper) = out.multi_slice_mut((s![start..end, ..done], s![..done, start..end]));
        upper.assign(&lower.t());
    }
}

pub fn multiply(bf16: Option<Bf16>, out: ViewMut, a: View, b: View, product: Product) {
    let (a, b) = Product::operands(&out, a, b);
    let (a, b) = (a.array(), b.array());
    out.array().outer_iter_mut().into_par_iter().enumerate().for_each(|(index, mut out)| {
        let (a, b) = (a.index_axis(Axis(0), index), b.index_axis(Axis(0), index));
        match bf16 {
            Some(bf16) => tiled_bf16(out.view_mut(), &bf16.left(a, None), &bf16.right(b), product),
            None => tiled_gemm(out.view_mut(), a, b, product),
        }
        if product.symmetric {
            mirror_lower(out);
        }
    });
}

enum Prepared {
    Plain(Tensor),
    Tiled(Bf16, Vec<Tiles>),
    /// Each matrix's pieces.
    Held(Option<Bf16>, Vec<Vec<Box<dyn Lender>>>),
}

pub fn prepare(bf16: Option<Bf16>, weights: Tensor) -> Weights {
    let shape = weights.shape;
    let form = match bf16 {
        Some(bf16) => Prepared::Tiled(
            bf16,
            weights.view().array().outer_iter().into_par_iter().map(|one| bf16.right(one.t())).collect(),
        ),
        None => Prepared::Plain(weights),
    };
    Weights { shape, form: Box::new(form) }
}

pub fn hold(bf16: Option<Bf16>, shape: Shape, pieces: Vec<Box<dyn Lender>>) -> Weights {
    let (mut matrices, mut filled): (Vec<Vec<_>>, _) = ((0..shape[0]).map(|_| Vec::new()).collect(), 0);
    for piece in pieces {
        let (matrix, size) = (filled / (shape[1] * shape[2]), piece.stored().size());
        filled += size;
        assert!(filled <= (matrix + 1) * shape[1] * shape[2], "a piece lies within one matrix");
        matrices[matrix].push(piece);
    }
    assert_eq!(filled, shape.iter().product::<usize>());
    Weights { shape, form: Box::new(Prepared::Held(bf16, matrices)) }
}

pub fn look_up(weights: &Weights, rows: &[u32], factor: f32) -> Tensor {
    let Some(Prepared::Held(_, matrices)) = weights.form.downcast_ref() else { panic!("a table is held on the CPU") };
    from_rows([1, rows.len(), weights.shape[2]], |_, at, out| {
        matrices[0][0].stored().rows(rows[at] as usize..rows[at] as usize + 1, out.len()).decode(out);
        out.iter_mut().for_each(|value| *value *= factor);
    })
}

pub fn project(x: View, weights: &Weights, groups: Option<Groups>) -> Tensor {
    let prepared: &Prepared = weights.form.downcast_ref().expect("weights prepared on the CPU");
    let all = [x.shape[1]];
    let Groups { ends, sources } = groups.unwrap_or(Groups { ends: &all, sources: None });
    assert_eq!([x.shape[0], ends.len(), x.width()], [1, weights.shape[0], weights.shape[2]]);
    let (x, outputs) = (x.array().index_axis_move(Axis(0), 0), weights.shape[1]);
    let mut out = blank([1, ends[ends.len() - 1], outputs]);

    let (mut rest, mut start, mut bands) = (out.dense_mut(), 0, Vec::new());
    for (matrix, &end) in ends.iter().enumerate() {
        // Equal bands, so that a run just over a tile does not end in a sliver.
        for left in (1..=(end - start).div_ceil(TILE)).rev() {
            let rows = start..start + (end - start) / left;
            start = rows.end;
            bands.push((matrix, rest.split_off_mut(..rows.len() * outputs).expect("rows were counted"), rows));
        }
    }
    bands.into_par_iter().with_max_len(1).for_each(|(matrix, out, rows)| {
        let out = ArrayViewMut2::from_shape((rows.len(), outputs), out).expect("whole rows");
        let (x, picks) = match sources {
            Some(sources) => (x, Some(&sources[rows])),
            None => (x.slice(s![rows, ..]), None),
        };
        match prepared {
            #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables, reason = "there are no tiles"))]
            Prepared::Tiled(bf16, tiles) => tiled_bf16(out, &bf16.left(x, picks), &tiles[matrix], Product::ASSIGN),
            Prepared::Held(bf16, matrices) => {
                let row = |row: usize| x.index_axis_move(Axis(0), row).to_slice().expect("adjacent");
                let rows: Vec<_> =
                    (0..out.nrows()).map(|at| row(picks.map_or(at, |picks| picks[at] as usize))).collect();
                held::multiply(*bf16, out, &rows, &matrices[matrix]);
            }
            Prepared::Plain(weights) => {
                let weights = weights.view().array().index_axis_move(Axis(0), matrix);
                tiled_gemm(out, pick_rows(x, picks).view(), weights.t(), Product::ASSIGN);
            }
        }
    });
    out
}

fn pick_rows<'a>(x: ArrayView2<'a, f32>, picks: Option<&[u32]>) -> CowArray<'a, f32, Ix2> {
    let Some(picks) = picks else { return x.into() };
    let rows: Vec<_> =
        picks.iter().map(|&row| x.index_axis_move(Axis(0), row as usize).to_slice().expect("adjacent")).collect();
    ndarray::Array2::from_shape_vec((picks.len(), x.ncols()), rows.concat()).expect("whole rows").into()
}

pub fn factor_tile(x: View, factor: ViewMut, inverse: ViewMut) {
    let (size, mut factor, mut inverse) = (x.width(), factor.array(), inverse.array());
    let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f32>(size, Par::Seq, Default::default()));
    for ((x, mut factor), mut inverse) in
        x.array().outer_iter().zip(factor.outer_iter_mut()).zip(inverse.outer_iter_mut())
    {
        let (mut lower, mut inverted) = (as_faer(x).to_owned(), Mat::zeros(size, size));
        let stack = MemStack::new(&mut scratch);
        if cholesky_in_place(lower.as_mut(), Default::default(), Par::Seq, stack, Default::default()).is_err() {
            lower.fill(f32::NAN);
        }
        invert_lower_triangular(inverted.as_mut(), lower.as_ref(), Par::Seq);
        factor
            .indexed_iter_mut()
            .for_each(|((row, column), value)| *value = if column <= row { lower[(row, column)] } else { 0.0 });
        as_faer_mut(inverse.view_mut()).copy_from(&inverted);
    }
}
