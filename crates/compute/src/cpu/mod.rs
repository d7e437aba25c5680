//! The CPU back end: rayon over fixed tiles, faer or BF16 tiles for products, and loops that vectorize at run time.

mod attention;
mod awake;
#[cfg_attr(not(target_arch = "x86_64"), path = "bf16/absent.rs")]
mod bf16;
mod elementwise;
mod held;
mod host;
mod lanes;
mod latest;
mod math;
mod matmul;
mod reader;
mod rounding;
mod routing;
mod rows;
mod scan;
mod spans;

use std::ops::Range;

use anyhow::Result;
use latentq_codec::{Element, Stored};

pub use self::awake::with_threads_awake;
use self::bf16::Bf16;
use crate::{
    Activation, Backend, Dispatch, Divergence, Function, Gather, Groups, InputRows, Lender, Panel, Placement,
    Precision, Product, Reduction, Refinement, Routes, Routing, Scan, Selection, Shape, Tensor, Update, View, ViewMut,
    Weights,
};

#[derive(Clone, Copy)]
pub struct Cpu {
    /// BF16 products, where the processor has them and the precision allows them.
    bf16: Option<Bf16>,
    pub memory: u64,
}

impl Cpu {
    pub fn new(precision: Precision) -> Self {
        Self { bf16: None, memory: 4 << 30 }.at(precision)
    }

    pub fn at(self, precision: Precision) -> Self {
        Self { bf16: (precision == Precision::Fast).then(Bf16::detect).flatten(), ..self }
    }
}

fn instruction_set() -> &'static str {
    #[cfg(target_arch = "x86_64")]
    return match pulp::Arch::new() {
        pulp::Arch::V4(_) => "AVX-512",
        pulp::Arch::V3(_) => "AVX2",
        _ => "SSE2",
    };
    #[cfg(not(target_arch = "x86_64"))]
    if cfg!(target_arch = "aarch64") { "NEON" } else { "no SIMD" }
}

impl Backend for Cpu {
    fn describe(&self) -> String {
        let bf16 = self.bf16.map(|unit| format!(" and {}", unit.name())).unwrap_or_default();
        format!("cpu ({} threads, {}{bf16})", rayon::current_num_threads(), instruction_set())
    }

    fn is_gpu(&self) -> bool {
        false
    }

    fn working_memory(&self) -> u64 {
        self.memory
    }

    fn group_alignment(&self) -> usize {
        1
    }

    fn zeros(&self, shape: Shape) -> Result<Tensor> {
        Ok(host::zeros(shape))
    }

    fn blank(&self, shape: Shape) -> Result<Tensor> {
        Ok(host::blank(shape))
    }

    fn blank_result(&self, shape: Shape) -> Result<Tensor> {
        self.blank(shape)
    }

    fn load(&self, shape: Shape, pieces: &[Stored]) -> Result<Tensor> {
        Ok(host::load(shape, pieces))
    }

    fn download(&self, x: View) -> Result<Vec<f32>> {
        Ok(x.array().as_standard_layout().into_owned().into_raw_vec_and_offset().0)
    }

    fn prepare(&self, weights: Tensor) -> Result<Weights> {
        Ok(matmul::prepare(self.bf16, weights))
    }

    fn hold(&self, shape: Shape, pieces: Vec<Box<dyn Lender>>) -> Result<Weights> {
        Ok(matmul::hold(self.bf16, shape, pieces))
    }

    fn look_up(&self, weights: &Weights, rows: &[u32], factor: f32) -> Result<Tensor> {
        Ok(matmul::look_up(weights, rows, factor))
    }

    fn project(&self, x: View, weights: &Weights, groups: Option<Groups>) -> Result<Tensor> {
        Ok(matmul::project(x, weights, groups))
    }

    fn multiply(&self, out: ViewMut, a: View, b: View, product: Product) -> Result<()> {
        matmul::multiply(self.bf16.filter(|_| !product.exact), out, a, b, product);
        Ok(())
    }

    fn add_gram(&self, out: ViewMut, x: View, gather: Gather) -> Result<()> {
        let gathered = gather.rows.map(|_| rows::gather(x, gather));
        let x = gathered.as_ref().map_or(x, Tensor::view);
        self.multiply(out, x.transposed(), x, Product::ADD.symmetric())
    }

    fn update(&self, out: ViewMut, update: Update, function: Function, operand: View) -> Result<()> {
        elementwise::update(out, update, function, operand);
        Ok(())
    }

    fn activate(&self, x: View, activation: Activation) -> Result<Tensor> {
        Ok(elementwise::activate(x, activation))
    }

    fn normalize(&self, x: View, weight: View, epsilon: f32) -> Result<Tensor> {
        Ok(rows::normalize(x, weight, epsilon))
    }

    fn reduce(&self, x: View, reduction: Reduction) -> Result<Vec<f32>> {
        Ok(rows::reduce(x, reduction))
    }

    fn gather(&self, x: View, gather: Gather) -> Result<Tensor> {
        Ok(rows::gather(x, gather))
    }

    fn scatter(&self, targets: Vec<ViewMut>, x: View) -> Result<()> {
        assert_eq!(targets.len(), x.shape[0]);
        targets.into_iter().zip(x.array().outer_iter()).for_each(|(out, rows)| out.array().assign(&rows));
        Ok(())
    }

    fn find_largest(&self, x: View) -> Result<Vec<Option<u32>>> {
        Ok(rows::find_largest(x))
    }

    fn route(&self, logits: View, bias: Option<View>, rule: Selection) -> Result<Routing> {
        Ok(routing::route(logits, bias, rule))
    }

    fn routes(&self, routing: &Routing) -> Result<Routes> {
        Ok(routing.on_host().clone())
    }

    fn dispatch<'a>(&self, routing: &'a Routing, experts: Range<usize>) -> Result<Option<Dispatch<'a>>> {
        Ok(routing::dispatch(routing, experts))
    }

    fn placement(&self, dispatch: &Dispatch) -> Result<Placement> {
        Ok(Placement::of_sorted(dispatch.on_host().sources.clone(), &dispatch.on_host().ends))
    }

    fn project_routed(&self, x: View, rows: InputRows, weights: &Weights, dispatch: &Dispatch) -> Result<Tensor> {
        let routing::Sorted { ends, sources, .. } = dispatch.on_host();
        self.project(x, weights, Some(Groups { ends, sources: (rows == InputRows::Tokens).then_some(sources) }))
    }

    fn combine(&self, x: View, dispatch: &Dispatch) -> Result<Tensor> {
        Ok(routing::combine(x, dispatch))
    }

    fn convolve(&self, x: View, taps: View, pasts: Vec<ViewMut>) -> Result<Tensor> {
        Ok(elementwise::convolve(x, taps, pasts))
    }

    fn rotate(&self, x: ViewMut, table: View) -> Result<()> {
        elementwise::rotate(x, table);
        Ok(())
    }

    fn attend(&self, queries: View, keys: View, values: View, length: usize, scale: f32) -> Result<Tensor> {
        Ok(attention::attend(queries, keys, values, length, scale))
    }

    fn attend_latest(&self, queries: View, pasts: &[[View; 2]], scale: f32) -> Result<Tensor> {
        Ok(latest::attend(queries, pasts, scale))
    }

    fn step(&self, scan: Scan, states: Vec<ViewMut>) -> Result<Tensor> {
        Ok(scan::step(scan, states))
    }

    fn scan(&self, scan: Scan, states: &mut Tensor) -> Result<Tensor> {
        Ok(scan::scan(scan, states))
    }

    fn mix_depths(&self, sources: &[View], query: View, epsilon: f32) -> Result<Tensor> {
        Ok(rows::mix_depths(sources, query, epsilon))
    }

    fn compare(&self, logits: [View; 2], targets: &[u32]) -> Result<Vec<Divergence>> {
        Ok(rows::compare(logits, targets))
    }

    fn factor_tile(&self, x: View, factor: ViewMut, inverse: ViewMut) -> Result<()> {
        matmul::factor_tile(x, factor, inverse);
        Ok(())
    }

    fn round_panel(&self, panel: Panel) -> Result<()> {
        rounding::round_panel(panel);
        Ok(())
    }

    fn refine_panel(&self, panel: Refinement) -> Result<()> {
        rounding::refine_panel(panel);
        Ok(())
    }

    fn pack(&self, element: Element, values: View, scales: View, divisors: &[f32]) -> Result<Vec<u8>> {
        Ok(latentq_codec::encode_codes(element, values.dense(), scales.dense(), divisors))
    }

    fn round_activations(&self, x: &mut Tensor, divisors: &[f32]) -> Result<()> {
        rounding::round_activations(x, divisors);
        Ok(())
    }
}
