//! Plain number types, as weights and scales are stored.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::Element;
use crate::simd::vectorized;

/// A little-endian floating-point type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `F32`.
    Bf16,
    /// See [`Element::E4m3`].
    E4m3,
    /// A power of two: the byte minus 127 is the exponent, and 255 is NaN.
    E8m0,
}

/// Stored bytes may be unaligned, so values are read through byte arrays.
#[inline(always)]
fn convert<const SIZE: usize>(bytes: &[u8], values: &mut [f32], read: impl Fn([u8; SIZE]) -> f32) {
    for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = read(*bytes);
    }
}

#[inline(always)]
fn any<const SIZE: usize>(bytes: &[u8], test: impl Fn([u8; SIZE]) -> bool) -> bool {
    bytes.as_chunks().0.iter().fold(false, |found, bytes| found | test(*bytes))
}

impl Scalar {
    /// Bytes in one value.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::E4m3 | Self::E8m0 => 1,
        }
    }

    /// Fills `values` from as many stored ones.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), values.len() * self.size());
        vectorized(
            #[inline(always)]
            || match self {
                Self::F32 => convert(bytes, values, f32::from_le_bytes),
                Self::Bf16 => convert(bytes, values, |b| f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16)),
                Self::F16 => match bytemuck::try_cast_slice::<u8, f16>(bytes) {
                    Ok(halves) => halves.convert_to_f32_slice(values),
                    Err(_) => convert(bytes, values, |b| f16::from_le_bytes(b).to_f32()),
                },
                Self::E4m3 => convert(bytes, values, |[code]| Element::E4m3.decode(code)),
                Self::E8m0 => convert(bytes, values, |[code]| match code {
                    0 => f32::MIN_POSITIVE / 2.0,
                    255 => f32::NAN,
                    _ => f32::from_bits(u32::from(code) << 23),
                }),
            },
        );
    }

    /// All of the stored values.
    pub fn to_vec(self, bytes: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; bytes.len() / self.size()];
        self.decode(bytes, &mut values);
        values
    }

    /// Stores `values`, rounded to nearest. `E8m0` takes positive powers of two.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        let values = values.iter().copied();
        vectorized(
            #[inline(always)]
            || match self {
                Self::F32 => values.flat_map(f32::to_le_bytes).collect(),
                Self::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
                Self::Bf16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
                Self::E4m3 => values.map(|value| Element::E4m3.encode(value)).collect(),
                Self::E8m0 => values.map(|value| (value.to_bits() >> 23) as u8).collect(),
            },
        )
    }

    /// The index of the first NaN or infinity among stored values.
    pub fn first_non_finite(self, bytes: &[u8]) -> Option<usize> {
        const RUN: usize = 1 << 14;
        let run = bytes.chunks(RUN * self.size()).position(|run| self.has_non_finite(run))?;
        let within = bytes[run * RUN * self.size()..].chunks(self.size()).position(|one| self.has_non_finite(one))?;
        Some(run * RUN + within)
    }

    fn has_non_finite(self, bytes: &[u8]) -> bool {
        vectorized(
            #[inline(always)]
            || match self {
                Self::F32 => any(bytes, |b| !u32::from_le_bytes(b) & 0x7f80_0000 == 0),
                Self::Bf16 => any(bytes, |b| !u16::from_le_bytes(b) & 0x7f80 == 0),
                Self::F16 => any(bytes, |b| !u16::from_le_bytes(b) & 0x7c00 == 0),
                Self::E4m3 => any(bytes, |[code]| code & 0x7f == 0x7f),
                Self::E8m0 => any(bytes, |[code]| code == 0xff),
            },
        )
    }
}
