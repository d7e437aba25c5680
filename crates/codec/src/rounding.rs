//! Rounds one block of many rows at once, choosing each row's scale by trying them.

use crate::levels::snap_uneven;
use crate::simd::{max, min};
use crate::{Grid, MultipleRule, UnitRule};

/// Rows that are rounded side by side.
pub const LANES: usize = 32;
/// The longest block of any format.
pub const MAX_BLOCK: usize = 128;
/// One value for each of [`LANES`] rows.
pub type Lanes = [f32; LANES];

/// The scales to try for a block: neighbours, in the scale's own float type, of the one that just fits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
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

/// The scales that a format can store, and which of them to try.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Search {
    /// Numbers of a small float type.
    Floats(ScaleRule),
    /// Whole multiples of a unit.
    Multiples(UnitRule, MultipleRule),
}

/// All that a solver needs to know of a format.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rounding {
    /// The elements' values.
    pub grid: Grid,
    /// Whether they are only those of the grid that are [`crate::UNEVEN_LEVELS`].
    pub is_uneven: bool,
    /// The scales to try.
    pub search: Search,
    /// Weights that share a scale.
    pub block: u32,
}

/// Where a block's levels lie in each lane: at `element × scale / divisor − offset`.
#[derive(Clone, Copy)]
pub struct Frames {
    /// The stored scales.
    pub scales: Lanes,
    /// Zeros, unless the format has offsets.
    pub offsets: Lanes,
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

/// `lanes` becomes `other` where `mask` is all ones. The compiler would turn an `if` into a branch for each lane.
#[inline(always)]
fn blend(lanes: &mut Lanes, other: &Lanes, mask: &[u32; LANES]) {
    for lane in 0..LANES {
        lanes[lane] =
            f32::from_bits(lanes[lane].to_bits() ^ (mask[lane] & (lanes[lane].to_bits() ^ other[lane].to_bits())));
    }
}

/// The kind of levels is a constant here and in the loops around, where a branch on it slows every format.
#[inline(always)]
fn snap<const UNEVEN: bool>(grid: Grid, values: &mut Lanes) {
    for value in values {
        *value = if UNEVEN { snap_uneven(*value) } else { grid.snap(*value) };
    }
}

/// Rounds one column, and adds what that costs to `loss`. Only with `SHIFTED` is there an offset, `shift` steps long.
#[inline(always)]
fn round<const UNEVEN: bool, const SHIFTED: bool>(
    grid: Grid,
    target: &Lanes,
    [step, inverse, offset, shift]: [&Lanes; 4],
    cost: f32,
    loss: &mut Lanes,
) -> Lanes {
    let mut rounded = [0.0; LANES];
    for lane in 0..LANES {
        rounded[lane] =
            if SHIFTED { target[lane].mul_add(inverse[lane], shift[lane]) } else { target[lane] * inverse[lane] };
    }
    snap::<UNEVEN>(grid, &mut rounded);
    for lane in 0..LANES {
        rounded[lane] =
            if SHIFTED { rounded[lane].mul_add(step[lane], -offset[lane]) } else { rounded[lane] * step[lane] };
        let left = target[lane] - rounded[lane];
        loss[lane] = (left * cost).mul_add(left, loss[lane]);
    }
    rounded
}

impl Rounding {
    /// How units follow from weights, if scales are their multiples.
    pub fn unit_rule(&self) -> Option<UnitRule> {
        if let Search::Multiples(rule, _) = self.search { Some(rule) } else { None }
    }

    /// Whether blocks have an offset.
    pub fn has_offsets(&self) -> bool {
        matches!(self.search, Search::Multiples(_, rule) if rule.has_offsets != 0)
    }

    /// Moves each value to the nearest element. NaN, as a scale of zero gives, becomes the least.
    #[inline(always)]
    pub fn snap(&self, values: &mut Lanes) {
        if self.is_uneven { snap::<true>(self.grid, values) } else { snap::<false>(self.grid, values) }
    }

    /// What loses least for each lane of a block. `errors` is scratch of the block's length.
    ///
    /// `factors` are the divisors, and the units of scales that are multiples.
    #[inline(always)]
    pub fn best_frames(
        &self,
        weights: &[Lanes],
        factors: [&Lanes; 2],
        feedback: Option<Feedback>,
        errors: &mut [Lanes],
    ) -> Frames {
        match (self.is_uneven, self.has_offsets()) {
            (true, _) => self.search_on::<true, false>(weights, factors, feedback, errors),
            (_, true) => self.search_on::<false, true>(weights, factors, feedback, errors),
            _ => self.search_on::<false, false>(weights, factors, feedback, errors),
        }
    }

    #[inline(always)]
    fn search_on<const UNEVEN: bool, const SHIFTED: bool>(
        &self,
        weights: &[Lanes],
        [divisors, units]: [&Lanes; 2],
        feedback: Option<Feedback>,
        errors: &mut [Lanes],
    ) -> Frames {
        let (mut high, mut low, mut fitting) = ([0.0; LANES], [0.0; LANES], [0.0; LANES]);
        for column in weights {
            for lane in 0..LANES {
                (high[lane], low[lane]) = (max(column[lane], high[lane]), min(column[lane], low[lane]));
            }
        }
        for lane in 0..LANES {
            fitting[lane] = max(high[lane] / self.grid.max, low[lane] / self.grid.min) * divisors[lane];
        }
        let (count, first) = match self.search {
            Search::Floats(rule) => (rule.count, rule.min),
            Search::Multiples(_, rule) => (rule.count * rule.turns, 0.0),
        };
        let (mut best, mut least) = (Frames { scales: [first; LANES], offsets: [0.0; LANES] }, [f32::INFINITY; LANES]);
        let mut frames = best;
        for index in 0..count {
            match self.search {
                Search::Floats(rule) => {
                    for (scale, fitting) in frames.scales.iter_mut().zip(&fitting) {
                        *scale = rule.candidate(*fitting, index);
                    }
                }
                Search::Multiples(_, rule) => {
                    let place = [(index / rule.turns) as f32, (index % rule.turns) as f32];
                    for lane in 0..LANES {
                        [frames.scales[lane], frames.offsets[lane]] =
                            rule.candidate(self.grid, [low[lane], high[lane]], units[lane], place);
                    }
                }
            }
            let (loss, mut is_better) = (
                self.replay_on::<UNEVEN, SHIFTED>(weights, &frames, divisors, feedback, errors, |_, _| ()),
                [0; LANES],
            );
            for lane in 0..LANES {
                is_better[lane] = u32::from(loss[lane] < least[lane]).wrapping_neg();
                least[lane] = min(loss[lane], least[lane]);
            }
            blend(&mut best.scales, &frames.scales, &is_better);
            if SHIFTED {
                blend(&mut best.offsets, &frames.offsets, &is_better);
            }
        }
        best
    }

    /// Rounds a block within the given frames, hands each rounded column to `keep`, and returns the loss.
    #[inline(always)]
    pub fn replay(
        &self,
        weights: &[Lanes],
        frames: &Frames,
        divisors: &Lanes,
        feedback: Option<Feedback>,
        errors: &mut [Lanes],
        keep: impl FnMut(usize, &Lanes),
    ) -> Lanes {
        match (self.is_uneven, self.has_offsets()) {
            (true, _) => self.replay_on::<true, false>(weights, frames, divisors, feedback, errors, keep),
            (_, true) => self.replay_on::<false, true>(weights, frames, divisors, feedback, errors, keep),
            _ => self.replay_on::<false, false>(weights, frames, divisors, feedback, errors, keep),
        }
    }

    #[inline(always)]
    fn replay_on<const UNEVEN: bool, const SHIFTED: bool>(
        &self,
        weights: &[Lanes],
        frames: &Frames,
        divisors: &Lanes,
        feedback: Option<Feedback>,
        errors: &mut [Lanes],
        mut keep: impl FnMut(usize, &Lanes),
    ) -> Lanes {
        let [mut step, mut inverse, mut shift, mut loss] = [[0.0; LANES]; 4];
        for lane in 0..LANES {
            step[lane] = frames.scales[lane] / divisors[lane];
            inverse[lane] = 1.0 / step[lane];
            shift[lane] = frames.offsets[lane] * inverse[lane];
        }
        let (columns, frame) = (weights.iter().enumerate().rev(), [&step, &inverse, &frames.offsets, &shift]);
        let grid = self.grid;
        let Some(feedback) = feedback else {
            for (column, weight) in columns {
                keep(column, &round::<UNEVEN, SHIFTED>(grid, weight, frame, 1.0, &mut loss));
            }
            return loss;
        };
        for (column, weight) in columns {
            let rounded = round::<UNEVEN, SHIFTED>(
                grid,
                &feedback.target(column, weight, errors),
                frame,
                feedback.costs[column],
                &mut loss,
            );
            errors[column] = std::array::from_fn(|lane| weight[lane] - rounded[lane]);
            keep(column, &rounded);
        }
        loss
    }
}
