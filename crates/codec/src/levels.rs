//! The sixteen uneven levels of IQ4_NL and IQ4_XS.

/// In ascending order, which is that of their codes.
pub const UNEVEN_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The nearest level. Ties go down, and NaN gives the least.
#[inline(always)]
pub const fn snap_uneven(value: f32) -> f32 {
    // A choice at every midpoint, since a table look-up would not be vectorized.
    let (mut nearest, mut code) = (UNEVEN_LEVELS[0] as f32, 1);
    while code < UNEVEN_LEVELS.len() {
        let (below, level) = (UNEVEN_LEVELS[code - 1] as f32, UNEVEN_LEVELS[code] as f32);
        nearest += if value > (below + level) / 2.0 { level - below } else { 0.0 };
        code += 1;
    }
    nearest
}

/// The code of the nearest level to each [`crate::Element::Int8`] code.
pub(crate) const UNEVEN_CODES: [u8; 256] = {
    let (mut codes, mut byte, mut code) = ([0; 256], 0, 0);
    while byte < codes.len() {
        if snap_uneven(byte as f32 - 128.0) > UNEVEN_LEVELS[code] as f32 {
            code += 1;
        }
        codes[byte] = code as u8;
        byte += 1;
    }
    codes
};
