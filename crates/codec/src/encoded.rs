//! What rounding finds, and the stored matrix that follows from it.

use std::ops::Range;

use crate::ggml::BlockType;
use crate::{Format, Packed, Scalar, Stored};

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

/// A rounded matrix, in any format.
#[derive(Clone, Debug, PartialEq)]
pub enum Encoded {
    /// Codes and scales apart.
    Packed(Packed),
    /// See [`Stored::Spans`].
    Spans(BlockType, Vec<u8>),
}

impl Encoded {
    /// Stores what a solver found. `codes` are those of [`Format::element`].
    pub fn new(format: Format, model: Scalar, codes: Vec<u8>, scaling: Scaling) -> Self {
        match BlockType::of_format(format).filter(|kind| kind.has_spans()) {
            Some(kind) => Self::Spans(kind, kind.encode_spans(&codes, scaling)),
            None => Self::Packed(Packed::new(format, model, codes, scaling.scales, scaling.divisors)),
        }
    }

    /// Bands of rows of one matrix, of which there is at least one, as the whole.
    pub fn concat(bands: &[Self]) -> Self {
        let parts = bands.iter().map(|band| match band {
            Self::Packed(packed) => (&packed.codes[..], &packed.scales[..]),
            Self::Spans(_, bytes) => (&bytes[..], &[][..]),
        });
        let (codes, scales): (Vec<_>, Vec<_>) = parts.unzip();
        match bands[0] {
            Self::Packed(ref first) => {
                Self::Packed(Packed { codes: codes.concat(), scales: scales.concat(), ..*first })
            }
            Self::Spans(kind, _) => Self::Spans(kind, codes.concat()),
        }
    }

    /// Its rows, borrowed.
    pub fn stored(&self) -> Stored<'_> {
        match self {
            Self::Packed(packed) => packed.stored(),
            Self::Spans(kind, bytes) => Stored::Spans(*kind, bytes),
        }
    }
}
