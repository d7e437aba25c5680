//! The types whose codes are not kept apart from their scales. A span is one of their blocks: smaller ones and the unit they share.
//!
//! `formats/README.md` gives their bytes.

use std::array::from_fn;

use half::f16;

use super::BlockType;
use crate::Scaling;
use crate::levels::{UNEVEN_CODES, UNEVEN_LEVELS};
use crate::multiples::OFFSET_UNIT;
use crate::simd::vectorized;

/// Where IQ4_XS's and Q4_K's codes start.
const IQ4_XS_CODES: usize = 8;
const Q4_K_CODES: usize = 16;
/// Where Q6_K's upper bits, its multiples and its unit start.
const Q6_K_UPPER: usize = 128;
const Q6_K_MULTIPLES: usize = 192;
const Q6_K_UNIT: usize = 208;

#[inline(always)]
fn read_half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32_const()
}

fn write_half(value: f32, out: &mut [u8]) {
    out[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
}

#[inline(always)]
fn decode_uneven(scale: f32, codes: &[u8; 16], values: &mut [f32; 32]) {
    for (at, code) in codes.iter().enumerate() {
        values[at] = f32::from(UNEVEN_LEVELS[usize::from(code & 15)]) * scale;
        values[at + 16] = f32::from(UNEVEN_LEVELS[usize::from(code >> 4)]) * scale;
    }
}

fn encode_uneven(integers: &[u8], out: &mut [u8]) {
    for (integers, out) in integers.as_chunks::<32>().0.iter().zip(out.as_chunks_mut::<16>().0) {
        *out =
            from_fn(|at| UNEVEN_CODES[usize::from(integers[at])] | UNEVEN_CODES[usize::from(integers[at + 16])] << 4);
    }
}

#[inline(always)]
fn decode_iq4_xs(span: &[u8], values: &mut [f32]) {
    let (unit, upper) = (read_half(span), u16::from_le_bytes([span[2], span[3]]));
    for (block, (codes, values)) in span[IQ4_XS_CODES..].as_chunks().0.iter().zip(values.as_chunks_mut().0).enumerate()
    {
        let multiple = span[4 + block / 2] >> (block % 2 * 4) & 15 | ((upper >> (2 * block) & 3) as u8) << 4;
        decode_uneven(unit * (f32::from(multiple) - 32.0), codes, values);
    }
}

fn encode_iq4_xs(unit: f32, scales: &[f32], integers: &[u8], span: &mut [u8]) {
    write_half(unit, span);
    for (block, scale) in scales.iter().enumerate() {
        let multiple = (scale / unit + 32.0) as u8;
        span[2 + block / 4] |= multiple >> 4 << (block % 4 * 2);
        span[4 + block / 2] |= (multiple & 15) << (block % 2 * 4);
    }
    encode_uneven(integers, &mut span[IQ4_XS_CODES..]);
}

#[inline(always)]
fn decode_q4_k(span: &[u8], values: &mut [f32]) {
    let (units, multiples) = ([read_half(span), read_half(&span[2..])], &span[4..Q4_K_CODES]);
    for (block, values) in values.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let [scale, offset] = from_fn(|side| {
            let first = multiples[4 * side + block % 4];
            let multiple =
                if block < 4 { first & 63 } else { multiples[4 + block] >> (4 * side) & 15 | first >> 6 << 4 };
            units[side] * f32::from(multiple)
        });
        let codes = &span[Q4_K_CODES + block / 2 * 32..][..32];
        for at in 0..32 {
            values[at] = f32::from(codes[at] >> (block % 2 * 4) & 15).mul_add(scale, -offset);
        }
    }
}

fn encode_q4_k(unit: f32, [scales, offsets]: [&[f32]; 2], integers: &[u8], span: &mut [u8]) {
    for (side, (unit, values)) in [(unit, scales), (unit * OFFSET_UNIT, offsets)].into_iter().enumerate() {
        write_half(unit, &mut span[2 * side..]);
        for block in 0..4 {
            let [early, late] = [block, block + 4].map(|block| (values[block] / unit) as u8);
            span[4 + 4 * side + block] = early | late >> 4 << 6;
            span[12 + block] |= (late & 15) << (4 * side);
        }
    }
    for (integers, out) in integers.as_chunks::<64>().0.iter().zip(span[Q4_K_CODES..].as_chunks_mut::<32>().0) {
        *out = from_fn(|at| integers[at] & 15 | integers[at + 32] << 4);
    }
}

/// For a run of 32 of Q6_K's weights: where their lower four and their upper two bits start, and the shift of each.
#[inline(always)]
fn q6_k_places(run: usize) -> [(usize, usize); 2] {
    let (half, quarter) = (run / 4, run % 4);
    [(64 * half + 32 * (quarter % 2), quarter / 2 * 4), (Q6_K_UPPER + 32 * half, 2 * quarter)]
}

#[inline(always)]
fn decode_q6_k(span: &[u8], values: &mut [f32]) {
    let unit = read_half(&span[Q6_K_UNIT..]);
    for (block, values) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let scale = unit * f32::from(span[Q6_K_MULTIPLES + block] as i8);
        let [(lower, lower_shift), (upper, upper_shift)] = q6_k_places(block / 2);
        let (lower, upper) = (&span[lower + block % 2 * 16..][..16], &span[upper + block % 2 * 16..][..16]);
        for at in 0..16 {
            values[at] =
                (f32::from(lower[at] >> lower_shift & 15 | (upper[at] >> upper_shift & 3) << 4) - 32.0) * scale;
        }
    }
}

fn encode_q6_k(unit: f32, scales: &[f32], integers: &[u8], span: &mut [u8]) {
    write_half(unit, &mut span[Q6_K_UNIT..]);
    span[Q6_K_MULTIPLES..].iter_mut().zip(scales).for_each(|(out, scale)| *out = (scale / unit) as i8 as u8);
    for (run, integers) in integers.as_chunks::<32>().0.iter().enumerate() {
        let codes = integers.map(|integer| integer.wrapping_sub(128 - 32) & 63);
        for ((start, shift), bits) in
            q6_k_places(run).into_iter().zip([codes.map(|code| code & 15), codes.map(|code| code >> 4)])
        {
            span[start..].iter_mut().zip(bits).for_each(|(out, bits)| *out |= bits << shift);
        }
    }
}

impl BlockType {
    /// Whether its weights are held as [`crate::Element::Spans`].
    pub const fn has_spans(self) -> bool {
        matches!(self, Self::Q4_K | Self::Q6_K | Self::Iq4_Nl | Self::Iq4_Xs)
    }

    pub(crate) fn decode_spans(self, bytes: &[u8], values: &mut [f32]) {
        let (weights, size) = self.block();
        assert!(self.has_spans() && bytes.len() * weights == values.len() * size);
        vectorized(
            #[inline(always)]
            || {
                for (span, values) in bytes.chunks_exact(size).zip(values.chunks_exact_mut(weights)) {
                    match self {
                        Self::Q4_K => decode_q4_k(span, values),
                        Self::Q6_K => decode_q6_k(span, values),
                        Self::Iq4_Xs => decode_iq4_xs(span, values),
                        _ => decode_uneven(
                            read_half(span),
                            &span[2..].as_chunks().0[0],
                            &mut values.as_chunks_mut().0[0],
                        ),
                    }
                }
            },
        );
    }

    /// `integers` are each weight's level, as a code of [`crate::Element::Int8`].
    pub(crate) fn encode_spans(self, integers: &[u8], scaling: Scaling) -> Vec<u8> {
        let ((weights, size), blocks) = (self.block(), scaling.scales.len() / scaling.units.len());
        let mut bytes = vec![0; self.bytes(integers.len())];
        for (at, (span, integers)) in bytes.chunks_exact_mut(size).zip(integers.chunks_exact(weights)).enumerate() {
            let (unit, scales) = (scaling.units[at], &scaling.scales[at * blocks..][..blocks]);
            match self {
                Self::Q4_K => encode_q4_k(unit, [scales, &scaling.offsets[at * blocks..]], integers, span),
                Self::Q6_K => encode_q6_k(unit, scales, integers, span),
                Self::Iq4_Xs => encode_iq4_xs(unit, scales, integers, span),
                _ => {
                    write_half(scales[0], span);
                    encode_uneven(integers, &mut span[2..]);
                }
            }
        }
        bytes
    }

    /// The first weight of the first span with a unit that is a NaN or an infinity.
    pub(crate) fn first_non_finite_span(self, bytes: &[u8]) -> Option<usize> {
        let ((weights, size), units) = match self {
            Self::Q4_K => (self.block(), [0, 2]),
            Self::Q6_K => (self.block(), [Q6_K_UNIT; 2]),
            _ => (self.block(), [0; 2]),
        };
        let is_spoilt = |span: &[u8]| units.iter().any(|at| span[at + 1] & 0x7c == 0x7c);
        bytes.chunks_exact(size).position(is_spoilt).map(|span| span * weights)
    }
}
