//! Borrowed weights, plain or packed.

use std::ops::Range;

use crate::{Element, Layout, Scalar};

/// A run of weights as a checkpoint holds them.
#[derive(Clone, Copy)]
pub enum Stored<'a> {
    /// Numbers of one type.
    Plain(Scalar, &'a [u8]),
    /// Whole rows of a quantized matrix.
    Packed {
        /// How the rows are laid out.
        layout: Layout,
        /// Their elements.
        codes: &'a [u8],
        /// Their scales.
        scales: &'a [u8],
        /// What every scale is divided by.
        divisor: f32,
    },
}

impl Stored<'_> {
    /// The number of weights.
    pub fn size(&self) -> usize {
        match self {
            Self::Plain(scalar, bytes) => bytes.len() / scalar.size(),
            Self::Packed { layout, codes, .. } => codes.len() / layout.code_bytes() * layout.columns,
        }
    }

    /// Some of its rows, each of `columns` weights.
    pub fn rows(self, rows: Range<usize>, columns: usize) -> Self {
        let span = |row_bytes: usize| rows.start * row_bytes..rows.end * row_bytes;
        match self {
            Self::Plain(scalar, bytes) => Self::Plain(scalar, &bytes[span(columns * scalar.size())]),
            Self::Packed { layout, codes, scales, divisor } => Self::Packed {
                layout,
                codes: &codes[span(layout.code_bytes())],
                scales: &scales[span(layout.scale_bytes())],
                divisor,
            },
        }
    }

    /// Fills `values` with the weights.
    pub fn decode(&self, values: &mut [f32]) {
        match *self {
            Self::Plain(scalar, bytes) => scalar.decode(bytes, values),
            Self::Packed { layout, codes, scales, divisor } => layout.decode(codes, scales, divisor, values),
        }
    }

    /// The weights.
    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.size()];
        self.decode(&mut values);
        values
    }

    /// The index of the first weight that a NaN or an infinity spoils.
    pub fn first_non_finite(&self) -> Option<usize> {
        match *self {
            Self::Plain(scalar, bytes) => scalar.first_non_finite(bytes),
            Self::Packed { divisor, .. } if !(divisor.is_normal() && divisor > 0.0) => Some(0),
            Self::Packed { layout: Layout { element: Element::Spans(kind), .. }, codes, .. } => {
                kind.first_non_finite_span(codes)
            }
            Self::Packed { layout, codes, scales, .. } => {
                let in_codes = || (layout.element == Element::E4m3).then(|| Scalar::E4m3.first_non_finite(codes))?;
                layout.scale.first_non_finite(scales).map(|block| block * layout.block).or_else(in_codes)
            }
        }
    }
}
