//! The CUDA back end: cuBLAS for products and the kernels of `latentq-kernels` for the rest, on one stream.

mod arguments;
pub mod compile;
mod gpu;
mod matmul;
mod mixers;
mod rounding;
mod transfer;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use latentq_codec::{Element, Format, Stored};
use latentq_kernels::Source;

use self::arguments::{ByValue, address, blocks, four_per_thread, optional, warp_per_row};
use self::gpu::Gpu;
use crate::tensor::Storage;
use crate::{
    Activation, Backend, Divergence, Function, Gather, Groups, Panel, Precision, Product, Reduction, Refinement,
    Routes, Scan, Selection, Shape, Tensor, Update, View, ViewMut, Weights,
};

#[derive(Clone)]
pub struct Cuda {
    gpu: Arc<Gpu>,
    precision: Precision,
    pub memory: u64,
}

impl Cuda {
    pub fn open(number: usize, precision: Precision) -> Result<Self> {
        let gpu = Arc::new(Gpu::open(number)?);
        Ok(Self { memory: gpu.memory, gpu, precision })
    }

    pub fn at(&self, precision: Precision) -> Self {
        Self { precision, ..self.clone() }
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
        matmul::GROUP_TILE
    }

    fn zeros(&self, shape: Shape) -> Result<Tensor> {
        let mut memory = self.gpu.allocate(shape.iter().product())?;
        self.gpu.timed("zeros", || Ok(self.gpu.stream.memset_zeros(&mut memory)?))?;
        Ok(Tensor::new(Storage::Cuda(memory), shape))
    }

    fn blank(&self, shape: Shape) -> Result<Tensor> {
        self.gpu.blank(shape)
    }

    fn load(&self, shape: Shape, pieces: &[Stored]) -> Result<Tensor> {
        self.gpu.load(shape, pieces)
    }

    fn download(&self, x: View) -> Result<Vec<f32>> {
        let dense = (!x.is_dense()).then(|| self.gather(x, Gather::default())).transpose()?;
        self.gpu.download(dense.as_ref().map_or(x, Tensor::view).raw().data, x.size())
    }

    fn prepare(&self, weights: Tensor) -> Result<Weights> {
        self.prepare_weights(weights)
    }

    fn project(&self, x: View, weights: &Weights, groups: Option<Groups>) -> Result<Tensor> {
        self.project_rows(x, weights, groups)
    }

    fn multiply(&self, out: ViewMut, a: View, b: View, product: Product) -> Result<()> {
        self.multiply_views(out, a, b, product)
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
        let out = self.blank([x.shape[0], x.shape[1], width])?;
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
        let (out, weight) = (self.blank(x.shape)?, weight.broadcast(x.shape).raw());
        self.gpu.launch(
            Source::Rows,
            "normalize",
            warp_per_row(x.lines(), 0),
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
        let (out, gpu) = (self.blank(gather.shape(x.shape))?, &self.gpu);
        let (rows, columns) = (gpu.upload_optional(gather.rows)?, gpu.upload_optional(gather.columns)?);
        let (factors, config) = (gpu.upload_optional(gather.factors)?, four_per_thread(out.shape, x));
        gpu.launch(
            Source::Elementwise,
            "gather",
            config,
            &[&out.raw(), &x.raw(), &optional(&rows), &optional(&columns), &optional(&factors)],
        )?;
        Ok(out)
    }

    fn combine(&self, x: View, picks: &[u32], weights: &[f32], per_row: usize) -> Result<Tensor> {
        assert!(picks.len() == weights.len() && picks.iter().max().is_none_or(|&last| (last as usize) < x.shape[1]));
        let out = self.blank([1, picks.len() / per_row, x.width()])?;
        let (picks, weights, config) =
            (self.gpu.upload(picks)?, self.gpu.upload(weights)?, four_per_thread(out.shape, x));
        self.gpu.launch(
            Source::Elementwise,
            "combine",
            config,
            &[&out.raw(), &x.raw(), &address(&picks), &address(&weights), &(per_row as i32)],
        )?;
        Ok(out)
    }

    fn route(&self, logits: View, bias: Option<View>, rule: Selection) -> Result<Routes> {
        assert!(rule.fits(logits.width()) && bias.is_none_or(|bias| bias.shape == [1, 1, logits.width()]));
        let (count, bias) = (logits.lines() * rule.per_token, bias.map_or(0, |bias| bias.raw_rows().data));
        let (experts, weights) = (self.gpu.allocate::<u32>(count)?, self.gpu.allocate::<f32>(count)?);
        let sizes = [rule.softmax.into(), rule.renormalize.into(), rule.per_token, rule.groups, rule.kept_groups]
            .map(|size| size as u32);
        let raw =
            ByValue(std::array::from_fn::<u32, 6, _>(|at| sizes.get(at).copied().unwrap_or(rule.scale.to_bits())));
        let config = warp_per_row(logits.lines(), logits.width() + rule.groups);
        self.gpu.launch(
            Source::Rows,
            "route",
            config,
            &[&address(&experts), &address(&weights), &logits.raw_rows(), &bias, &raw],
        )?;
        let (experts, weights) =
            (self.gpu.download(address(&experts), count)?, self.gpu.download(address(&weights), count)?);
        Ok(Routes { per_token: rule.per_token, experts, weights })
    }

    fn convolve(&self, x: View, taps: View) -> Result<Tensor> {
        assert_eq!(taps.width(), x.width());
        let out = self.blank(x.shape)?;
        self.gpu.launch(
            Source::Elementwise,
            "convolve",
            four_per_thread(x.shape, x),
            &[&out.raw(), &x.raw(), &taps.raw()],
        )?;
        Ok(out)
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
