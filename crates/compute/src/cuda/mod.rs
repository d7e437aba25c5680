//! The CUDA back end: cuBLAS for products and the kernels of `latentq-kernels` for the rest, on one stream.

mod arguments;
mod attention;
pub mod compile;
mod gpu;
mod matmul;
mod projection;
mod recurrence;
mod rounding;
mod routing;
mod stack;
pub mod survey;
mod transfer;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use latentq_codec::{Element, Format, Stored};
use latentq_kernels::Source;

use self::arguments::{ByValue, address, batch, blocks, four_per_thread, optional, warp_per_row};
use self::gpu::Gpu;
use crate::tensor::Storage;
use crate::{
    Activation, Backend, Dispatch, Divergence, Function, Gather, Groups, InputRows, Lender, Panel, Placement,
    Precision, Product, Reduction, Refinement, Routes, Routing, Scan, Selection, Shape, Tensor, Update, View, ViewMut,
    Weights,
};

#[derive(Clone)]
pub struct Cuda {
    gpu: Arc<Gpu>,
    precision: Precision,
    pub memory: u64,
    /// Whether results may be BF16 under `fast`.
    pub narrows: bool,
}

impl Cuda {
    pub fn open(number: usize, precision: Precision) -> Result<Self> {
        let gpu = Arc::new(Gpu::open(number)?);
        Ok(Self { memory: gpu.memory, gpu, precision, narrows: false })
    }

    pub fn at(&self, precision: Precision) -> Self {
        Self { precision, ..self.clone() }
    }

    fn is_fast(&self) -> bool {
        self.precision == Precision::Fast
    }

    /// Picks rows and columns, into BF16 or F32.
    fn gather_as(&self, x: View, gather: Gather, is_narrow: bool) -> Result<Tensor> {
        let (shape, gpu) = (gather.shape(x.shape), &self.gpu);
        let (rows, columns) = (gpu.upload_optional(gather.rows)?, gpu.upload_optional(gather.columns)?);
        let factors = gpu.upload_optional(gather.factors)?;
        self.gather_listed(
            gpu.blank_of(shape, is_narrow)?,
            x,
            [optional(&rows), optional(&columns), optional(&factors)],
        )
    }

    /// The lists of a [`Gather`] are on the GPU, or null.
    fn gather_listed(&self, out: Tensor, x: View, [rows, columns, factors]: [u64; 3]) -> Result<Tensor> {
        let config = four_per_thread(out.shape, x);
        self.gpu.launch(Source::Elementwise, "gather", config, &[&out.raw(), &x.raw(), &rows, &columns, &factors])?;
        Ok(out)
    }

    /// Gives `work` the views in F32, or in BF16 that suits the tensor cores, copying only those that are not.
    fn with_type<const N: usize, T>(
        &self,
        views: [View; N],
        is_narrow: bool,
        work: impl FnOnce([View; N]) -> Result<T>,
    ) -> Result<T> {
        let copy = |x: &View| {
            (!x.is_ready_as(is_narrow)).then(|| self.gather_as(*x, Gather::default(), is_narrow)).transpose()
        };
        let copies = views.iter().map(copy).collect::<Result<Vec<_>>>()?;
        work(std::array::from_fn(|at| copies[at].as_ref().map_or(views[at], Tensor::view)))
    }
}

impl Backend for Cuda {
    fn describe(&self) -> String {
        self.gpu.description.clone()
    }

    fn is_gpu(&self) -> bool {
        true
    }

    fn working_memory(&self) -> u64 {
        self.memory
    }

    fn timings(&self) -> Vec<(&'static str, usize, Duration)> {
        self.gpu.timings()
    }

    fn group_alignment(&self) -> usize {
        projection::GROUP_TILE
    }

    fn zeros(&self, shape: Shape) -> Result<Tensor> {
        let mut memory = self.gpu.allocate(shape.iter().product::<usize>() * size_of::<f32>())?;
        self.gpu.timed("zeros", || Ok(self.gpu.stream.memset_zeros(&mut memory)?))?;
        Ok(Tensor::new(Storage::Cuda { memory, is_narrow: false }, shape))
    }

    fn blank(&self, shape: Shape) -> Result<Tensor> {
        self.gpu.blank(shape)
    }

    fn blank_result(&self, shape: Shape) -> Result<Tensor> {
        self.gpu.blank_of(shape, self.narrows && self.is_fast())
    }

    fn load(&self, shape: Shape, pieces: &[Stored]) -> Result<Tensor> {
        self.gpu.load(shape, pieces)
    }

    fn download(&self, x: View) -> Result<Vec<f32>> {
        let dense = (!x.is_dense() || x.is_narrow()).then(|| self.gather(x, Gather::default())).transpose()?;
        self.gpu.download(dense.as_ref().map_or(x, Tensor::view).raw().data, x.size())
    }

    fn prepare(&self, weights: Tensor) -> Result<Weights> {
        self.prepare_weights(weights)
    }

    fn hold(&self, shape: Shape, pieces: Vec<Box<dyn Lender>>) -> Result<Weights> {
        self.hold_weights(shape, &pieces.iter().map(|piece| piece.stored()).collect::<Vec<_>>())
    }

    fn look_up(&self, weights: &Weights, rows: &[u32], factor: f32) -> Result<Tensor> {
        assert!(rows.iter().all(|&row| (row as usize) < weights.shape[1]));
        let (out, rows) = (self.blank([1, rows.len(), weights.shape[2]])?, self.gpu.upload(rows)?);
        stack::Stack::of(weights).expand(&self.gpu, out, address(&rows), factor)
    }

    fn project(&self, x: View, weights: &Weights, groups: Option<Groups>) -> Result<Tensor> {
        self.project_rows(x, weights, groups)
    }

    fn multiply(&self, out: ViewMut, a: View, b: View, product: Product) -> Result<()> {
        self.with_type([a, b], false, |[a, b]| self.multiply_views(out, a, b, product))
    }

    fn add_gram(&self, out: ViewMut, x: View, gather: Gather) -> Result<()> {
        self.add_gram_of_rows(out, x, gather)
    }

    fn update(&self, out: ViewMut, update: Update, function: Function, operand: View) -> Result<()> {
        let (kind, a, b): (i32, f32, f32) = match function {
            Function::Times(factor) => (0, factor, 0.0),
            Function::Sigmoid(factor) => (1, factor, 0.0),
            Function::Silu => (2, 0.0, 0.0),
            Function::Tanh => (3, 0.0, 0.0),
            Function::Softplus(low, high) => (4, low, high),
        };
        let (config, operand) = (four_per_thread(out.shape, operand), operand.broadcast(out.shape).raw());
        self.gpu.launch(Source::Elementwise, "update", config, &[&out.raw(), &operand, &(update as i32), &kind, &a, &b])
    }

    fn activate(&self, x: View, activation: Activation) -> Result<Tensor> {
        let (kind, gate_cap, up_cap): (i32, f32, f32) = match activation {
            Activation::Swiglu => (0, 0.0, 0.0),
            Activation::Situ { gate_cap, up_cap } => (1, gate_cap, up_cap.unwrap_or(0.0)),
            Activation::ReluSquared => (2, 0.0, 0.0),
        };
        let width = x.width() / activation.branches();
        let out = self.blank_result([x.shape[0], x.shape[1], width])?;
        let (gates, ups) = (x.columns(0..width).raw(), x.columns(x.width() - width..x.width()).raw());
        let config = four_per_thread(out.shape, x);
        self.gpu.launch(
            Source::Elementwise,
            "activate",
            config,
            &[&out.raw(), &gates, &ups, &kind, &gate_cap, &up_cap],
        )?;
        Ok(out)
    }

    fn normalize(&self, x: View, weight: View, epsilon: f32) -> Result<Tensor> {
        let (out, weight) = (self.blank_result(x.shape)?, weight.broadcast(x.shape).raw());
        let across = x.width().div_ceil(16).next_power_of_two().min(32);
        self.gpu.launch(
            Source::Rows,
            "normalize",
            blocks([x.lines().div_ceil(128 / across), 1], [across, 128 / across], 0),
            &[&out.raw(), &x.raw(), &weight, &epsilon],
        )?;
        Ok(out)
    }

    fn reduce(&self, x: View, reduction: Reduction) -> Result<Vec<f32>> {
        let (out, is_energy) =
            (self.gpu.allocate::<f32>(x.lines())?, i32::from(matches!(reduction, Reduction::Energy)));
        self.gpu.launch(Source::Rows, "reduce", warp_per_row(x.lines(), 0), &[&address(&out), &x.raw(), &is_energy])?;
        self.gpu.download(address(&out), x.lines())
    }

    fn gather(&self, x: View, gather: Gather) -> Result<Tensor> {
        self.gather_as(x, gather, false)
    }

    fn scatter(&self, targets: Vec<ViewMut>, x: View) -> Result<()> {
        assert!(targets.len() == x.shape[0] && targets.iter().all(|out| out.shape == [1, x.shape[1], x.width()]));
        let targets = batch(targets.iter().map(ViewMut::raw));
        self.gpu.launch(Source::Elementwise, "scatter", four_per_thread(x.shape, x), &[&targets, &x.raw()])
    }

    fn find_largest(&self, x: View) -> Result<Vec<Option<u32>>> {
        let (out, config) = (self.gpu.allocate::<u32>(x.lines())?, blocks([x.lines(), 1], [32, 32], 0));
        self.gpu.launch(Source::Rows, "find_largest", config, &[&address(&out), &x.raw_rows()])?;
        let places = self.gpu.download::<u32>(address(&out), x.lines())?;
        Ok(places.into_iter().map(|place| (place != u32::MAX).then_some(place)).collect())
    }

    fn route(&self, logits: View, bias: Option<View>, rule: Selection) -> Result<Routing> {
        self.gpu.route(logits, bias, rule)
    }

    fn routes(&self, routing: &Routing) -> Result<Routes> {
        self.gpu.routes(routing)
    }

    fn dispatch<'a>(&self, routing: &'a Routing, experts: Range<usize>) -> Result<Option<Dispatch<'a>>> {
        self.gpu.dispatch(routing, experts)
    }

    fn placement(&self, dispatch: &Dispatch) -> Result<Placement> {
        self.gpu.placement(dispatch)
    }

    fn project_routed(&self, x: View, rows: InputRows, weights: &Weights, dispatch: &Dispatch) -> Result<Tensor> {
        self.project_dispatched(x, rows, weights, dispatch)
    }

    fn combine(&self, x: View, dispatch: &Dispatch) -> Result<Tensor> {
        self.gpu.combine(self.blank_result([1, dispatch.routing.tokens, x.width()])?, x, dispatch)
    }

    fn convolve(&self, x: View, taps: View, pasts: Vec<ViewMut>) -> Result<Tensor> {
        self.convolve_runs(x, taps, &pasts)
    }

    fn rotate(&self, x: ViewMut, table: View) -> Result<()> {
        let (half, x) =
            (table.width() / 2, View { storage: x.storage, offset: x.offset, shape: x.shape, strides: x.strides });
        let [first, second, cosines, sines] =
            [(x, 0), (x, half), (table, 0), (table, half)].map(|(view, at)| view.columns(at..at + half));
        let config = four_per_thread(first.shape, x);
        self.gpu.launch(
            Source::Elementwise,
            "rotate",
            config,
            &[&first.raw(), &second.raw(), &cosines.raw(), &sines.raw()],
        )
    }

    fn attend(&self, queries: View, keys: View, values: View, length: usize, scale: f32) -> Result<Tensor> {
        self.attend_causally(queries, keys, values, length, scale)
    }

    fn attend_latest(&self, queries: View, pasts: &[[View; 2]], scale: f32) -> Result<Tensor> {
        self.attend_in_spans(queries, pasts, scale)
    }

    fn step(&self, scan: Scan, states: Vec<ViewMut>) -> Result<Tensor> {
        self.step_states(scan, &states)
    }

    fn scan(&self, scan: Scan, states: &mut Tensor) -> Result<Tensor> {
        self.scan_chunks(scan, states)
    }

    fn mix_depths(&self, sources: &[View], query: View, epsilon: f32) -> Result<Tensor> {
        let (out, count) = (self.blank(sources[0].shape)?, sources.len());
        assert!(query.width() == out.width() && sources.iter().all(|source| source.shape == out.shape));
        let table = self.gpu.upload(&sources.iter().map(View::raw).collect::<Vec<_>>())?;
        let config = warp_per_row(out.lines(), count);
        self.gpu.launch(
            Source::Rows,
            "mix_depths",
            config,
            &[&out.raw(), &address(&table), &(count as i32), &query.raw(), &epsilon],
        )?;
        Ok(out)
    }

    fn compare(&self, logits: [View; 2], targets: &[u32]) -> Result<Vec<Divergence>> {
        let (rows, width) = (targets.len(), logits[0].width());
        assert!(
            logits.iter().all(|side| side.shape == [1, rows, width])
                && targets.iter().all(|&target| (target as usize) < width)
        );
        let (out, targets) = (self.gpu.allocate::<u8>(rows * size_of::<Divergence>())?, self.gpu.upload(targets)?);
        let [first, second] = logits.map(|side| side.raw_rows());
        self.gpu.launch(
            Source::Rows,
            "compare",
            warp_per_row(rows, 0),
            &[&address(&out), &first, &second, &address(&targets)],
        )?;
        self.gpu.download(address(&out), rows)
    }

    fn factor_tile(&self, x: View, factor: ViewMut, inverse: ViewMut) -> Result<()> {
        assert!(x.width() <= crate::cholesky::TILE && factor.shape == x.shape && inverse.shape == x.shape);
        self.gpu.launch(
            Source::Factor,
            "factor_tile",
            blocks([x.shape[0], 1], [16, 16], 0),
            &[&x.raw_rows(), &factor.raw(), &inverse.raw()],
        )
    }

    fn round_panel(&self, panel: Panel) -> Result<()> {
        self.gpu.round_panel(panel)
    }

    fn refine_panel(&self, panel: Refinement) -> Result<()> {
        self.gpu.refine_panel(panel)
    }

    fn pack(&self, element: Element, values: View, scales: View, divisors: &[f32]) -> Result<Vec<u8>> {
        self.gpu.pack(element, values, scales, divisors)
    }

    fn round_activations(&self, x: &mut Tensor, divisors: &[f32]) -> Result<()> {
        assert!(x.lines() == divisors.len() && x.width().is_multiple_of(Format::Nvfp4.block()));
        let (divisors, [elements, scales]) =
            (self.gpu.upload(divisors)?, [Element::E2m1, Element::E4m3].map(|element| ByValue(element.grid())));
        self.gpu.launch(
            Source::Codec,
            "round_activations",
            four_per_thread(x.shape, x.view()),
            &[&x.raw(), &address(&divisors), &elements, &scales],
        )
    }
}
