//! Routes on the GPU. Many are sorted by expert for cuBLAS; a few stay in order, and the host never waits for them.

use std::ops::Range;

use anyhow::Result;
use cudarc::driver::CudaSlice;
use latentq_kernels::Source;

use super::arguments::{ByValue, RawRoutes, address, blocks, four_per_thread, warp_per_row};
use super::gpu::Gpu;
use crate::{Dispatch, InputRows, Placement, Routes, Routing, Selection, Tensor, View};

/// Up to this many routes, each block of a product finds its own.
const MOST_UNSORTED: usize = 2048;
const SORTERS: usize = 1024;

/// Each route's expert, then each route's weight.
struct Chosen(CudaSlice<u32>);

/// Routes in runs of rows, one run for each expert.
pub struct Sorted {
    pub ends: Vec<usize>,
    /// Every end is a multiple of this.
    pub tile: usize,
    /// Each row's token.
    pub sources: CudaSlice<u32>,
    /// Each route's row.
    picks: CudaSlice<u32>,
}

impl Routing {
    fn count(&self) -> usize {
        self.tokens * self.per_token
    }

    fn experts_and_weights(&self) -> [u64; 2] {
        let Chosen(memory) = self.form.downcast_ref().expect("routes on the GPU");
        [address(memory), address(memory) + (self.count() * size_of::<u32>()) as u64]
    }
}

impl Dispatch<'_> {
    pub(super) fn sorted(&self) -> Option<&Sorted> {
        self.form.downcast_ref()
    }

    pub(super) fn raw(&self, rows: InputRows) -> RawRoutes {
        RawRoutes {
            experts: self.routing.experts_and_weights()[0],
            count: self.routing.count() as i32,
            per_token: if rows == InputRows::Tokens { self.routing.per_token as i32 } else { 1 },
            first_expert: self.experts.start as u32,
            matrices: self.experts.len() as u32,
        }
    }
}

impl Gpu {
    pub fn route(&self, logits: View, bias: Option<View>, rule: Selection) -> Result<Routing> {
        assert!(rule.fits(logits.width()) && bias.is_none_or(|bias| bias.shape == [1, 1, logits.width()]));
        let (tokens, bias) = (logits.lines(), bias.map_or(0, |bias| bias.raw_rows().data));
        let form = Box::new(Chosen(self.allocate(2 * tokens * rule.per_token)?));
        let routing = Routing { per_token: rule.per_token, tokens, form };
        let sizes = [rule.softmax.into(), rule.renormalize.into(), rule.per_token, rule.groups, rule.kept_groups];
        let raw: [u32; 6] = std::array::from_fn(|at| sizes.get(at).map_or(rule.scale.to_bits(), |&size| size as u32));
        let ([experts, weights], config) =
            (routing.experts_and_weights(), warp_per_row(tokens, logits.width() + rule.groups));
        self.launch(Source::Routing, "route", config, &[&experts, &weights, &logits.raw_rows(), &bias, &ByValue(raw)])?;
        Ok(routing)
    }

    pub fn routes(&self, routing: &Routing) -> Result<Routes> {
        let mut experts = self.download::<u32>(routing.experts_and_weights()[0], 2 * routing.count())?;
        let weights = bytemuck::cast_vec(experts.split_off(routing.count()));
        Ok(Routes { per_token: routing.per_token, experts, weights })
    }

    pub fn dispatch<'a>(&self, routing: &'a Routing, experts: Range<usize>) -> Result<Option<Dispatch<'a>>> {
        let unsorted = Dispatch { routing, experts, form: Box::new(()) };
        if routing.count() <= MOST_UNSORTED {
            return Ok(Some(unsorted));
        }
        let (routes, count) = (ByValue(unsorted.raw(InputRows::Tokens)), unsorted.experts.len());
        let (loads, config) = (self.allocate::<u32>(count)?, blocks([count, 1], [SORTERS, 1], 0));
        self.launch(Source::Routing, "count_routes", config, &[&address(&loads), &routes])?;
        let loads = self.download::<u32>(address(&loads), count)?;
        // Each tile costs its rows, padding included, and a reading of its expert's weights.
        let cost = |tile: &u32| loads.iter().map(|load| u64::from(load.div_ceil(*tile) * (tile + 64))).sum::<u64>();
        let tile = [64, 96, 128, 256].into_iter().min_by_key(cost).expect("there are sizes");
        let mut bounds = vec![0];
        loads.iter().for_each(|load| bounds.push(bounds[bounds.len() - 1] + load.next_multiple_of(tile)));
        if bounds[count] == 0 {
            return Ok(None);
        }
        let (sources, picks) = (self.allocate(bounds[count] as usize)?, self.allocate(routing.count())?);
        let (ends, bounds) = (bounds[1..].iter().map(|&end| end as usize).collect(), self.upload(&bounds)?);
        self.launch(
            Source::Routing,
            "place_routes",
            config,
            &[&address(&sources), &address(&picks), &address(&bounds), &routes],
        )?;
        Ok(Some(Dispatch { form: Box::new(Sorted { ends, tile: tile as usize, sources, picks }), ..unsorted }))
    }

    pub fn placement(&self, dispatch: &Dispatch) -> Result<Placement> {
        if let Some(Sorted { ends, sources, .. }) = dispatch.sorted() {
            return Ok(Placement::of_sorted(self.download(address(sources), sources.len())?, ends));
        }
        let (routes, run) = (self.routes(dispatch.routing)?, &dispatch.experts);
        Ok(Placement {
            tokens: (0..routes.experts.len()).map(|route| (route / routes.per_token) as u32).collect(),
            matrices: routes
                .experts
                .iter()
                .map(|&expert| (expert as usize).clamp(run.start, run.end - 1) - run.start)
                .collect(),
        })
    }

    pub fn combine(&self, out: Tensor, x: View, dispatch: &Dispatch) -> Result<Tensor> {
        assert_eq!(x.lines(), dispatch.sorted().map_or(dispatch.routing.count(), |sorted| sorted.sources.len()));
        let (routes, [_, weights]) = (ByValue(dispatch.raw(InputRows::Tokens)), dispatch.routing.experts_and_weights());
        let (picks, config) =
            (dispatch.sorted().map_or(0, |sorted| address(&sorted.picks)), four_per_thread(out.shape, x));
        self.launch(Source::Routing, "combine", config, &[&out.raw(), &x.raw(), &routes, &weights, &picks])?;
        Ok(out)
    }
}
