//! What the solver's rounding operations work on.

use latentq_codec::Rounding;

use crate::{Shape, Tensor, View, ViewMut};

/// Consecutive inputs of a stack of matrices, to round with error feedback from the last input to the first.
///
/// Matrices are `[inputs, outputs]` here. With `H = L · Lᵀ`, rounding minimizes `‖carry + Lᵀ · (weights − rounded)‖²`.
pub struct Panel<'a> {
    /// The format.
    pub rounding: Rounding,
    /// The square of `L` that these inputs span.
    pub factor: View<'a>,
    /// `[matrices, 1, outputs]`.
    pub divisors: View<'a>,
    /// The weights; afterwards, `weights − rounded`.
    pub weights: ViewMut<'a>,
    /// What earlier panels passed on; afterwards, the term whose square is the loss.
    pub carry: ViewMut<'a>,
    /// Receives the rounded weights.
    pub rounded: ViewMut<'a>,
    /// Receives a row of stored scales for each block of inputs. Where those are multiples, it brings their units.
    pub scales: ViewMut<'a>,
    /// Receives as many offsets, which are zeros in most formats.
    pub offsets: ViewMut<'a>,
}

impl Panel<'_> {
    pub(crate) fn shape(&self) -> Shape {
        let ([count, inputs, outputs], block) = (self.weights.shape, self.rounding.block as usize);
        assert!(
            self.carry.shape == self.weights.shape && self.rounded.shape == self.weights.shape && inputs % block == 0
        );
        assert!(self.factor.shape == [count, inputs, inputs] && self.divisors.shape == [count, 1, outputs]);
        assert!(self.scales.shape == [count, inputs / block, outputs] && self.offsets.shape == self.scales.shape);
        self.weights.shape
    }
}

/// Consecutive inputs of rounded matrices, each weight of which moves to its best value given all the others.
///
/// Matrices are `[inputs, outputs]`, and scales stay as they are.
pub struct Refinement<'a> {
    /// The format.
    pub rounding: Rounding,
    /// The square of the Hessian that these inputs span. Their number is a multiple of 16.
    pub hessian: View<'a>,
    /// `[matrices, 1, outputs]`.
    pub divisors: View<'a>,
    /// A row of stored scales for each block of inputs.
    pub scales: View<'a>,
    /// As many offsets.
    pub offsets: View<'a>,
    /// Half the loss's gradient in the errors.
    pub gradient: Tensor,
    /// `weights − rounded`, kept up to date.
    pub errors: ViewMut<'a>,
    /// The rounded weights.
    pub rounded: ViewMut<'a>,
}

impl Refinement<'_> {
    pub(crate) fn shape(&self) -> Shape {
        let ([count, inputs, outputs], block) = (self.errors.shape, self.rounding.block as usize);
        assert!(
            self.gradient.shape == self.errors.shape && self.rounded.shape == self.errors.shape && inputs % 16 == 0
        );
        assert!(self.hessian.shape == [count, inputs, inputs] && self.divisors.shape == [count, 1, outputs]);
        assert!(self.scales.shape == [count, inputs / block, outputs] && inputs % block == 0);
        assert_eq!(self.offsets.shape, self.scales.shape);
        self.errors.shape
    }
}
