//! Cholesky factors of a stack of matrices, built from products so that both devices share one algorithm.

use anyhow::Result;

use crate::{Device, Product, Tensor, View};

/// The rows of a diagonal tile.
pub(crate) const TILE: usize = 64;

/// `L` with `L · Lᵀ = H`, for each `H` of a stack.
pub struct Cholesky {
    /// The lower triangular factors.
    pub lower: Tensor,
    /// The inverses of the diagonal tiles, one under the other.
    inverses: Tensor,
}

fn tiles(size: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..size).step_by(TILE).map(move |start| start..size.min(start + TILE))
}

impl Cholesky {
    /// Factors symmetric matrices. Ask [`Cholesky::failures`] whether each was positive definite.
    pub fn new(device: &Device, matrices: View) -> Result<Self> {
        let [count, size, _] = matrices.shape();
        let (mut lower, mut inverses) = (device.zeros([count, size, size])?, device.zeros([count, size, TILE])?);
        for tile in tiles(size) {
            let width = tile.len();
            let mut strip = device.copy(matrices.rows(tile.start..size).columns(tile.clone()))?;
            if tile.start > 0 {
                let done = lower.view().rows(tile.start..size).columns(0..tile.start);
                device.multiply(
                    strip.view_mut(),
                    done,
                    done.rows(0..width).transposed(),
                    Product::ADD.scaled(-1.0).exact(),
                )?;
            }
            let corner = lower.view_mut().rows(tile.clone()).columns(tile.clone());
            device.factor_tile(
                strip.view().rows(0..width),
                corner,
                inverses.view_mut().rows(tile.clone()).columns(0..width),
            )?;
            if tile.end < size {
                let inverse = inverses.view().rows(tile.clone()).columns(0..width);
                let below = lower.view_mut().rows(tile.end..size).columns(tile.clone());
                device.multiply(
                    below,
                    strip.view().rows(width..size - tile.start),
                    inverse.transposed(),
                    Product::ASSIGN.exact(),
                )?;
            }
        }
        Ok(Self { lower, inverses })
    }

    /// For each matrix, whether it had no factor.
    pub fn failures(&self, device: &Device) -> Result<Vec<bool>> {
        let pivots = device.download(self.lower.view().diagonal())?;
        Ok(pivots.chunks(self.lower.width()).map(|pivots| !pivots.iter().all(|pivot| pivot.is_normal())).collect())
    }

    /// `L⁻¹ · right`, using as much of `L` as `right` has rows.
    pub fn solve(&self, device: &Device, right: View) -> Result<Tensor> {
        let mut solution = device.blank(right.shape())?;
        for tile in tiles(right.shape()[1]) {
            let mut rest = device.copy(right.rows(tile.clone()))?;
            if tile.start > 0 {
                let known = self.lower.view().rows(tile.clone()).columns(0..tile.start);
                device.multiply(
                    rest.view_mut(),
                    known,
                    solution.view().rows(0..tile.start),
                    Product::ADD.scaled(-1.0).exact(),
                )?;
            }
            let inverse = self.inverses.view().rows(tile.clone()).columns(0..tile.len());
            device.multiply(solution.view_mut().rows(tile), inverse, rest.view(), Product::ASSIGN.exact())?;
        }
        Ok(solution)
    }
}
