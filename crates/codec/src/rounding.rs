//! Rounds one block of many rows at once, choosing each row's scale by trying them.

use crate::Grid;
use crate::simd::{max, min};

/// Rows that are rounded side by side.
pub const LANES: usize = 32;
/// The longest block of any format.
pub const MAX_BLOCK: usize = 128;
/// One value for each of [`LANES`] rows.
pub type Lanes = [f32; LANES];

/// The scales to try for a block: neighbours, in the scale's own float type, of the one that just fits.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct ScaleRule {
    /// The precision of a stored scale.
    pub mantissa_bits: u32,
    /// The least scale.
    pub min: f32,
    /// The greatest scale.
    pub max: f32,
    /// The first candidate, in codes from the fitting scale rounded down.
    pub first: i32,
    /// Codes between candidates.
    pub stride: i32,
    /// How many candidates there are.
    pub count: i32,
}

impl ScaleRule {
    #[inline(always)]
    fn candidate(self, fitting: f32, index: i32) -> f32 {
        let shift = 23 - self.mantissa_bits;
        let code = (min(max(fitting, self.min), self.max).to_bits() >> shift) as i32 + self.first + index * self.stride;
        min(max(f32::from_bits((code as u32) << shift), self.min), self.max)
    }
}

/// All that a solver needs to know of a format.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Rounding {
    /// The elements' values.
    pub grid: Grid,
    /// The scales to try.
    pub scales: ScaleRule,
    /// Weights that share a scale.
    pub block: u32,
}

/// How errors within a block pass on. Columns are rounded from the last to the first.
#[derive(Clone, Copy)]
pub struct Feedback<'a> {
    /// At `[to * block + from]`, the share of column `from`'s error that an earlier column `to` makes up for.
    pub shares: &'a [f32],
    /// What a unit of squared error left in each column costs.
    pub costs: &'a [f32],
}

impl Feedback<'_> {
    /// `start` plus column `to`'s share of the errors of the columns after it.
    #[inline(always)]
    pub fn target(&self, to: usize, start: &Lanes, errors: &[Lanes]) -> Lanes {
        let block = errors.len();
        let mut target = *start;
        // The newest error comes last, so that this sum can start before it is known.
        for (share, error) in self.shares[to * block + to + 1..(to + 1) * block].iter().zip(&errors[to + 1..]).rev() {
            for lane in 0..LANES {
                target[lane] = error[lane].mul_add(*share, target[lane]);
            }
        }
        target
    }
}

/// Rounds one column, and adds what that costs to `loss`.
#[inline(always)]
fn round(grid: Grid, target: &Lanes, [step, inverse]: [&Lanes; 2], cost: f32, loss: &mut Lanes) -> Lanes {
    let mut rounded = [0.0; LANES];
    for lane in 0..LANES {
        rounded[lane] = grid.snap(target[lane] * inverse[lane]) * step[lane];
        let left = target[lane] - rounded[lane];
        loss[lane] = (left * cost).mul_add(left, loss[lane]);
    }
    rounded
}

impl Rounding {
    /// The stored scale that loses least for each lane of a block. `errors` is scratch of the block's length.
    #[inline(always)]
    pub fn best_scales(
        &self,
        weights: &[Lanes],
        divisors: &Lanes,
        feedback: Option<Feedback>,
        errors: &mut [Lanes],
    ) -> Lanes {
        let (mut high, mut low) = ([0.0; LANES], [0.0; LANES]);
        for column in weights {
            for lane in 0..LANES {
                (high[lane], low[lane]) = (max(column[lane], high[lane]), min(column[lane], low[lane]));
            }
        }
        let (mut fitting, mut best, mut least) = ([0.0; LANES], [self.scales.min; LANES], [f32::INFINITY; LANES]);
        for lane in 0..LANES {
            fitting[lane] = max(high[lane] / self.grid.max, low[lane] / self.grid.min) * divisors[lane];
        }
        for index in 0..self.scales.count {
            let mut scales = [0.0; LANES];
            for lane in 0..LANES {
                scales[lane] = self.scales.candidate(fitting[lane], index);
            }
            let loss = self.replay(weights, &scales, divisors, feedback, errors, |_, _| ());
            for lane in 0..LANES {
                // As a mask, since the compiler turns an `if` here into a branch for each lane.
                let better = u32::from(loss[lane] < least[lane]).wrapping_neg();
                best[lane] =
                    f32::from_bits(best[lane].to_bits() ^ (better & (best[lane].to_bits() ^ scales[lane].to_bits())));
                least[lane] = min(loss[lane], least[lane]);
            }
        }
        best
    }

    /// Rounds a block under the given scales, hands each rounded column to `keep`, and returns the loss.
    #[inline(always)]
    pub fn replay(
        &self,
        weights: &[Lanes],
        scales: &Lanes,
        divisors: &Lanes,
        feedback: Option<Feedback>,
        errors: &mut [Lanes],
        mut keep: impl FnMut(usize, &Lanes),
    ) -> Lanes {
        let (mut step, mut inverse, mut loss) = ([0.0; LANES], [0.0; LANES], [0.0; LANES]);
        for lane in 0..LANES {
            step[lane] = scales[lane] / divisors[lane];
            inverse[lane] = 1.0 / step[lane];
        }
        let grid = self.grid;
        let columns = weights.iter().enumerate().rev();
        let Some(feedback) = feedback else {
            for (column, weight) in columns {
                keep(column, &round(grid, weight, [&step, &inverse], 1.0, &mut loss));
            }
            return loss;
        };
        for (column, weight) in columns {
            let rounded = round(
                grid,
                &feedback.target(column, weight, errors),
                [&step, &inverse],
                feedback.costs[column],
                &mut loss,
            );
            errors[column] = std::array::from_fn(|lane| weight[lane] - rounded[lane]);
            keep(column, &rounded);
        }
        loss
    }
}
