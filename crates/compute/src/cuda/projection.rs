//! Chooses how rows meet weights: a few in one fused kernel, and many through cuBLAS.

use anyhow::Result;
use latentq_codec::Stored;

use super::Cuda;
use super::arguments::{RawRoutes, address, optional};
use super::stack::{GROUP, Stack};
use crate::{Backend, Dispatch, Gather, Groups, InputRows, Shape, Tensor, View, Weights};

/// Rows in one product of a grouped projection whose groups the host made.
pub const GROUP_TILE: usize = 128;
/// Up to this many rows, reading packed weights several times beats decoding them for cuBLAS.
const MOST_FUSED: usize = 8 * GROUP;

impl Cuda {
    pub(super) fn prepare_weights(&self, weights: Tensor) -> Result<Weights> {
        let is_ready = weights.view().is_narrow() == self.is_fast() && weights.is_dense() && weights.offset == 0;
        let copy =
            (!is_ready).then(|| self.gather_as(weights.view(), Gather::default(), self.is_fast())).transpose()?;
        Ok(Stack::from_tensor(copy.unwrap_or(weights)).into())
    }

    pub(super) fn hold_weights(&self, shape: Shape, pieces: &[Stored]) -> Result<Weights> {
        match Stack::upload(&self.gpu, shape, pieces)? {
            Some(stack) => Ok(stack.into()),
            None => self.prepare_weights(self.gpu.load(shape, pieces)?),
        }
    }

    fn project_fused(&self, x: View, weights: &Weights, routes: RawRoutes) -> Result<Tensor> {
        let (stack, out) = (Stack::of(weights), self.blank_result([1, routes.count as usize, weights.shape[1]])?);
        match self.is_fast() && stack.suits_tensor_cores() {
            true => self.with_type([x], true, |[x]| stack.multiply(&self.gpu, &out, x, routes, true)),
            false => stack.multiply(&self.gpu, &out, x, routes, false),
        }?;
        Ok(out)
    }

    /// `picks` lists rows of `x` on the GPU, unless it is null. A stack has its runs' ends, and their tile.
    fn project_many(&self, x: View, picks: u64, weights: &Weights, runs: Option<(&[usize], usize)>) -> Result<Tensor> {
        let (stack, is_narrow) = (Stack::of(weights), self.is_fast());
        let rows = runs.map_or(x.lines(), |(ends, _)| ends[ends.len() - 1]);
        let expand = || stack.expand(&self.gpu, self.gpu.blank_of(weights.shape, is_narrow)?, 0, 1.0);
        let expanded = stack.plain(is_narrow).is_none().then(expand).transpose()?;
        let matrices =
            expanded.as_ref().map(|all| all.raw().data).or(stack.plain(is_narrow)).expect("one or the other");
        let gather = || self.gather_listed(self.gpu.blank_of([1, rows, x.width()], is_narrow)?, x, [picks, 0, 0]);
        let is_ready = picks == 0 && x.is_ready_as(is_narrow);
        let gathered = (!is_ready).then(gather).transpose()?;
        let (x, out) = (gathered.as_ref().map_or(x, Tensor::view), self.blank_result([1, rows, weights.shape[1]])?);
        match runs {
            Some((ends, tile)) => self.multiply_in_tiles(out.raw(), x, matrices, ends, tile),
            None => self.multiply_by_weights(out.raw(), x, matrices),
        }?;
        Ok(out)
    }

    pub(super) fn project_rows(&self, x: View, weights: &Weights, groups: Option<Groups>) -> Result<Tensor> {
        let [count, _, inputs] = weights.shape;
        assert_eq!([x.shape[0], groups.map_or(1, |groups| groups.ends.len()), x.width()], [1, count, inputs]);
        if let Some(Groups { ends, sources }) = groups {
            let picks = self.gpu.upload_optional(sources)?;
            return self.project_many(x, optional(&picks), weights, Some((ends, GROUP_TILE)));
        }
        if x.lines() > if Stack::of(weights).plain(self.is_fast()).is_some() { GROUP } else { MOST_FUSED } {
            return self.project_many(x, 0, weights, None);
        }
        self.project_fused(
            x,
            weights,
            RawRoutes { experts: 0, count: x.lines() as i32, per_token: 1, first_expert: 0, matrices: 1 },
        )
    }

    pub(super) fn project_dispatched(
        &self,
        x: View,
        rows: InputRows,
        weights: &Weights,
        dispatch: &Dispatch,
    ) -> Result<Tensor> {
        assert_eq!([x.shape[0], dispatch.experts.len(), x.width()], [1, weights.shape[0], weights.shape[2]]);
        let Some(sorted) = dispatch.sorted() else { return self.project_fused(x, weights, dispatch.raw(rows)) };
        let picks = if rows == InputRows::Tokens { address(&sorted.sources) } else { 0 };
        self.project_many(x, picks, weights, Some((&sorted.ends, sorted.tile)))
    }
}
