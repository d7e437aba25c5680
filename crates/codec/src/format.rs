//! The formats that latentq writes.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Element, Grid, Layout, MultipleRule, Rounding, Scalar, ScaleRule, Search, UnitRule};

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
    /// GGUF: sixteen uneven levels, and a 6-bit scale for every 32 under an F16 unit for every 256.
    #[serde(rename = "iq4_xs")]
    Iq4Xs,
    /// GGUF: the same levels, and an F16 scale for every 32.
    #[serde(rename = "iq4_nl")]
    Iq4Nl,
    /// GGUF: symmetric 4-bit integers, and an F16 scale for every 32.
    #[serde(rename = "q4_0")]
    Q4_0,
    /// GGUF: 4-bit integers, and a 6-bit scale and offset for every 32 under F16 units for every 256.
    #[serde(rename = "q4_k")]
    Q4K,
    /// GGUF: 6-bit integers, and an 8-bit scale for every 16 under an F16 unit for every 256.
    #[serde(rename = "q6_k")]
    Q6K,
    /// GGUF: symmetric 8-bit integers, and an F16 scale for every 32.
    #[serde(rename = "q8_0")]
    Q8_0,
}

/// The largest block scale that a matrix's largest weight needs. The rest of E4M3's range is for the search.
const SCALE_HEADROOM: f32 = 256.0;
/// Keeps products of a scale and an element, and their reciprocals, normal in `f32`.
const LEAST_SCALE: f32 = 1.0 / (1u128 << 100) as f32;

impl Format {
    /// Every format of a packed folder.
    pub const ALL: [Self; 7] =
        [Self::Nvfp4, Self::Mxfp4, Self::Int4G32, Self::Int4G64, Self::Int4G128, Self::Int8, Self::Fp8];

    /// The formats that only GGUF files have.
    pub const GGUF: [Self; 6] = [Self::Iq4Xs, Self::Iq4Nl, Self::Q4_0, Self::Q4K, Self::Q6K, Self::Q8_0];

    /// The formats of folders, and then those of GGUF files.
    pub fn every() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().chain(Self::GGUF)
    }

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
            Self::Iq4Xs => "iq4_xs",
            Self::Iq4Nl => "iq4_nl",
            Self::Q4_0 => "q4_0",
            Self::Q4K => "q4_k",
            Self::Q6K => "q6_k",
            Self::Q8_0 => "q8_0",
        }
    }

    /// The type of its elements. Those of spans pass through `Int8`, which holds all of their levels.
    pub const fn element(self) -> Element {
        match self {
            Self::Nvfp4 | Self::Mxfp4 => Element::E2m1,
            Self::Int4G32 | Self::Int4G64 | Self::Int4G128 | Self::Q4_0 => Element::Int4,
            Self::Int8 | Self::Q8_0 | Self::Iq4Xs | Self::Iq4Nl | Self::Q4K | Self::Q6K => Element::Int8,
            Self::Fp8 => Element::E4m3,
        }
    }

    /// The bits of a stored code.
    pub const fn bits(self) -> usize {
        match self {
            Self::Iq4Xs | Self::Iq4Nl | Self::Q4K => 4,
            Self::Q6K => 6,
            _ => self.element().bits(),
        }
    }

    /// How many weights of a row are rounded together.
    pub const fn block(self) -> usize {
        match self {
            Self::Nvfp4 | Self::Fp8 | Self::Q6K => 16,
            Self::Mxfp4 | Self::Int4G32 | Self::Int8 => 32,
            Self::Iq4Xs | Self::Iq4Nl | Self::Q4_0 | Self::Q4K | Self::Q8_0 => 32,
            Self::Int4G64 => 64,
            Self::Int4G128 => 128,
        }
    }

    /// What must divide the length of a row.
    pub const fn span(self) -> usize {
        if self.fallback().is_some() { 256 } else { self.block() }
    }

    /// What takes its place where spans of 256 do not fit: the nearest format with spans of 32.
    pub const fn fallback(self) -> Option<Self> {
        match self {
            Self::Iq4Xs | Self::Q4K => Some(Self::Iq4Nl),
            Self::Q6K => Some(Self::Q8_0),
            _ => None,
        }
    }

    /// Itself or else its fallback, if one of them fits rows of `columns` weights.
    pub fn for_rows(self, columns: usize) -> Option<Self> {
        [self].into_iter().chain(self.fallback()).find(|format| columns.is_multiple_of(format.span()))
    }

    /// What it is called in a GGUF file, where integers have F16 scales.
    pub const fn in_gguf(self) -> Self {
        match self {
            Self::Int4G32 => Self::Q4_0,
            Self::Int8 => Self::Q8_0,
            _ => self,
        }
    }

    /// How rows of `columns` weights are packed in a model whose own type is `model`. Spans are not packed so.
    pub const fn layout(self, columns: usize, model: Scalar) -> Layout {
        let (scale, block) = match self {
            Self::Nvfp4 => (Scalar::E4m3, self.block()),
            Self::Mxfp4 => (Scalar::E8m0, self.block()),
            Self::Fp8 => (model, columns),
            Self::Q4_0 | Self::Q8_0 => (Scalar::F16, self.block()),
            _ => (model, self.block()),
        };
        Layout { element: self.element(), scale, block, columns }
    }

    /// The format of a folder that has this layout, if one has.
    pub fn of_layout(layout: Layout) -> Option<Self> {
        Self::ALL.into_iter().find(|format| format.layout(layout.columns, layout.scale) == layout)
    }

    /// The grid, and the scales to try, in a model whose own type is `model`.
    pub fn rounding(self, model: Scalar) -> Rounding {
        // Eight significant bits suit every model type, as long as they stay above F16's last place.
        let (min, max) =
            if model == Scalar::F16 { (1.0 / 131_072.0, 32_768.0) } else { (LEAST_SCALE, 1.0 / LEAST_SCALE) };
        let rule = |mantissa_bits, min, max, first, stride, count| {
            Search::Floats(ScaleRule { mantissa_bits, min, max, first, stride, count })
        };
        let multiples = |most, reach, stride, above, count, turns| {
            let units = UnitRule { span: self.span(), reach, is_power: self.span() == self.block() };
            Search::Multiples(
                units,
                MultipleRule { most, stride, above, count, turns, has_offsets: (self == Self::Q4K).into() },
            )
        };
        let search = match self {
            // Marlin flushes subnormal E4M3 scales to zero.
            Self::Nvfp4 => rule(3, Element::E4m3.grid().first_binade, 448.0, -2, 1, 10),
            Self::Mxfp4 => rule(0, LEAST_SCALE, 1.0 / LEAST_SCALE, 0, 1, 2),
            Self::Int4G32 | Self::Int4G64 | Self::Int4G128 => rule(7, min, max, -50, 4, 18),
            Self::Int8 => rule(7, min, max, 0, 1, 3),
            Self::Fp8 => rule(0, 1.0, 1.0, 0, 1, 1),
            // A span's widest block just fits a little below the greatest multiple, which leaves the search room.
            Self::Iq4Xs => multiples(31.0, 127.0 * 28.0, 0.0, 3.0, 7, 2),
            Self::Q4K => multiples(63.0, 7.5 * 64.0, 0.0, 3.0, 9, 5),
            Self::Q6K => multiples(127.0, 32.0 * 115.0, 0.01, 4.0, 6, 2),
            // F16 holds every multiple of a power of two up to 2048.
            Self::Iq4Nl => multiples(2048.0, 127.0 * 128.0, 0.02, 4.0, 10, 2),
            Self::Q4_0 => multiples(2048.0, 8.0 * 128.0, 0.02, 3.0, 9, 2),
            Self::Q8_0 => multiples(2048.0, 127.0 * 128.0, 0.0, 2.0, 3, 1),
        };
        let grid = match self {
            Self::Iq4Xs | Self::Iq4Nl => Grid::of_integers(-127.0, 113.0),
            Self::Q4K => Grid::of_integers(0.0, 15.0),
            Self::Q6K => Grid::of_integers(-32.0, 31.0),
            // ggml's own encoder never writes −128, and some of its kernels negate codes.
            Self::Q8_0 => Grid::of_integers(-127.0, 127.0),
            _ => self.element().grid(),
        };
        Rounding { grid, is_uneven: matches!(self, Self::Iq4Xs | Self::Iq4Nl), search, block: self.block() as u32 }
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
        let known = Self::every().find(|format| format.name().eq_ignore_ascii_case(wanted));
        known.ok_or_else(|| {
            format!("unknown format `{name}`; use one of {}", Vec::from_iter(Self::every().map(Self::name)).join(", "))
        })
    }
}
