//! What rounding finds, and the stored matrix that follows from it.

use std::ops::Range;

use crate::ggml::BlockType;
use crate::{Format, Layout, Packed, Scalar};

/// All that rounding finds for some rows, apart from their codes. What a format does not have is empty.
#[derive(Clone, Copy, Debug)]
pub struct Scaling<'a> {
    /// One for each block.
    pub scales: &'a [f32],
    /// What is subtracted from the weights of each block.
    pub offsets: &'a [f32],
    /// One for each span.
    pub units: &'a [f32],
    /// One for each row.
    pub divisors: &'a [f32],
}

impl<'a> Scaling<'a> {
    /// That of some of the rows.
    pub fn rows(self, rows: Range<usize>) -> Self {
        let part = |all: &'a [f32]| {
            let each = all.len() / self.divisors.len();
            &all[rows.start * each..rows.end * each]
        };
        Self {
            scales: part(self.scales),
            offsets: part(self.offsets),
            units: part(self.units),
            divisors: part(self.divisors),
        }
    }
}

impl Packed {
    /// Stores what a solver found, in any format. `codes` are those of [`Format::element`].
    pub fn encode(format: Format, model: Scalar, codes: Vec<u8>, scaling: Scaling) -> Self {
        match BlockType::of_format(format).filter(|kind| kind.has_spans()) {
            Some(kind) => {
                Self::of_spans(kind, kind.encode_spans(&codes, scaling), codes.len() / scaling.divisors.len())
            }
            None => Self::new(format, model, codes, scaling.scales, scaling.divisors),
        }
    }

    /// Rows of `columns` weights as a GGUF file has them, of a type that has spans.
    pub fn of_spans(kind: BlockType, spans: Vec<u8>, columns: usize) -> Self {
        Self { layout: Layout::of_spans(kind, columns), codes: spans, scales: Vec::new(), divisor: None }
    }
}
