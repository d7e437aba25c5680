//! The operations that a device provides.

use std::ops::Range;

use anyhow::Result;
use latentq_codec::{Element, Stored};

use crate::{
    Activation, Dispatch, Divergence, Function, Gather, Groups, InputRows, Lender, Panel, Placement, Product,
    Reduction, Refinement, Routes, Routing, Scan, Selection, Shape, Tensor, Update, View, ViewMut, Weights,
};

/// The most sequences whose caches one operation takes.
pub const MAX_BATCH: usize = 64;

/// A device's operations. Shapes that do not fit are a caller's fault and panic; errors come from the device.
///
/// Results never depend on the number of threads. Unless said otherwise, the values of a row must be adjacent.
pub trait Backend: Send + Sync {
    /// What this device is, for people.
    fn describe(&self) -> String;

    /// Whether it is a GPU: best given few large calls from one thread, where a CPU takes small ones from many.
    fn is_gpu(&self) -> bool;

    /// The bytes that a job may plan to fill.
    fn working_memory(&self) -> u64;

    /// The name, number of calls and total time of each kernel, since the last call, where they are measured.
    fn timings(&self) -> Vec<(&'static str, usize, std::time::Duration)> {
        Vec::new()
    }

    /// The multiple to which each run of [`Groups`] must be padded.
    fn group_alignment(&self) -> usize;

    /// A tensor of zeros.
    fn zeros(&self, shape: Shape) -> Result<Tensor>;

    /// A tensor that the caller will overwrite.
    fn blank(&self, shape: Shape) -> Result<Tensor>;

    /// The same, of the type in which this device passes results from one operation to the next.
    fn blank_result(&self, shape: Shape) -> Result<Tensor>;

    /// Decodes stored pieces, end to end.
    fn load(&self, shape: Shape, pieces: &[Stored]) -> Result<Tensor>;

    /// The values of any view, row by row.
    fn download(&self, x: View) -> Result<Vec<f32>>;

    /// Readies `[matrices, outputs, inputs]` for [`Backend::project`].
    fn prepare(&self, weights: Tensor) -> Result<Weights>;

    /// The same for stored pieces, end to end, which stay as they are and are decoded as they are multiplied.
    fn hold(&self, shape: Shape, pieces: Vec<Box<dyn Lender>>) -> Result<Weights>;

    /// Some rows of one matrix that is held, times `factor`.
    fn look_up(&self, weights: &Weights, rows: &[u32], factor: f32) -> Result<Tensor>;

    /// `x · weightsᵀ` for `x` of `[1, rows, inputs]`. A stack of more than one matrix needs `groups`.
    fn project(&self, x: View, weights: &Weights, groups: Option<Groups>) -> Result<Tensor>;

    /// A product for each matrix of `out`. Operands may be transposed, or one matrix for all.
    fn multiply(&self, out: ViewMut, a: View, b: View, product: Product) -> Result<()>;

    /// Adds `xᵀ · x` to each matrix of `out`, for the rows of `x` that `gather` picks.
    fn add_gram(&self, out: ViewMut, x: View, gather: Gather) -> Result<()>;

    /// Updates each value of `out` with a function of `operand`, which is broadcast. Any strides will do.
    fn update(&self, out: ViewMut, update: Update, function: Function, operand: View) -> Result<()>;

    /// Applies an MLP's non-linearity to each row.
    fn activate(&self, x: View, activation: Activation) -> Result<Tensor>;

    /// Each row over `sqrt(mean(row²) + epsilon)`, times `weight`, which is broadcast.
    fn normalize(&self, x: View, weight: View, epsilon: f32) -> Result<Tensor>;

    /// One number for each row of any view.
    fn reduce(&self, x: View, reduction: Reduction) -> Result<Vec<f32>>;

    /// Picks rows and columns of any view.
    fn gather(&self, x: View, gather: Gather) -> Result<Tensor>;

    /// Copies each matrix of `x` to its own target.
    fn scatter(&self, targets: Vec<ViewMut>, x: View) -> Result<()>;

    /// The first column of each row's largest value, or none if the row holds a NaN or an infinity.
    fn find_largest(&self, x: View) -> Result<Vec<Option<u32>>>;

    /// Chooses experts for each row of `logits`. The bias affects the choice only.
    fn route(&self, logits: View, bias: Option<View>, rule: Selection) -> Result<Routing>;

    /// Brings routes to the host.
    fn routes(&self, routing: &Routing) -> Result<Routes>;

    /// Gives rows to the routes that lead to a run of experts. With no such route, it may give nothing.
    fn dispatch<'a>(&self, routing: &'a Routing, experts: Range<usize>) -> Result<Option<Dispatch<'a>>>;

    /// Brings the order of a dispatch's rows to the host.
    fn placement(&self, dispatch: &Dispatch) -> Result<Placement>;

    /// For each row of a dispatch, its input through its expert's matrix.
    fn project_routed(&self, x: View, rows: InputRows, weights: &Weights, dispatch: &Dispatch) -> Result<Tensor>;

    /// For each token, the weighted sum of its rows of a dispatch.
    fn combine(&self, x: View, dispatch: &Dispatch) -> Result<Tensor>;

    /// A causal depthwise convolution of `[sequences, length, channels]`, then SiLU.
    ///
    /// The rows of `taps` are the bias, then the weights from the oldest token to the current one. `pasts` is empty, or
    /// holds each sequence's earlier inputs, `[1, weights − 1, channels]`, and is brought up to date.
    fn convolve(&self, x: View, taps: View, pasts: Vec<ViewMut>) -> Result<Tensor>;

    /// Half-split rotary embedding of `[tokens, heads, width]`. Row `p` of `table` holds position `p`'s cosines,
    /// then its sines, and the table is as long as a sequence.
    fn rotate(&self, x: ViewMut, table: View) -> Result<()>;

    /// Causal attention over sequences of `length` tokens. All are `[tokens, heads, width]`.
    /// A lone sequence may have more keys and values than queries: those of its past come first.
    fn attend(&self, queries: View, keys: View, values: View, length: usize, scale: f32) -> Result<Tensor>;

    /// Attention for one query of each sequence, over all of that sequence's keys and values.
    fn attend_latest(&self, queries: View, pasts: &[[View; 2]], scale: f32) -> Result<Tensor>;

    /// One token of a recurrence for each sequence, which has its own state.
    fn step(&self, scan: Scan, states: Vec<ViewMut>) -> Result<Tensor>;

    /// Runs a recurrence in chunks, from `states` and back into them. The result has the values' shape.
    fn scan(&self, scan: Scan, states: &mut Tensor) -> Result<Tensor>;

    /// Attention residuals: for each row, the sources mixed by the softmax of `rms(source) · query`.
    fn mix_depths(&self, sources: &[View], query: View, epsilon: f32) -> Result<Tensor>;

    /// Compares two matrices of logits, row by row.
    fn compare(&self, logits: [View; 2], targets: &[u32]) -> Result<Vec<Divergence>>;

    /// The Cholesky factor and its inverse, for matrices of up to 64 rows. One that has none gets NaN.
    fn factor_tile(&self, x: View, factor: ViewMut, inverse: ViewMut) -> Result<()>;

    /// Rounds a panel, choosing each block's scale by replaying the feedback.
    fn round_panel(&self, panel: Panel) -> Result<()>;

    /// One sweep of coordinate descent over a rounded panel, from its last input to its first.
    fn refine_panel(&self, panel: Refinement) -> Result<()>;

    /// The packed codes of dense `values`, given dense `scales` for their blocks and a divisor for each row.
    fn pack(&self, element: Element, values: View, scales: View, divisors: &[f32]) -> Result<Vec<u8>>;

    /// Rounds a dense tensor to NVFP4 as engines round activations, with a divisor for each row.
    fn round_activations(&self, x: &mut Tensor, divisors: &[f32]) -> Result<()>;
}
