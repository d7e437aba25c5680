//! The inner product on Intel's matrix unit.

use std::arch::asm;

use super::{Kernel, Tile};

/// Whether this processor has AMX and this process may use it.
#[cfg(target_os = "linux")]
pub fn is_usable() -> bool {
    const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
    const REQUEST_PERMISSION: libc::c_long = 0x1023;
    const TILE_DATA: libc::c_long = 18;
    std::arch::x86_64::__cpuid_count(7, 0).edx & BF16_AND_TILES == BF16_AND_TILES
        // SAFETY: this request takes no pointers; it only lets the kernel save tile registers for us.
        && unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) } == 0
}

#[cfg(not(target_os = "linux"))]
pub fn is_usable() -> bool {
    false
}

/// Makes all eight of this thread's tile registers 16 rows of 64 bytes. Call it only if [`is_usable`].
pub fn start() -> Kernel {
    let mut config = [0u8; 64];
    config[0] = 1;
    for tile in 0..8 {
        (config[16 + 2 * tile], config[48 + tile]) = (64, 16);
    }
    // SAFETY: the caller has checked for AMX. The compiler never uses these registers.
    unsafe { asm!("ldtilecfg [{}]", in(reg) config.as_ptr(), options(nostack, readonly)) };
    multiply_strips
}

/// # Safety
/// `out` must be 32 writable rows of 32 values, `stride` values apart, and the tiles must be configured.
unsafe fn multiply_strips(a: &[[Tile; 2]], b: &[[Tile; 2]], out: *mut f32, stride: usize, accumulate: bool) {
    // SAFETY: each load reads a whole tile of a slice, and the caller vouches for `out`.
    unsafe {
        let (lower, stride) = (out.add(16 * stride), stride * size_of::<f32>());
        if accumulate {
            asm!(
                "tileloadd tmm0, [{0} + {2}]", "tileloadd tmm1, [{0} + {2} + 64]",
                "tileloadd tmm2, [{1} + {2}]", "tileloadd tmm3, [{1} + {2} + 64]",
                in(reg) out, in(reg) lower, in(reg) stride, options(nostack, readonly),
            );
        } else {
            asm!("tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3", options(nostack, nomem));
        }
        for (a, b) in a.iter().zip(b) {
            asm!(
                "tileloadd tmm4, [{0} + {2}]", "tileloaddt1 tmm6, [{1} + {2}]", "tdpbf16ps tmm0, tmm4, tmm6",
                "tileloaddt1 tmm7, [{1} + {2} + 1024]", "tdpbf16ps tmm1, tmm4, tmm7",
                "tileloadd tmm5, [{0} + {2} + 1024]", "tdpbf16ps tmm2, tmm5, tmm6", "tdpbf16ps tmm3, tmm5, tmm7",
                in(reg) a.as_ptr(), in(reg) b.as_ptr(), in(reg) 64usize, options(nostack, readonly),
            );
        }
        asm!(
            "tilestored [{0} + {2}], tmm0", "tilestored [{0} + {2} + 64], tmm1",
            "tilestored [{1} + {2}], tmm2", "tilestored [{1} + {2} + 64], tmm3",
            in(reg) out, in(reg) lower, in(reg) stride, options(nostack),
        );
    }
}
