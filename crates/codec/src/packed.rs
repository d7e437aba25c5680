//! Codes in bytes: neighbours share a byte, the first in the low half.

use crate::element::per_element;
use crate::ggml::BlockType;
use crate::simd::vectorized;
use crate::{Element, Format, Scalar, Stored};

/// How the rows of a quantized matrix are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The type of the elements.
    pub element: Element,
    /// The type of the scales.
    pub scale: Scalar,
    /// Weights of a row that share a scale. It divides `columns`.
    pub block: usize,
    /// Weights in a row.
    pub columns: usize,
}

impl Layout {
    /// Rows of a type that has spans.
    pub const fn of_spans(kind: BlockType, columns: usize) -> Self {
        Self { element: Element::Spans(kind), scale: Scalar::F16, block: kind.block().0, columns }
    }

    /// Bytes of codes in a row.
    pub const fn code_bytes(self) -> usize {
        match self.element {
            Element::Spans(kind) => kind.bytes(self.columns),
            element => self.columns * element.bits() / 8,
        }
    }

    /// Bytes of scales in a row.
    pub const fn scale_bytes(self) -> usize {
        match self.element {
            Element::Spans(_) => 0,
            _ => self.columns / self.block * self.scale.size(),
        }
    }

    /// Fills `values` with whole rows, each weight being `element × (scale / divisor)`.
    pub fn decode(self, codes: &[u8], scales: &[u8], divisor: f32, values: &mut [f32]) {
        if let Element::Spans(kind) = self.element {
            return kind.decode_spans(codes, values);
        }
        let scales = self.scale.to_vec(scales);
        assert!(codes.len() * 8 == values.len() * self.element.bits() && scales.len() * self.block == values.len());
        per_element!(self.element, ELEMENT => vectorized(
            #[inline(always)]
            || {
                let rows = values.chunks_exact_mut(self.columns).zip(codes.chunks_exact(self.code_bytes()));
                for ((values, codes), scales) in rows.zip(scales.chunks_exact(self.columns / self.block)) {
                    if ELEMENT.bits() == 4 {
                        for (pair, code) in values.as_chunks_mut().0.iter_mut().zip(codes) {
                            *pair = [ELEMENT.decode(code & 15), ELEMENT.decode(code >> 4)];
                        }
                    } else {
                        values.iter_mut().zip(codes).for_each(|(value, &code)| *value = ELEMENT.decode(code));
                    }
                    combine_blocks(values, self.block, scales, divisor, |value, step| value * step);
                }
            },
        ));
    }
}

impl std::fmt::Display for Layout {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.pad(&format!("{:?}-g{}", self.element, self.block).to_lowercase())
    }
}

/// Goes in runs of 16, since a loop over one short block of unknown length would not be vectorized.
#[inline(always)]
fn combine_blocks(values: &mut [f32], block: usize, scales: &[f32], divisor: f32, combine: impl Fn(f32, f32) -> f32) {
    for (values, scale) in values.chunks_exact_mut(block).zip(scales) {
        let (step, (runs, rest)) = (scale / divisor, values.as_chunks_mut::<16>());
        for run in runs {
            *run = std::array::from_fn(|lane| combine(run[lane], step));
        }
        rest.iter_mut().for_each(|value| *value = combine(*value, step));
    }
}

/// The packed codes nearest to a row-major matrix, given a divisor for each row and equally many scales in each.
pub fn encode_codes(element: Element, values: &[f32], scales: &[f32], divisors: &[f32]) -> Vec<u8> {
    let (columns, block) = (values.len() / divisors.len(), values.len() / scales.len());
    let mut codes = vec![0; values.len() * element.bits() / 8];
    let (mut scaled, mut single) = (vec![0.0; columns], vec![0; columns]);
    let rows = values.chunks_exact(columns).zip(scales.chunks_exact(columns / block)).zip(divisors);
    per_element!(element, ELEMENT => vectorized(
        #[inline(always)]
        || {
            for (((values, scales), &divisor), codes) in rows.zip(codes.chunks_exact_mut(columns * ELEMENT.bits() / 8)) {
                scaled.copy_from_slice(values);
                combine_blocks(&mut scaled, block, scales, divisor, |value, step| value / step);
                single.iter_mut().zip(&scaled).for_each(|(code, &value)| *code = ELEMENT.encode(value));
                if ELEMENT.bits() == 4 {
                    codes.iter_mut().zip(single.as_chunks().0).for_each(|(code, [low, high])| *code = low | high << 4);
                } else {
                    codes.copy_from_slice(&single);
                }
            }
        },
    ));
    codes
}

/// A quantized matrix as it is stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Packed {
    /// How its rows are laid out.
    pub layout: Layout,
    /// The elements, row by row.
    pub codes: Vec<u8>,
    /// The scales, row by row.
    pub scales: Vec<u8>,
    /// NVFP4's global scale.
    pub divisor: Option<f32>,
}

impl Packed {
    /// Stores what a solver found: packed `codes`, the scale of each rounded block and the divisor of each row.
    pub fn new(format: Format, model: Scalar, codes: Vec<u8>, scales: &[f32], divisors: &[f32]) -> Self {
        let layout = format.layout(scales.len() / divisors.len() * format.block(), model);
        let scales = match format {
            Format::Fp8 => layout.scale.encode(&divisors.iter().map(|divisor| divisor.recip()).collect::<Vec<_>>()),
            _ => layout.scale.encode(scales),
        };
        Self { layout, codes, scales, divisor: (format == Format::Nvfp4).then(|| divisors[0]) }
    }

    /// Its number of rows.
    pub fn rows(&self) -> usize {
        self.codes.len() / self.layout.code_bytes()
    }

    /// Its rows, borrowed.
    pub fn stored(&self) -> Stored<'_> {
        Stored::Packed {
            layout: self.layout,
            codes: &self.codes,
            scales: &self.scales,
            divisor: self.divisor.unwrap_or(1.0),
        }
    }
}
