//! What decoding within SIMD registers needs beyond pulp's operations.

use pulp::Simd;

/// An instruction set.
pub trait Registers: Simd {
    /// Lanes in a register.
    const COUNT: usize = size_of::<Self::f32s>() / size_of::<f32>();

    /// Runs `work` compiled for this instruction set, which reaches only what is inlined into it.
    ///
    /// The bound matters: a closure that could be called again is called through a shim, which may not be inlined.
    #[inline(always)]
    fn within<T>(self, work: impl FnOnce() -> T) -> T {
        self.vectorize(work)
    }

    /// The first [`Self::COUNT`] bytes, one in each lane.
    #[inline(always)]
    fn widen(self, bytes: &[u8]) -> Self::u32s {
        let mut lanes = self.splat_u32s(0);
        for (lane, byte) in
            bytemuck::cast_slice_mut::<_, u32>(std::slice::from_mut(&mut lanes)).iter_mut().zip(&bytes[..Self::COUNT])
        {
            *lane = u32::from(*byte);
        }
        lanes
    }

    /// The numbers that the low four bits of each lane name.
    #[inline(always)]
    fn look_up(self, table: &[f32; 16], mut indices: Self::u32s) -> Self::f32s {
        for lane in bytemuck::cast_slice_mut::<_, u32>(std::slice::from_mut(&mut indices)) {
            *lane = table[*lane as usize % 16].to_bits();
        }
        self.transmute_f32s_u32s(indices)
    }
}

impl Registers for pulp::Scalar {}

#[cfg(target_arch = "x86_64")]
impl Registers for pulp::x86::V4 {
    #[inline(always)]
    fn widen(self, bytes: &[u8]) -> Self::u32s {
        pulp::cast(self.avx512f._mm512_cvtepu8_epi32(bytemuck::pod_read_unaligned(&bytes[..16])))
    }

    #[inline(always)]
    fn look_up(self, table: &[f32; 16], indices: Self::u32s) -> Self::f32s {
        pulp::cast(self.avx512f._mm512_permutexvar_ps(pulp::cast(indices), pulp::cast(*table)))
    }
}

#[cfg(target_arch = "x86_64")]
impl Registers for pulp::x86::V3 {
    #[inline(always)]
    fn widen(self, bytes: &[u8]) -> Self::u32s {
        pulp::cast(self.avx2._mm256_cvtepu8_epi32(pulp::cast([bytemuck::pod_read_unaligned::<u64>(&bytes[..8]), 0])))
    }

    #[inline(always)]
    fn look_up(self, table: &[f32; 16], indices: Self::u32s) -> Self::f32s {
        let ([low, high], indices): ([_; 2], _) = (pulp::cast(*table), pulp::cast(indices));
        let (low, high) =
            (self.avx2._mm256_permutevar8x32_ps(low, indices), self.avx2._mm256_permutevar8x32_ps(high, indices));
        pulp::cast(self.avx._mm256_blendv_ps(low, high, pulp::cast(self.avx2._mm256_slli_epi32::<28>(indices))))
    }
}

#[cfg(target_arch = "aarch64")]
impl Registers for pulp::aarch64::Neon {
    #[inline(always)]
    fn look_up(self, table: &[f32; 16], indices: Self::u32s) -> Self::f32s {
        use std::arch::aarch64::{uint8x16x4_t, vqtbl4q_u8};
        let starts = self.mul_u32s(self.and_u32s(indices, self.splat_u32s(15)), self.splat_u32s(0x0404_0404));
        let (bytes, [a, b, c, d]) = (self.add_u32s(starts, self.splat_u32s(0x0302_0100)), pulp::cast(*table));
        // SAFETY: `self` proves that the processor has NEON.
        pulp::cast(unsafe { vqtbl4q_u8(uint8x16x4_t(a, b, c, d), pulp::cast(bytes)) })
    }
}

/// Work that is written once for every instruction set.
pub trait WithRegisters {
    /// Does it. Only what it passes to [`Registers::within`] is compiled for `simd`.
    fn run<S: Registers>(self, simd: S);
}

/// Runs `work` with this processor's widest registers.
pub fn dispatch(work: impl WithRegisters) {
    match pulp::Arch::new() {
        #[cfg(target_arch = "x86_64")]
        pulp::Arch::V4(simd) => work.run(simd),
        #[cfg(target_arch = "x86_64")]
        pulp::Arch::V3(simd) => work.run(simd),
        #[cfg(target_arch = "aarch64")]
        pulp::Arch::Neon(simd) => work.run(simd),
        _ => work.run(pulp::Scalar),
    }
}
