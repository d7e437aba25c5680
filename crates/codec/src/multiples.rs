//! The scales of GGUF's formats: whole multiples of a unit, which a span of blocks shares.

use half::f16;

use crate::Grid;
use crate::simd::{max, min};

/// An offset's unit over a scale's. Offsets then reach as far as half of the levels under the greatest scale.
pub const OFFSET_UNIT: f32 = 8.0;
const LEAST_HALF: f32 = 1.0 / 16_777_216.0;

/// How a span's unit follows from its largest magnitude. It is fixed before rounding, so blocks go in any order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UnitRule {
    /// The weights that share a unit.
    pub span: usize,
    /// Their largest magnitude over it.
    pub reach: f32,
    /// Whether it is rounded down to a power of two, so that its multiples are F16 numbers too.
    pub is_power: bool,
}

impl UnitRule {
    /// The unit, which is a positive F16 number unless the weights are too large for one.
    pub fn unit(self, amax: f32) -> f32 {
        let ideal = (amax / self.reach).max(LEAST_HALF);
        if self.is_power { f32::from_bits(ideal.to_bits() & 0x7f80_0000) } else { f16::from_f32(ideal).to_f32() }
    }
}

/// The multiples to try for a block: neighbours of the one that just fits, each in several turns.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct MultipleRule {
    /// The greatest multiple, of a scale's unit or of an offset's.
    pub most: f32,
    /// The distance between candidates as a share of the fitting multiple. It is at least one.
    pub stride: f32,
    /// How many candidates lie above the fitting multiple.
    pub above: f32,
    /// How many there are.
    pub count: i32,
    /// How many neighbouring offsets each is tried with. Without offsets, a second turn has the other sign.
    pub turns: i32,
    /// One if blocks have an offset, and else zero.
    pub has_offsets: i32,
}

impl MultipleRule {
    /// A scale and an offset for weights from `low` to `high`, which lie on either side of zero.
    #[inline(always)]
    pub(crate) fn candidate(self, grid: Grid, [low, high]: [f32; 2], unit: f32, [index, turn]: [f32; 2]) -> [f32; 2] {
        let has_offsets = self.has_offsets != 0;
        let sign = if has_offsets { 1.0 } else { 1.0 - 2.0 * turn };
        let (up, down) = (max(sign * high, sign * low), min(sign * high, sign * low));
        let fitting = if has_offsets { (up - down) / grid.max } else { max(up / grid.max, down / grid.min) } / unit;
        let stride = max((fitting * self.stride).round_ties_even(), 1.0);
        let top = min(fitting.round_ties_even() + self.above * stride, self.most);
        let scale = max(top - index * stride, 0.0) * unit;
        let centred = (grid.max * scale - high - low) / (2.0 * OFFSET_UNIT * unit);
        let multiple = min(max((centred + turn - (self.turns - 1) as f32 / 2.0).round_ties_even(), 0.0), self.most);
        [sign * scale, if has_offsets { multiple * OFFSET_UNIT * unit } else { 0.0 }]
    }
}
