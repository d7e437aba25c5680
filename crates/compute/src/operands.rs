//! What the operations take and give.

use std::any::Any;

use latentq_codec::Stored;

use crate::{Shape, View, ViewMut};

/// A stack of `[outputs, inputs]` matrices, in the form that their device multiplies fastest.
pub struct Weights {
    pub(crate) shape: Shape,
    pub(crate) form: Box<dyn Any + Send + Sync>,
}

/// Owns stored weights, such as a part of a mapped file.
pub trait Lender: Send + Sync {
    /// Whole rows.
    fn stored(&self) -> Stored<'_>;
}

impl Lender for latentq_codec::Packed {
    fn stored(&self) -> Stored<'_> {
        self.stored()
    }
}

/// Which rows go to which matrix of a stack.
#[derive(Clone, Copy)]
pub struct Groups<'a> {
    /// Where each matrix's run of rows ends. Each is a multiple of [`crate::Backend::group_alignment`].
    pub ends: &'a [usize],
    /// The input row behind each row of the runs, unless the input is in that order already.
    pub sources: Option<&'a [u32]>,
}

/// How a matrix product is taken.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub(crate) scale: f32,
    pub(crate) accumulate: bool,
    pub(crate) exact: bool,
    pub(crate) symmetric: bool,
}

impl Product {
    /// `out = a · b`.
    pub const ASSIGN: Self = Self { scale: 1.0, accumulate: false, exact: false, symmetric: false };
    /// `out += a · b`.
    pub const ADD: Self = Self { accumulate: true, ..Self::ASSIGN };

    /// The product times `scale`.
    pub const fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// In full precision, whatever the device's setting.
    pub const fn exact(self) -> Self {
        Self { exact: true, ..self }
    }

    /// The caller knows that the result is symmetric, so half of it may be mirrored.
    pub const fn symmetric(self) -> Self {
        Self { symmetric: true, ..self }
    }

    /// Checks the shapes, and repeats an operand that is a single matrix.
    pub(crate) fn operands<'a, 'b>(out: &ViewMut, a: View<'a>, b: View<'b>) -> (View<'a>, View<'b>) {
        let ([count, rows, columns], depth) = (out.shape, a.width());
        assert_eq!([a.shape[1], b.shape[1], b.shape[2]], [rows, depth, columns], "{:?} × {:?}", a.shape, b.shape);
        (a.broadcast([count, rows, depth]), b.broadcast([count, depth, columns]))
    }
}

/// A function of one value.
#[derive(Clone, Copy, Debug)]
pub enum Function {
    /// The value times a constant.
    Times(f32),
    /// The logistic function times a constant.
    Sigmoid(f32),
    /// `x · sigmoid(x)`.
    Silu,
    /// The hyperbolic tangent.
    Tanh,
    /// `ln(1 + eˣ)`, kept between two bounds.
    Softplus(f32, f32),
}

impl Function {
    /// The value itself.
    pub const SAME: Self = Self::Times(1.0);
}

/// What becomes of a value and the operand beside it.
#[derive(Clone, Copy, Debug)]
pub enum Update {
    /// The operand replaces it.
    Assign,
    /// Their sum.
    Add,
    /// Their product.
    Multiply,
}

/// The non-linearity of an MLP. Gated ones read a row as the gates, then the ups.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) · up`.
    Swiglu,
    /// Kimi K3's: `cap(gate) · sigmoid(gate) · cap(up)`, where `cap(x) = c · tanh(x / c)`.
    Situ {
        /// The gate's `c`.
        gate_cap: f32,
        /// The up branch's `c`, if it is capped.
        up_cap: Option<f32>,
    },
    /// `max(x, 0)²`, with no gate.
    ReluSquared,
}

impl Activation {
    /// Inputs for each output.
    pub const fn branches(self) -> usize {
        if matches!(self, Self::ReluSquared) { 1 } else { 2 }
    }
}

/// One number from a row.
#[derive(Clone, Copy, Debug)]
pub enum Reduction {
    /// The sum of its squares.
    Energy,
    /// Its largest magnitude.
    Amax,
}

/// Picks rows and columns, with a list of each for every matrix of the result, end to end.
#[derive(Clone, Copy, Default)]
pub struct Gather<'a> {
    /// The rows to take; by default all.
    pub rows: Option<&'a [u32]>,
    /// The columns to take; by default all.
    pub columns: Option<&'a [u32]>,
    /// A factor for each row taken.
    pub factors: Option<&'a [f32]>,
}

impl Gather<'_> {
    pub(crate) fn shape(&self, [count, rows, columns]: Shape) -> Shape {
        let taken = |list: Option<&[u32]>, all: usize| {
            assert!(
                list.is_none_or(|list| list.len() % count == 0 && list.iter().all(|&index| (index as usize) < all))
            );
            list.map_or(all, |list| list.len() / count)
        };
        let shape = [count, taken(self.rows, rows), taken(self.columns, columns)];
        assert!(self.factors.is_none_or(|factors| factors.len() == count * shape[1]));
        shape
    }
}

/// A linear recurrence. For each token: `S ← exp(log_decay) ⊙ S`, `S ← S + key · writtenᵀ`, `out = Sᵀ · query`.
#[derive(Clone, Copy)]
pub struct Scan<'a> {
    /// `[tokens, key heads, key width]`. Consecutive value heads share a key head.
    pub queries: View<'a>,
    /// The same shape as the queries.
    pub keys: View<'a>,
    /// `[tokens, value heads, value width]`.
    pub values: View<'a>,
    /// `[tokens, value heads, key width or 1]`, never positive.
    pub log_decay: View<'a>,
    /// `[tokens, value heads, 1]`. With it, `written = strength · (value − Sᵀ · key)`: the delta rule.
    /// Without it, `written = value`: Mamba-2.
    pub strength: Option<View<'a>>,
    /// Tokens in each sequence.
    pub length: usize,
}

impl Scan<'_> {
    /// The shape of the states: one `[key width, value width]` matrix for each sequence and value head.
    pub fn state_shape(&self) -> Shape {
        let ([tokens, key_heads, key_width], [_, heads, value_width]) = (self.keys.shape, self.values.shape);
        assert!(self.queries.shape == self.keys.shape && self.values.shape[0] == tokens);
        assert!(tokens % self.length == 0 && heads % key_heads == 0);
        assert!([key_width, 1].map(|width| [tokens, heads, width]).contains(&self.log_decay.shape));
        assert!(self.strength.is_none_or(|strength| strength.shape == [tokens, heads, 1]));
        [tokens / self.length * heads, key_width, value_width]
    }
}

/// How two predictions of one token differ. Logarithms are natural.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Divergence {
    /// KL(first ‖ second).
    pub kl: f32,
    /// The log-probability that each gives the target.
    pub log_probability: [f32; 2],
    /// The token that each finds most likely.
    pub top: [u32; 2],
}
