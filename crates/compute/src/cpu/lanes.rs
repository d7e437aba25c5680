//! Decodes stored weights within SIMD registers.
//!
//! Each lane of 32 bits holds several neighbouring weights, and one operation decodes one of them in every lane.
//! Activations are put in that order once, so the weights are never rearranged.

use latentq_codec::registers::Registers;

/// How far ahead of the reading memory is asked for. A processor's own prefetching stops at each page.
pub const AHEAD: usize = 1536;

/// Asks for memory that will be read soon. The address need not be valid.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}

/// A way to store `PER_LANE` weights in 32 bits.
pub trait Code<const PER_LANE: usize>: Copy + Sync {
    /// The weight at `index` in each lane, without its scale.
    fn decode<S: Registers>(self, simd: S, lanes: S::u32s, index: u32) -> S::f32s;
}

/// Codes of four bits, and their values.
#[derive(Clone, Copy)]
pub struct Nibbles(pub [f32; 16]);

impl Code<8> for Nibbles {
    #[inline(always)]
    fn decode<S: Registers>(self, simd: S, lanes: S::u32s, index: u32) -> S::f32s {
        simd.look_up(&self.0, simd.wrapping_dyn_shr_u32s(lanes, simd.splat_u32s(4 * index)))
    }
}

/// Whole numbers plus 128.
#[derive(Clone, Copy)]
pub struct OffsetBytes;

impl Code<4> for OffsetBytes {
    #[inline(always)]
    fn decode<S: Registers>(self, simd: S, lanes: S::u32s, index: u32) -> S::f32s {
        // The byte stays where it is, in a float whose exponent makes its lowest bit count one.
        let (lanes, place) =
            (if index < 2 { lanes } else { simd.wrapping_dyn_shr_u32s(lanes, simd.splat_u32s(16)) }, index % 2 * 8);
        let base = (1u32 << (23 - place)) as f32;
        let bits = simd.or_u32s(simd.and_u32s(lanes, simd.splat_u32s(0xff << place)), simd.splat_u32s(base.to_bits()));
        simd.sub_f32s(simd.transmute_f32s_u32s(bits), simd.splat_f32s(base + 128.0))
    }
}

/// Floats with subnormal values and this many bits of exponent: E4M3 and F16.
#[derive(Clone, Copy)]
pub struct SmallFloats<const EXPONENT_BITS: u32>;

impl<const PER_LANE: usize, const EXPONENT_BITS: u32> Code<PER_LANE> for SmallFloats<EXPONENT_BITS> {
    #[inline(always)]
    fn decode<S: Registers>(self, simd: S, lanes: S::u32s, index: u32) -> S::f32s {
        let (bits, first_binade) = (32 / PER_LANE as u32, f32::from_bits((129 - (1 << (EXPONENT_BITS - 1))) << 23));
        let top = simd.wrapping_dyn_shl_u32s(lanes, simd.splat_u32s(32 - bits * (index + 1)));
        let magnitude = simd.and_u32s(top, simd.splat_u32s(((1 << (bits - 1)) - 1) << (32 - bits)));
        let in_place = simd.wrapping_dyn_shr_u32s(magnitude, simd.splat_u32s(8 - EXPONENT_BITS));
        let as_normal =
            simd.transmute_f32s_u32s(simd.add_u32s(in_place, simd.splat_u32s((first_binade / 2.0).to_bits())));
        let as_subnormal = simd.mul_add_e_f32s(as_normal, simd.splat_f32s(2.0), simd.splat_f32s(-first_binade));
        let value = simd.transmute_u32s_f32s(simd.min_f32s(as_normal, as_subnormal));
        simd.transmute_f32s_u32s(simd.or_u32s(value, simd.and_u32s(top, simd.splat_u32s(1 << 31))))
    }
}

/// The upper part of an `f32`: BF16, or all of it.
#[derive(Clone, Copy)]
pub struct UpperBits;

impl<const PER_LANE: usize> Code<PER_LANE> for UpperBits {
    #[inline(always)]
    fn decode<S: Registers>(self, simd: S, lanes: S::u32s, index: u32) -> S::f32s {
        let bits = 32 / PER_LANE as u32;
        let top = simd.wrapping_dyn_shl_u32s(lanes, simd.splat_u32s(32 - bits * (index + 1)));
        simd.transmute_f32s_u32s(simd.and_u32s(top, simd.splat_u32s(u32::MAX << (32 - bits))))
    }
}
