//! The tensor types of GGUF files: each block holds its scales and then its codes, and a byte pairs a group's halves.

mod spans;

use std::borrow::Cow;
use std::fmt;

use half::f16;

use crate::simd::vectorized;
use crate::{Element, Format, Layout, Packed, Scalar, Stored};

/// A ggml tensor type. Its value is its number in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(non_camel_case_types, reason = "these are ggml's names")]
pub enum BlockType {
    /// Plain single precision.
    F32 = 0,
    /// Plain half precision.
    F16 = 1,
    /// An F16 scale and 32 integers of 4 bits, stored plus 8.
    Q4_0 = 2,
    /// An F16 scale and 32 integers of 8 bits, in two's complement.
    Q8_0 = 8,
    /// Eight blocks of 32 unsigned integers of 4 bits, each with a scale and an offset of 6 bits under two F16 units.
    Q4_K = 12,
    /// Sixteen blocks of 16 integers of 6 bits, each with a scale of 8 bits under an F16 unit.
    Q6_K = 14,
    /// An F16 scale and 32 codes of [`crate::UNEVEN_LEVELS`].
    Iq4_Nl = 20,
    /// Eight blocks of 32 such codes, each with a scale of 6 bits under an F16 unit.
    Iq4_Xs = 23,
    /// Plain BF16.
    Bf16 = 30,
    /// An E8M0 scale and 32 E2M1 elements.
    Mxfp4 = 39,
    /// Four unsigned E4M3 scales and 16 E2M1 elements for each. The global scale is a tensor of its own.
    Nvfp4 = 40,
}

/// From neighbours sharing a byte to element `j` sharing one with element `j + BYTES`.
#[inline(always)]
fn pair_halves<const BYTES: usize>(codes: &[u8], out: &mut [u8]) {
    for (codes, out) in codes.as_chunks::<BYTES>().0.iter().zip(out.as_chunks_mut::<BYTES>().0) {
        for at in 0..BYTES / 2 {
            let (first, second) = (codes[at], codes[at + BYTES / 2]);
            (out[2 * at], out[2 * at + 1]) = (first & 15 | second << 4, first >> 4 | second & 0xf0);
        }
    }
}

/// The inverse of [`pair_halves`].
#[inline(always)]
fn pair_neighbours<const BYTES: usize>(codes: &[u8], out: &mut [u8]) {
    for (codes, out) in codes.as_chunks::<BYTES>().0.iter().zip(out.as_chunks_mut::<BYTES>().0) {
        for at in 0..BYTES / 2 {
            let (even, odd) = (codes[2 * at], codes[2 * at + 1]);
            (out[at], out[at + BYTES / 2]) = (even & 15 | odd << 4, even >> 4 | odd & 0xf0);
        }
    }
}

/// Between offset binary and two's complement, either way.
#[inline(always)]
pub fn flip_signs(codes: &[u8], out: &mut [u8]) {
    out.iter_mut().zip(codes).for_each(|(out, code)| *out = code ^ 0x80);
}

/// Blocks of `SCALES` bytes of scales and `CODES` of codes.
fn join<const SCALES: usize, const CODES: usize>(
    scales: &[u8],
    codes: &[u8],
    recode: impl Fn(&[u8], &mut [u8]),
) -> Vec<u8> {
    let mut blocks = vec![0; scales.len() + codes.len()];
    let parts = scales.as_chunks::<SCALES>().0.iter().zip(codes.as_chunks::<CODES>().0);
    vectorized(
        #[inline(always)]
        || {
            for (block, (scales, codes)) in blocks.chunks_exact_mut(SCALES + CODES).zip(parts) {
                block[..SCALES].copy_from_slice(scales);
                recode(codes, &mut block[SCALES..]);
            }
        },
    );
    blocks
}

/// The scales and the codes of such blocks.
fn separate<const SCALES: usize, const CODES: usize>(blocks: &[u8], recode: impl Fn(&[u8], &mut [u8])) -> [Vec<u8>; 2] {
    let count = blocks.len() / (SCALES + CODES);
    let (mut scales, mut codes) = (vec![0; count * SCALES], vec![0; count * CODES]);
    let parts = scales.as_chunks_mut::<SCALES>().0.iter_mut().zip(codes.as_chunks_mut::<CODES>().0);
    for (block, (scales, codes)) in blocks.chunks_exact(SCALES + CODES).zip(parts) {
        scales.copy_from_slice(&block[..SCALES]);
        recode(&block[SCALES..], codes);
    }
    [scales, codes]
}

impl BlockType {
    /// Every type.
    pub const ALL: [Self; 11] = [
        Self::F32,
        Self::F16,
        Self::Q4_0,
        Self::Q8_0,
        Self::Q4_K,
        Self::Q6_K,
        Self::Iq4_Nl,
        Self::Iq4_Xs,
        Self::Bf16,
        Self::Mxfp4,
        Self::Nvfp4,
    ];

    /// Weights in a block, and its bytes.
    pub const fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::Bf16 => (1, 2),
            Self::Q4_0 | Self::Iq4_Nl => (32, 18),
            Self::Q4_K => (256, 144),
            Self::Q6_K => (256, 210),
            Self::Iq4_Xs => (256, 136),
            Self::Q8_0 => (32, 34),
            Self::Mxfp4 => (32, 17),
            Self::Nvfp4 => (64, 36),
        }
    }

    /// The bytes of this many weights, which are whole blocks.
    pub const fn bytes(self, weights: usize) -> usize {
        weights / self.block().0 * self.block().1
    }

    /// The type of its weights, unless it is quantized.
    pub const fn scalar(self) -> Option<Scalar> {
        match self {
            Self::F32 => Some(Scalar::F32),
            Self::F16 => Some(Scalar::F16),
            Self::Bf16 => Some(Scalar::Bf16),
            _ => None,
        }
    }

    /// How its codes and scales lie once they are apart, unless it is plain or [has spans](Self::has_spans).
    pub const fn layout(self, columns: usize) -> Option<Layout> {
        let (element, scale, block) = match self {
            Self::Q4_0 => (Element::Int4, Scalar::F16, 32),
            Self::Q8_0 => (Element::Int8, Scalar::F16, 32),
            Self::Mxfp4 => (Element::E2m1, Scalar::E8m0, 32),
            Self::Nvfp4 => (Element::E2m1, Scalar::E4m3, 16),
            _ => return None,
        };
        Some(Layout { element, scale, block, columns })
    }

    /// The type of plain weights.
    pub fn of_scalar(scalar: Scalar) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.scalar() == Some(scalar))
    }

    /// The type that stores a format.
    pub fn of_format(format: Format) -> Option<Self> {
        match format {
            Format::Nvfp4 => Some(Self::Nvfp4),
            Format::Mxfp4 => Some(Self::Mxfp4),
            Format::Q4_0 => Some(Self::Q4_0),
            Format::Q8_0 => Some(Self::Q8_0),
            Format::Q4K => Some(Self::Q4_K),
            Format::Q6K => Some(Self::Q6_K),
            Format::Iq4Nl => Some(Self::Iq4_Nl),
            Format::Iq4Xs => Some(Self::Iq4_Xs),
            _ => None,
        }
    }

    /// The type that takes a layout's codes as they are. Rows must also be whole blocks of it.
    pub fn of_layout(layout: Layout) -> Option<Self> {
        Self::ALL.into_iter().find(|known| match known.layout(layout.columns) {
            Some(own) if own.element.is_integer() => {
                own.element == layout.element && layout.block.is_multiple_of(own.block)
            }
            own => own == Some(layout) || layout.element == Element::Spans(*known),
        })
    }

    /// The blocks of weights that have this type's scalar or codes, and whether they surely keep every value.
    ///
    /// Only scales can change: integers' go to F16, and NVFP4's lose their sign.
    pub fn pack(self, stored: Stored<'_>) -> (Cow<'_, [u8]>, bool) {
        let (layout, codes, scales) = match stored {
            Stored::Plain(scalar, bytes) => {
                assert_eq!(self.scalar(), Some(scalar));
                return (bytes.into(), true);
            }
            Stored::Packed { layout: Layout { element: Element::Spans(kind), .. }, codes, .. } => {
                assert_eq!(self, kind);
                return (codes.into(), true);
            }
            Stored::Packed { layout, codes, scales, .. } => (layout, codes, scales),
        };
        assert_eq!(Self::of_layout(layout), Some(self));
        let (blocks, is_exact) = match self {
            Self::Mxfp4 => (join::<1, 16>(scales, codes, pair_halves::<16>), true),
            Self::Nvfp4 => {
                let unsigned: Vec<_> = scales.iter().map(|scale| scale & 0x7f).collect();
                (join::<4, 32>(&unsigned, codes, pair_halves::<8>), unsigned == scales)
            }
            _ => {
                let (halves, is_exact) = half_scales(&layout.scale.to_vec(scales), layout.block / 32);
                match self {
                    Self::Q4_0 => (join::<2, 16>(&halves, codes, pair_halves::<16>), is_exact),
                    _ => (join::<2, 32>(&halves, codes, flip_signs), is_exact),
                }
            }
        };
        (blocks.into(), is_exact)
    }

    /// Rows of `columns` weights from the blocks of a quantized type.
    pub fn unpack(self, blocks: &[u8], columns: usize, divisor: Option<f32>) -> Packed {
        if self.has_spans() {
            return Packed::of_spans(self, blocks.to_vec(), columns);
        }
        let layout = self.layout(columns).expect("a quantized type");
        let [scales, codes] = match self {
            Self::Mxfp4 => separate::<1, 16>(blocks, pair_neighbours::<16>),
            Self::Nvfp4 => separate::<4, 32>(blocks, pair_neighbours::<8>),
            Self::Q4_0 => separate::<2, 16>(blocks, pair_neighbours::<16>),
            _ => separate::<2, 32>(blocks, flip_signs),
        };
        Packed { layout, codes, scales, divisor }
    }
}

/// Each scale as F16, `repeats` times over, and whether none was rounded.
fn half_scales(scales: &[f32], repeats: usize) -> (Vec<u8>, bool) {
    use half::slice::HalfFloatSliceExt;
    let mut halves = vec![f16::ZERO; scales.len()];
    halves.convert_from_f32_slice(scales);
    let is_exact = halves.to_f32_vec() == scales;
    if repeats > 1 {
        halves = halves.into_iter().flat_map(|half| std::iter::repeat_n(half, repeats)).collect();
    }
    (bytemuck::cast_slice(&halves).to_vec(), is_exact)
}

impl fmt::Display for BlockType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}
