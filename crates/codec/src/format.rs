//! The formats that latentq writes.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Element, Layout, Rounding, Scalar, ScaleRule};

/// A block-scaled weight format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    /// E2M1 elements, an E4M3 scale for every 16, and a divisor for the matrix.
    Nvfp4,
    /// E2M1 elements and a power-of-two scale for every 32.
    Mxfp4,
    /// Symmetric 4-bit integers in groups of 32.
    #[serde(alias = "int4")]
    Int4G32,
    /// Symmetric 4-bit integers in groups of 64.
    Int4G64,
    /// Symmetric 4-bit integers in groups of 128.
    Int4G128,
    /// Symmetric 8-bit integers in groups of 32.
    Int8,
    /// E4M3 elements and a scale for each row.
    Fp8,
}

/// The largest block scale that a matrix's largest weight needs. The rest of E4M3's range is for the search.
const SCALE_HEADROOM: f32 = 256.0;
/// Keeps products of a scale and an element, and their reciprocals, normal in `f32`.
const LEAST_SCALE: f32 = 1.0 / (1u128 << 100) as f32;

impl Format {
    /// Every format.
    pub const ALL: [Self; 7] =
        [Self::Nvfp4, Self::Mxfp4, Self::Int4G32, Self::Int4G64, Self::Int4G128, Self::Int8, Self::Fp8];

    /// The name in options, recipes and reports.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Nvfp4 => "nvfp4",
            Self::Mxfp4 => "mxfp4",
            Self::Int4G32 => "int4-g32",
            Self::Int4G64 => "int4-g64",
            Self::Int4G128 => "int4-g128",
            Self::Int8 => "int8",
            Self::Fp8 => "fp8",
        }
    }

    /// The type of its elements.
    pub const fn element(self) -> Element {
        match self {
            Self::Nvfp4 | Self::Mxfp4 => Element::E2m1,
            Self::Int4G32 | Self::Int4G64 | Self::Int4G128 => Element::Int4,
            Self::Int8 => Element::Int8,
            Self::Fp8 => Element::E4m3,
        }
    }

    /// How many weights of a row are rounded together. It must divide the row's length.
    pub const fn block(self) -> usize {
        match self {
            Self::Nvfp4 | Self::Fp8 => 16,
            Self::Mxfp4 | Self::Int4G32 | Self::Int8 => 32,
            Self::Int4G64 => 64,
            Self::Int4G128 => 128,
        }
    }

    /// How rows of `columns` weights are stored in a model whose own type is `model`.
    pub const fn layout(self, columns: usize, model: Scalar) -> Layout {
        let (scale, block) = match self {
            Self::Nvfp4 => (Scalar::E4m3, self.block()),
            Self::Mxfp4 => (Scalar::E8m0, self.block()),
            Self::Fp8 => (model, columns),
            _ => (model, self.block()),
        };
        Layout { element: self.element(), scale, block, columns }
    }

    /// The format that has this layout, if one has.
    pub fn of_layout(layout: Layout) -> Option<Self> {
        Self::ALL.into_iter().find(|format| format.layout(layout.columns, layout.scale) == layout)
    }

    /// The grid, and the scales to try, in a model whose own type is `model`.
    pub fn rounding(self, model: Scalar) -> Rounding {
        // Eight significant bits suit every model type, as long as they stay above F16's last place.
        let (min, max) =
            if model == Scalar::F16 { (1.0 / 131_072.0, 32_768.0) } else { (LEAST_SCALE, 1.0 / LEAST_SCALE) };
        let rule =
            |mantissa_bits, min, max, first, stride, count| ScaleRule { mantissa_bits, min, max, first, stride, count };
        let scales = match self {
            // Marlin flushes subnormal E4M3 scales to zero.
            Self::Nvfp4 => rule(3, Element::E4m3.grid().first_binade, 448.0, -2, 1, 10),
            Self::Mxfp4 => rule(0, LEAST_SCALE, 1.0 / LEAST_SCALE, 0, 1, 2),
            Self::Int4G32 | Self::Int4G64 | Self::Int4G128 => rule(7, min, max, -50, 4, 18),
            Self::Int8 => rule(7, min, max, 0, 1, 3),
            Self::Fp8 => rule(0, 1.0, 1.0, 0, 1, 1),
        };
        Rounding { grid: self.element().grid(), scales, block: self.block() as u32 }
    }

    /// Whether [`Format::divisors`] depend on the weights.
    pub const fn has_divisors(self) -> bool {
        matches!(self, Self::Nvfp4 | Self::Fp8)
    }

    /// NVFP4's global scale for activations up to `amax`, with room for larger ones than calibration saw.
    pub fn activation_divisor(amax: f32) -> f32 {
        Self::Nvfp4.divisors(&[amax], Scalar::F32)[0]
    }

    /// The divisor of each row of one matrix or fused group, from each row's largest magnitude.
    pub fn divisors(self, row_amax: &[f32], model: Scalar) -> Vec<f32> {
        match self {
            Self::Nvfp4 => {
                let amax = crate::simd::amax(row_amax);
                vec![if amax < LEAST_SCALE { 1.0 } else { 6.0 * SCALE_HEADROOM / amax }; row_amax.len()]
            }
            // A power of two costs a float grid nothing, and its reciprocal is exact in every model type.
            Self::Fp8 => {
                let least = if model == Scalar::F16 { 1.0 / 16_777_216.0 } else { LEAST_SCALE };
                let scale =
                    |amax: f32| f32::from_bits((2.0 * amax / SCALE_HEADROOM).to_bits() & 0x7f80_0000).max(least);
                row_amax.iter().map(|&amax| scale(amax).recip()).collect()
            }
            _ => vec![1.0; row_amax.len()],
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Format {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let wanted = if name.eq_ignore_ascii_case("int4") { Self::Int4G32.name() } else { name };
        let known = Self::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(wanted));
        known.ok_or_else(|| format!("unknown format `{name}`; use one of {}", Self::ALL.map(Self::name).join(", ")))
    }
}
