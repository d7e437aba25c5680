//! The formats of one unit.

use std::fmt;

use latentq_checkpoint::packed_specs;
use latentq_codec::ggml::BlockType;
use latentq_codec::{Format, Scalar};
use latentq_model::{Linear, Unit};

/// The formats of a unit's first and last projection. They differ only in an MLP or a bank of experts, and in GGUF.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UnitFormat {
    pub first: Format,
    pub last: Format,
}

impl UnitFormat {
    /// `format`, or its fallback in a projection whose rows need that. None if neither fits one of them.
    pub fn fitting(unit: &Unit, format: Format) -> Option<Self> {
        Self::by_projection(unit, |linear| format.for_rows(linear.inputs()).ok_or(())).ok()
    }

    /// The formats that `choose` gives.
    pub fn by_projection<E>(unit: &Unit, choose: impl Fn(&Linear) -> Result<Format, E>) -> Result<Self, E> {
        let linears = unit.linears();
        Ok(Self { first: choose(linears[0])?, last: choose(linears[linears.len() - 1])? })
    }

    /// The size of a unit's tensors in a folder or, in a format that only GGUF has, in such a file.
    pub fn bytes(self, unit: &Unit, model: Scalar) -> u64 {
        let bytes = |(linear, format): (&Linear, Format)| match BlockType::of_format(format) {
            Some(kind) if Format::GGUF.contains(&format) => kind.bytes(linear.size()) as u64,
            _ => {
                let specs = linear
                    .parts_of(0..1)
                    .iter()
                    .flat_map(|matrix| packed_specs(matrix, format.layout(matrix.columns, model)));
                specs.map(|spec| spec.bytes()).sum::<u64>() * linear.count as u64
            }
        };
        self.of(unit).map(bytes).sum()
    }

    /// The bits of its narrower codes.
    pub fn bits(self) -> usize {
        self.first.bits().min(self.last.bits())
    }

    /// Each of the unit's projections, with its format.
    pub fn of(self, unit: &Unit) -> impl Iterator<Item = (&Linear, Format)> {
        unit.linears().into_iter().zip([self.first, self.last])
    }
}

impl From<Format> for UnitFormat {
    fn from(format: Format) -> Self {
        Self { first: format, last: format }
    }
}

impl fmt::Display for UnitFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { first, last } = self;
        if first == last { first.fmt(formatter) } else { formatter.pad(&format!("{first}+{last}")) }
    }
}
