//! What comes before a GGUF file's data: keys with values, and a record of each tensor.

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BufMut};
use indexmap::IndexMap;
use latentq_codec::ggml::BlockType;

const MAGIC: &[u8; 4] = b"GGUF";
const VERSION: u32 = 3;
const MAX_RANK: u32 = 4;
/// Of the data's start and of each tensor.
pub const ALIGNMENT: usize = 32;

/// A key's value, in the types that we write.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// A size or an id.
    U32(u32),
    /// A token's kind, or a section of a rope.
    I32(i32),
    /// A number.
    F32(f32),
    /// True or false.
    Flag(bool),
    /// A string.
    Text(String),
    /// Values of one of the types above. An empty list is one of strings.
    List(Vec<Value>),
}

/// Keys and their values, in order.
pub type Metadata = IndexMap<String, Value>;

macro_rules! values_from {
    ($($source:ty => $convert:expr),*) => {
        $(impl From<$source> for Value {
            fn from(value: $source) -> Self {
                $convert(value)
            }
        })*
    };
}
values_from!(u32 => Self::U32, i32 => Self::I32, f32 => Self::F32, bool => Self::Flag, String => Self::Text);
values_from!(&str => |text: &str| Self::Text(text.into()), usize => |size: usize| Self::U32(size as u32));

impl<T: Into<Value>> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.put_u64_le(text.len() as u64);
    out.put_slice(text.as_bytes());
}

fn get_text(input: &mut &[u8]) -> Result<String> {
    let length = input.try_get_u64_le()? as usize;
    Ok(str::from_utf8(input.split_off(..length).context("a string runs past the end")?)?.into())
}

impl Value {
    const TEXT: u32 = 8;

    /// Its text, if it is one.
    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    fn type_id(&self) -> u32 {
        match self {
            Self::U32(_) => 4,
            Self::I32(_) => 5,
            Self::F32(_) => 6,
            Self::Flag(_) => 7,
            Self::Text(_) => Self::TEXT,
            Self::List(_) => 9,
        }
    }

    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::U32(value) => out.put_u32_le(*value),
            Self::I32(value) => out.put_i32_le(*value),
            Self::F32(value) => out.put_f32_le(*value),
            Self::Flag(value) => out.put_u8(u8::from(*value)),
            Self::Text(text) => put_text(out, text),
            Self::List(items) => {
                out.put_u32_le(items.first().map_or(Self::TEXT, Self::type_id));
                out.put_u64_le(items.len() as u64);
                items.iter().for_each(|item| item.put(out));
            }
        }
    }

    fn get(type_id: u32, may_be_list: bool, input: &mut &[u8]) -> Result<Self> {
        Ok(match type_id {
            4 => Self::U32(input.try_get_u32_le()?),
            5 => Self::I32(input.try_get_i32_le()?),
            6 => Self::F32(input.try_get_f32_le()?),
            7 => Self::Flag(input.try_get_u8()? != 0),
            Self::TEXT => Self::Text(get_text(input)?),
            9 if may_be_list => {
                let (type_id, count) = (input.try_get_u32_le()?, input.try_get_u64_le()?);
                ensure!(count <= input.len().min(1 << 24) as u64, "a list runs past the end");
                Self::List((0..count).map(|_| Self::get(type_id, false, input)).collect::<Result<_>>()?)
            }
            _ => bail!("a value has type {type_id}"),
        })
    }
}

/// Where a tensor is, and what it holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub name: String,
    pub kind: BlockType,
    /// Outermost first. The file has it the other way round.
    pub shape: Vec<usize>,
    /// From the start of the data.
    pub offset: u64,
}

impl Record {
    pub fn bytes(&self) -> usize {
        self.kind.bytes(self.shape.iter().product())
    }

    fn get(input: &mut &[u8]) -> Result<Self> {
        let (name, rank) = (get_text(input)?, input.try_get_u32_le()?);
        ensure!((1..=MAX_RANK).contains(&rank), "tensor `{name}` has {rank} dimensions");
        let mut shape = (0..rank).map(|_| Ok(input.try_get_u64_le()? as usize)).collect::<Result<Vec<_>>>()?;
        let (id, offset) = (input.try_get_u32_le()?, input.try_get_u64_le()?);
        let kind = BlockType::ALL.into_iter().find(|kind| *kind as u32 == id);
        let kind = kind.with_context(|| format!("tensor `{name}` has ggml type {id}"))?;
        let bytes = shape.iter().try_fold(size_of::<f32>(), |product, &size| product.checked_mul(size));
        let is_sound = bytes.is_some_and(|bytes| bytes > 0) && shape[0].is_multiple_of(kind.block().0);
        ensure!(is_sound, "tensor `{name}` has the sizes {shape:?}");
        shape.reverse();
        Ok(Self { name, kind, shape, offset })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Header {
    pub metadata: Metadata,
    pub records: Vec<Record>,
}

impl Header {
    /// Its bytes, padded up to the data.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.put_u32_le(VERSION);
        out.put_u64_le(self.records.len() as u64);
        out.put_u64_le(self.metadata.len() as u64);
        for (key, value) in &self.metadata {
            put_text(&mut out, key);
            out.put_u32_le(value.type_id());
            value.put(&mut out);
        }
        for record in &self.records {
            put_text(&mut out, &record.name);
            out.put_u32_le(record.shape.len() as u32);
            record.shape.iter().rev().for_each(|&size| out.put_u64_le(size as u64));
            out.put_u32_le(record.kind as u32);
            out.put_u64_le(record.offset);
        }
        out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
        out
    }

    /// The header at the start of `file`, and where the data starts.
    pub fn parse(file: &[u8]) -> Result<(Self, usize)> {
        let input = &mut file.strip_prefix(MAGIC).context("it does not start with `GGUF`")?;
        let (version, tensors, keys) = (input.try_get_u32_le()?, input.try_get_u64_le()?, input.try_get_u64_le()?);
        ensure!(version == VERSION, "it has version {version}");
        let pair = |_| Ok((get_text(input)?, Value::get(input.try_get_u32_le()?, true, input)?));
        let metadata = (0..keys).map(pair).collect::<Result<_>>()?;
        let records = (0..tensors).map(|_| Record::get(input)).collect::<Result<_>>()?;
        Ok((Self { metadata, records }, (file.len() - input.len()).next_multiple_of(ALIGNMENT)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn headers() -> impl Strategy<Value = Header> {
        let value = prop_oneof![
            any::<u32>().prop_map(Value::from),
            (-1e9f32..1e9).prop_map(Value::from),
            any::<bool>().prop_map(Value::from),
            ".{0,9}".prop_map(Value::from),
            prop::collection::vec(any::<i32>(), 1..5).prop_map(Value::from_iter),
            prop::collection::vec(".{0,4}", 0..5).prop_map(Value::from_iter),
        ];
        let record = (".{1,9}", prop::sample::select(&BlockType::ALL[..]), 1..9usize, any::<u64>())
            .prop_map(|(name, kind, rows, offset)| Record { name, kind, shape: vec![rows, 256], offset });
        (prop::collection::vec((".{1,9}", value), 0..6), prop::collection::vec(record, 0..4))
            .prop_map(|(pairs, records)| Header { metadata: pairs.into_iter().collect(), records })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn a_header_reads_back(header in headers()) {
            let bytes = header.to_bytes();
            prop_assert_eq!(Header::parse(&bytes).unwrap(), (header, bytes.len()));
        }

        #[test]
        fn a_damaged_header_is_refused_or_stays_within_the_file(
            header in headers(), at in any::<prop::sample::Index>(), byte in any::<u8>(), cut in any::<bool>()
        ) {
            let mut bytes = header.to_bytes();
            let at = at.index(bytes.len());
            if cut { bytes.truncate(at) } else { bytes[at] = byte }
            if let Ok((found, start)) = Header::parse(&bytes) {
                prop_assert!(start < bytes.len() + ALIGNMENT && found.records.iter().all(|record| record.bytes() > 0));
            }
        }
    }
}
