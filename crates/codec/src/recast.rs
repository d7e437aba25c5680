//! Moves codes into another format that has room for the same values.

use crate::{Element, Format, Layout, Packed, Scalar, Stored, encode_codes};

/// The greatest and the least power of two that E4M3 holds.
const E4M3_POWERS: (i32, i32) = (8, -9);
const E8M0_BIAS: i32 = 127;
const MXFP4_BLOCK_BYTES: usize = 16;

fn power_of_two(exponent: i32) -> f32 {
    2f64.powi(exponent) as f32
}

/// Each MXFP4 block's codes, and its exponent unless all of its weights are zero.
fn mxfp4_blocks(stored: Stored<'_>) -> impl Iterator<Item = (&[u8; MXFP4_BLOCK_BYTES], Option<i32>)> {
    let Stored::Packed { layout, codes, scales, .. } = stored else { panic!("plain weights have no blocks") };
    assert_eq!(Format::of_layout(layout), Some(Format::Mxfp4));
    codes.as_chunks().0.iter().zip(scales).map(|(codes, &scale)| {
        let is_zero = u128::from_ne_bytes(*codes) & u128::from_ne_bytes([0x77; MXFP4_BLOCK_BYTES]) == 0;
        (codes, (!is_zero).then_some(i32::from(scale) - E8M0_BIAS))
    })
}

/// MXFP4 matrices that are fused, as NVFP4 under one global scale, and whether every value was kept.
///
/// Codes stay as they are in every block whose exponent is within 17 of the greatest. Others are rounded.
pub fn mxfp4_to_nvfp4(parts: &[Stored]) -> (Vec<Packed>, bool) {
    let greatest = parts.iter().flat_map(|part| mxfp4_blocks(*part).filter_map(|(_, exponent)| exponent)).max();
    let shift = greatest.map_or(0, |greatest| E4M3_POWERS.0 - greatest).clamp(-126, 126);
    let scale_codes = Scalar::E4m3.encode(&(E4M3_POWERS.1..=E4M3_POWERS.0).map(power_of_two).collect::<Vec<_>>());
    let mut is_exact = true;
    let recast = |part: &Stored| {
        let Stored::Packed { layout, codes, .. } = *part else { panic!("plain weights have no blocks") };
        let (mut codes, mut scales) = (codes.to_vec(), Vec::with_capacity(part.size() / Format::Nvfp4.block()));
        for ((block, exponent), out) in mxfp4_blocks(*part).zip(codes.chunks_exact_mut(MXFP4_BLOCK_BYTES)) {
            let wanted = exponent.map_or(0, |exponent| exponent + shift);
            let held = wanted.clamp(E4M3_POWERS.1, E4M3_POWERS.0);
            if held != wanted {
                let factor = power_of_two(wanted - held);
                let nibbles = block.iter().flat_map(|byte| [byte & 15, byte >> 4]);
                let values: Vec<_> = nibbles.map(|code| Element::E2m1.decode(code) * factor).collect();
                out.copy_from_slice(&encode_codes(Element::E2m1, &values, &[1.0], &[1.0]));
                is_exact = false;
            }
            scales.extend([scale_codes[(held - E4M3_POWERS.1) as usize]; 2]);
        }
        let layout = Format::Nvfp4.layout(layout.columns, Scalar::F32);
        Packed { layout, codes, scales, divisor: Some(power_of_two(shift)) }
    };
    (parts.iter().map(recast).collect(), is_exact)
}

/// Integers of 4 or 8 bits as integers of 8, under the same scales.
pub fn to_int8(stored: Stored) -> Packed {
    let Stored::Packed { layout, codes, scales, .. } = stored else { panic!("plain weights have no codes") };
    let codes = match layout.element {
        Element::Int4 => codes.iter().flat_map(|byte| [byte & 15, byte >> 4].map(|code| code + (128 - 8))).collect(),
        Element::Int8 => codes.to_vec(),
        other => panic!("{other:?} is not an integer type"),
    };
    Packed { layout: Layout { element: Element::Int8, ..layout }, codes, scales: scales.to_vec(), divisor: None }
}
