//! The types whose codes are not kept apart from their scales. A span is one of their blocks: smaller ones and the unit they share.
//!
//! `formats/README.md` gives their bytes.

use std::array::from_fn;

use half::f16;

use super::BlockType;
use crate::Scaling;
use crate::levels::{UNEVEN_CODES, UNEVEN_LEVELS};
use crate::multiples::OFFSET_UNIT;
use crate::registers::{Registers, WithRegisters, dispatch};
use crate::simd::min;

/// Where IQ4_XS's and Q4_K's codes start.
const IQ4_XS_CODES: usize = 8;
const Q4_K_CODES: usize = 16;
/// Where Q6_K's upper bits, its multiples and its unit start.
const Q6_K_UPPER: usize = 128;
const Q6_K_MULTIPLES: usize = 192;
const Q6_K_UNIT: usize = 208;

/// Takes a register of weights, and the place of the first within its span.
trait Emit<S: Registers>: FnMut(usize, S::f32s) {}

impl<S: Registers, F: FnMut(usize, S::f32s)> Emit<S> for F {}

/// A finite F16. Units are often subnormal, so there is no branch on that.
#[inline(always)]
fn read_half(bytes: &[u8]) -> f32 {
    let (bits, first_binade) = (u32::from(u16::from_le_bytes([bytes[0], bytes[1]])), f16::MIN_POSITIVE.to_f32_const());
    let as_normal = f32::from_bits(((bits & 0x7fff) << 13) + (first_binade / 2.0).to_bits());
    f32::from_bits(min(as_normal, 2.0 * as_normal - first_binade).to_bits() | bits >> 15 << 31)
}

#[inline(always)]
fn read_word(bytes: &[u8]) -> u32 {
    u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
}

#[inline(always)]
fn shifted<S: Registers>(simd: S, lanes: S::u32s, bits: usize) -> S::u32s {
    simd.wrapping_dyn_shr_u32s(lanes, simd.splat_u32s(bits as u32))
}

fn write_half(value: f32, out: &mut [u8]) {
    out[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
}

#[inline(always)]
fn decode_uneven<S: Registers>(simd: S, scale: f32, codes: &[u8], first: usize, emit: &mut impl Emit<S>) {
    let (levels, scale) = (from_fn(|code| f32::from(UNEVEN_LEVELS[code])), simd.splat_f32s(scale));
    for at in (0..16 / S::COUNT).map(|step| step * S::COUNT) {
        let lanes = simd.widen(&codes[at..]);
        emit(first + at, simd.mul_f32s(simd.look_up(&levels, lanes), scale));
        emit(first + at + 16, simd.mul_f32s(simd.look_up(&levels, shifted(simd, lanes, 4)), scale));
    }
}

fn encode_uneven(integers: &[u8], out: &mut [u8]) {
    for (integers, out) in integers.as_chunks::<32>().0.iter().zip(out.as_chunks_mut::<16>().0) {
        *out =
            from_fn(|at| UNEVEN_CODES[usize::from(integers[at])] | UNEVEN_CODES[usize::from(integers[at + 16])] << 4);
    }
}

#[inline(always)]
fn decode_iq4_xs<S: Registers>(simd: S, span: &[u8], emit: &mut impl Emit<S>) {
    let (unit, upper, lower, mut scales) = (read_half(span), read_word(span) >> 16, read_word(&span[4..]), [0.0; 8]);
    for (block, scale) in scales.iter_mut().enumerate() {
        *scale = unit * ((lower >> (4 * block) & 15 | (upper >> (2 * block) & 3) << 4) as i32 - 32) as f32;
    }
    for (block, scale) in scales.into_iter().enumerate() {
        decode_uneven(simd, scale, &span[IQ4_XS_CODES + 16 * block..], 32 * block, emit);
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
fn decode_q4_k<S: Registers>(simd: S, span: &[u8], emit: &mut impl Emit<S>) {
    let mut sides = [[0.0; 8]; 2];
    for (side, values) in sides.iter_mut().enumerate() {
        let (unit, first, rest) =
            (read_half(&span[2 * side..]), read_word(&span[4 + 4 * side..]), read_word(&span[12..]));
        let (early, late) = (first & 0x3f3f_3f3f, rest >> (4 * side) & 0x0f0f_0f0f | first >> 2 & 0x3030_3030);
        for (value, multiple) in values.iter_mut().zip((u64::from(early) | u64::from(late) << 32).to_le_bytes()) {
            *value = unit * f32::from(multiple);
        }
    }
    let levels = from_fn(|code| code as f32);
    for pair in 0..4 {
        for at in (0..32 / S::COUNT).map(|step| step * S::COUNT) {
            let lanes = simd.widen(&span[Q4_K_CODES + 32 * pair + at..]);
            for (block, lanes) in [(2 * pair, lanes), (2 * pair + 1, shifted(simd, lanes, 4))] {
                let (scale, offset) = (simd.splat_f32s(sides[0][block]), simd.splat_f32s(-sides[1][block]));
                emit(32 * block + at, simd.mul_add_f32s(simd.look_up(&levels, lanes), scale, offset));
            }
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
fn decode_q6_k<S: Registers>(simd: S, span: &[u8], emit: &mut impl Emit<S>) {
    let (unit, mut scales) = (read_half(&span[Q6_K_UNIT..]), [0.0; 16]);
    for (scale, &multiple) in scales.iter_mut().zip(&span[Q6_K_MULTIPLES..Q6_K_UNIT]) {
        *scale = unit * f32::from(multiple as i8);
    }
    let (lows, highs) = (from_fn(|code| code as f32), from_fn(|code| (code % 4 * 16) as f32 - 32.0));
    for run in 0..8 {
        let [(lower, lower_shift), (upper, upper_shift)] = q6_k_places(run);
        for at in (0..32 / S::COUNT).map(|step| step * S::COUNT) {
            let low = simd.look_up(&lows, shifted(simd, simd.widen(&span[lower + at..]), lower_shift));
            let high = simd.look_up(&highs, shifted(simd, simd.widen(&span[upper + at..]), upper_shift));
            emit(32 * run + at, simd.mul_f32s(simd.add_f32s(low, high), simd.splat_f32s(scales[2 * run + at / 16])));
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

struct Decoding<'a> {
    kind: BlockType,
    bytes: &'a [u8],
    values: &'a mut [f32],
}

impl WithRegisters for Decoding<'_> {
    fn run<S: Registers>(self, simd: S) {
        let (weights, size) = self.kind.block();
        simd.within(
            #[inline(always)]
            move || {
                for (span, values) in self.bytes.chunks_exact(size).zip(self.values.chunks_exact_mut(weights)) {
                    let (registers, _) = S::as_mut_simd_f32s(values);
                    self.kind.decode_span(
                        simd,
                        span,
                        #[inline(always)]
                        |at, weights| registers[at / S::COUNT] = weights,
                    );
                }
            },
        );
    }
}

impl BlockType {
    /// Whether its weights are held as [`crate::Element::Spans`].
    pub const fn has_spans(self) -> bool {
        matches!(self, Self::Q4_K | Self::Q6_K | Self::Iq4_Nl | Self::Iq4_Xs)
    }

    /// Gives `emit` all the weights of one span, whose units are finite, in any order. Call it within `simd.within`.
    #[inline(always)]
    pub fn decode_span<S: Registers>(self, simd: S, span: &[u8], mut emit: impl FnMut(usize, S::f32s)) {
        match self {
            Self::Q4_K => decode_q4_k(simd, &span[..Self::Q4_K.block().1], &mut emit),
            Self::Q6_K => decode_q6_k(simd, &span[..Self::Q6_K.block().1], &mut emit),
            Self::Iq4_Xs => decode_iq4_xs(simd, &span[..Self::Iq4_Xs.block().1], &mut emit),
            _ => decode_uneven(simd, read_half(span), &span[2..], 0, &mut emit),
        }
    }

    pub(crate) fn decode_spans(self, bytes: &[u8], values: &mut [f32]) {
        assert!(self.has_spans() && bytes.len() * self.block().0 == values.len() * self.block().1);
        dispatch(Decoding { kind: self, bytes, values });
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
