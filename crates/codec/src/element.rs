//! The values that one weight can take, and their codes.

use crate::ggml::BlockType;
use crate::simd::{max, min};

const EXPONENT_MASK: u32 = 0x7f80_0000;
/// Adding this to a small whole number leaves the number in the low bits of the sum.
const INTEGER_MAGIC: f32 = 8_388_608.0;

/// The type of a stored element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    /// A sign, then 0, 0.5, 1, 1.5, 2, 3, 4 or 6.
    E2m1,
    /// The 8-bit float with no infinity, up to 448.
    E4m3,
    /// −8 to 7, stored plus 8.
    Int4,
    /// −128 to 127, stored plus 128.
    Int8,
    /// The bytes of a GGUF type that [has spans](BlockType::has_spans), in which codes and scales lie together.
    ///
    /// Only whole rows can be decoded, by [`crate::Layout::decode`].
    Spans(BlockType),
}

/// An element type's values as a tiny float: evenly spaced below twice `first_binade`, then doubling in step.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Grid {
    /// The lowest value.
    pub min: f32,
    /// The highest value.
    pub max: f32,
    /// The power of two below which the step no longer shrinks.
    pub first_binade: f32,
    /// Each binade has two to this power of steps.
    pub mantissa_bits: u32,
}

impl Grid {
    /// The whole numbers of a range within ±256.
    pub(crate) const fn of_integers(min: f32, max: f32) -> Self {
        Self { min, max, first_binade: 128.0, mantissa_bits: 7 }
    }

    #[inline(always)]
    fn binade(self, value: f32) -> f32 {
        max(f32::from_bits(value.to_bits() & EXPONENT_MASK), self.first_binade)
    }

    /// The nearest value, with ties to the even code and saturation at both ends.
    #[inline(always)]
    pub fn snap(self, value: f32) -> f32 {
        let value = min(max(value, self.min), self.max);
        // A sum this large has the grid's step as its last place, so the addition itself rounds.
        let (binade, magic) = (self.binade(value), (3 << (22 - self.mantissa_bits)) as f32);
        binade.mul_add(-magic, binade.mul_add(magic, value))
    }
}

impl Element {
    /// Bits in one code.
    pub const fn bits(self) -> usize {
        match self {
            Self::E2m1 | Self::Int4 => 4,
            Self::E4m3 | Self::Int8 | Self::Spans(_) => 8,
        }
    }

    /// Whether codes are whole numbers plus an offset, and not a sign and a magnitude.
    pub const fn is_integer(self) -> bool {
        matches!(self, Self::Int4 | Self::Int8)
    }

    /// The values that this type holds.
    pub const fn grid(self) -> Grid {
        match self {
            Self::E2m1 => Grid { min: -6.0, max: 6.0, first_binade: 1.0, mantissa_bits: 1 },
            Self::E4m3 => Grid { min: -448.0, max: 448.0, first_binade: 0.015625, mantissa_bits: 3 },
            Self::Int4 => Grid { min: -8.0, max: 7.0, first_binade: 8.0, mantissa_bits: 3 },
            Self::Int8 | Self::Spans(_) => Grid { min: -128.0, max: 127.0, first_binade: 128.0, mantissa_bits: 7 },
        }
    }

    /// The code of the nearest value. A negative float that rounds to zero keeps its sign.
    #[inline(always)]
    pub fn encode(self, value: f32) -> u8 {
        let grid = self.grid();
        if self.is_integer() {
            return (grid.snap(value) - grid.min + INTEGER_MAGIC).to_bits() as u8;
        }
        let magnitude = min(value.abs(), grid.max);
        let binade = grid.binade(magnitude);
        let steps = binade.mul_add((1 << (23 - grid.mantissa_bits)) as f32, magnitude).to_bits() & 0xff;
        let binades = (binade.to_bits() - grid.first_binade.to_bits()) >> (23 - grid.mantissa_bits);
        (binades + steps + (u32::from(value < 0.0) << (self.bits() - 1))) as u8
    }

    /// The value of a code.
    #[inline(always)]
    pub fn decode(self, code: u8) -> f32 {
        let (grid, code) = (self.grid(), u32::from(code));
        if self.is_integer() {
            return code as i32 as f32 + grid.min;
        }
        let (sign, magnitude) = (code >> (self.bits() - 1), code & ((1 << (self.bits() - 1)) - 1));
        let as_normal = f32::from_bits((magnitude << (23 - grid.mantissa_bits)) + (grid.first_binade / 2.0).to_bits());
        let value = min(as_normal, as_normal.mul_add(2.0, -grid.first_binade));
        let value = if value > grid.max { f32::NAN } else { value };
        f32::from_bits(value.to_bits() | (sign << 31))
    }
}

/// Runs `$body` once per element type with `$name` as a constant, so that its loops vectorize.
macro_rules! per_element {
    ($element:expr, $name:ident => $body:expr) => {
        per_element!(@each $element, $name, $body, E2m1 E4m3 Int4 Int8)
    };
    (@each $element:expr, $name:ident, $body:expr, $($variant:ident)*) => {
        match $element {
            $(Element::$variant => {
                const $name: Element = Element::$variant;
                $body
            })*
            Element::Spans(kind) => panic!("{kind} has no codes apart from its scales"),
        }
    };
}
pub(crate) use per_element;
