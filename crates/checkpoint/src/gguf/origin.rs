//! How a GGUF tensor follows from the source's, in a form that can be undone.

use std::borrow::Cow;

use latentq_codec::ggml::BlockType;
use num_integer::gcd;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::header::Record;

/// Stands for an expert's number in a source's name.
const EXPERT: &str = "{}";

/// Indices, as a list of nested loops: each has a start, and a count and a stride for every level.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order(Vec<(usize, Vec<[usize; 2]>)>);

impl Order {
    /// These indices and then those of more loops, the outermost first.
    pub fn then(mut self, start: usize, loops: &[[usize; 2]]) -> Self {
        self.0.push((start, loops.to_vec()));
        self
    }

    /// The indices of one nest of loops.
    pub fn of(start: usize, loops: &[[usize; 2]]) -> Self {
        Self::default().then(start, loops)
    }

    /// Its indices. With no loops, they are all those below `length`.
    fn indices(&self, length: usize) -> Vec<usize> {
        let nest = |(start, loops): &(usize, Vec<[usize; 2]>)| {
            loops.iter().fold(vec![*start], |starts, &[count, stride]| {
                starts.into_iter().flat_map(|start| (0..count).map(move |step| start + step * stride)).collect()
            })
        };
        if self.is_plain() { (0..length).collect() } else { self.0.iter().flat_map(nest).collect() }
    }

    /// The number of its indices, if none reaches `length` and there are no more than that.
    fn checked_count(&self, length: usize) -> Option<usize> {
        let mut total = if self.is_plain() { length } else { 0 };
        for (start, loops) in &self.0 {
            let (mut count, mut last) = (1usize, *start);
            for &[steps, stride] in loops {
                (count, last) =
                    (count.checked_mul(steps)?, last.checked_add(steps.checked_sub(1)?.checked_mul(stride)?)?);
            }
            total = total.checked_add(count).filter(|&total| total <= length && last < length)?;
        }
        Some(total)
    }

    /// The start and the length of each run of consecutive indices.
    fn runs(&self, length: usize) -> Vec<(usize, usize)> {
        self.indices(length).chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run.len())).collect()
    }

    fn is_plain(&self) -> bool {
        self.0.is_empty()
    }
}

/// What llama.cpp wants folded into a small tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Function {
    /// Nothing.
    Same,
    /// One is added.
    PlusOne,
    /// `-exp(x)`.
    NegativeExponential,
    /// It is multiplied by the `[1, width]` tensor of this name, which reads back as ones.
    Times(String),
}

impl Function {
    /// What is stored for `value`, apart from another tensor's factor.
    pub fn apply(&self, value: f32) -> f32 {
        match self {
            Self::Same | Self::Times(_) => value,
            Self::PlusOne => value + 1.0,
            Self::NegativeExponential => -value.exp(),
        }
    }

    pub(super) fn invert(&self, stored: f32) -> f32 {
        match self {
            Self::Same | Self::Times(_) => stored,
            Self::PlusOne => stored - 1.0,
            Self::NegativeExponential => f64::from(-stored).ln().max(f32::MIN.into()) as f32,
        }
    }
}

/// The source of a tensor. The default is that of a tensor that the source does not have.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    /// The name of a module or of a small tensor. With experts, `{}` stands for the number of each.
    pub source: String,
    /// The shape of that module or tensor. Its rows are as long as its last dimension, in two or three dimensions.
    pub shape: Vec<usize>,
    /// How many experts are stacked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub experts: Option<usize>,
    /// For a small tensor: the source's type, and what was folded in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub small: Option<(Dtype, Function)>,
    /// The source's rows that it takes.
    #[serde(skip_serializing_if = "Order::is_plain")]
    pub rows: Order,
    /// The order of the source's columns.
    #[serde(skip_serializing_if = "Order::is_plain")]
    pub columns: Order,
    /// Each band of this many rows is transposed. Columns then keep their order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transposed: Option<usize>,
}

impl Origin {
    /// The name that the modules of all experts share, from that of expert 0.
    pub fn pattern(first_expert: &str) -> String {
        let (before, after) = first_expert.rsplit_once(".0.").expect("the module of expert 0");
        format!("{before}.{EXPERT}.{after}")
    }

    /// The name of each piece: of every expert, or of the one source.
    pub(super) fn sources(&self) -> impl Iterator<Item = String> {
        (0..self.pieces()).map(|expert| self.source.replace(EXPERT, &expert.to_string()))
    }

    pub(super) fn pieces(&self) -> usize {
        self.experts.unwrap_or(1)
    }

    /// The source's rows and columns.
    fn size(&self) -> Option<[usize; 2]> {
        let size = self.shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size))?;
        let columns = if let [_, columns] | [_, _, columns] = self.shape[..] { columns } else { 1 };
        Some([size.checked_div(columns)?, columns])
    }

    /// The weights that it takes from one piece, unless it reaches outside the source.
    fn taken(&self) -> Option<usize> {
        let [rows, columns] = self.size()?;
        let rows = self.rows.checked_count(rows)?;
        let is_sound = self.columns.checked_count(columns)? == columns
            && self.transposed.is_none_or(|band| band > 0 && rows.is_multiple_of(band));
        is_sound.then_some(rows * columns)
    }

    /// Whether it gives exactly the tensor of `record`, in whole blocks.
    pub(super) fn fills(&self, record: &Record) -> bool {
        let size: usize = record.shape.iter().product();
        // No source is much larger than a tensor that is cut from it.
        let is_bounded = self.size().is_some_and(|[rows, columns]| rows * columns / 1024 <= size);
        is_bounded
            && self.taken().and_then(|taken| taken.checked_mul(self.pieces())) == Some(size)
            && self.whole_block().is_multiple_of(record.kind.block().0)
    }

    /// The longest blocks that stay whole. A tensor type fits if its blocks divide this.
    pub fn whole_block(&self) -> usize {
        let [_, columns] = self.size().expect("a checked origin");
        let runs =
            self.columns.runs(columns).into_iter().fold(0, |block, (start, length)| gcd(block, gcd(start, length)));
        if self.transposed.is_some() { 1 } else { runs }
    }

    /// Whether the tensor has the source's rows as they are.
    pub(super) fn keeps_order(&self) -> bool {
        self.rows.is_plain() && self.columns.is_plain() && self.transposed.is_none()
    }

    /// Gives `visit` the range of the source's bytes that comes next, until the piece is complete.
    fn walk(&self, kind: BlockType, mut visit: impl FnMut(std::ops::Range<usize>)) {
        let [rows, columns] = self.size().expect("a checked origin");
        let mut run = |row: usize, (start, length): (usize, usize)| {
            visit(kind.bytes(row * columns + start)..kind.bytes(row * columns + start + length));
        };
        let (rows, runs) = (self.rows.indices(rows), self.columns.runs(columns));
        match self.transposed {
            None => rows.iter().for_each(|&row| runs.iter().for_each(|&columns| run(row, columns))),
            Some(band) => rows.chunks(band).for_each(|band| {
                (0..columns).for_each(|column| band.iter().for_each(|&row| run(row, (column, 1))));
            }),
        }
    }

    /// One piece of the tensor, from the whole source in blocks of `kind`.
    pub(super) fn arrange<'a>(&self, kind: BlockType, source: &'a [u8]) -> Cow<'a, [u8]> {
        if self.keeps_order() {
            return source.into();
        }
        let mut piece = Vec::with_capacity(source.len());
        self.walk(kind, |range| piece.extend_from_slice(&source[range]));
        piece.into()
    }

    /// Puts a piece's blocks back where [`Origin::arrange`] took them from.
    pub(super) fn put_back(&self, kind: BlockType, mut piece: &[u8], source: &mut [u8]) {
        self.walk(kind, |range| {
            let next = piece.split_off(..range.len()).expect("a checked origin");
            source[range].copy_from_slice(next);
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn any_origin_is_refused_or_takes_what_it_says(
            start in 0..9usize,
            loops in prop::collection::vec(
                prop::array::uniform2(prop_oneof![9 => 0..6usize, 1 => Just(usize::MAX)]), 0..3
            ),
            transposed in prop::option::of(0..4usize),
        ) {
            let origin = Origin { shape: vec![24, 3], rows: Order::of(start, &loops), transposed, ..Origin::default() };
            let source: Vec<u8> = (1..=24 * 3 * 2).collect();
            if let Some(taken) = origin.taken() {
                let (piece, mut back) = (origin.arrange(BlockType::F16, &source), vec![0; source.len()]);
                prop_assert_eq!(piece.len(), 2 * taken);
                origin.put_back(BlockType::F16, &piece, &mut back);
                prop_assert!(back.iter().zip(&source).all(|(back, source)| *back == 0 || back == source));
                prop_assert_eq!(origin.arrange(BlockType::F16, &back), piece);
            }
        }
    }
}
