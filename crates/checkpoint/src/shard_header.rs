//! The header of a safetensors file.
//!
//! The safetensors crate's reader buffers whatever the JSON holds, lets the last of two equal names win, and does not
//! say which tensor is at fault.

use std::collections::HashSet;
use std::fmt;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use arrayvec::ArrayVec;
use safetensors::Dtype;
use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::Spec;

const PREFIX: usize = size_of::<u64>();
/// The format's own limit.
const MAX_BYTES: u64 = 100_000_000;
const MAX_RANK: usize = 8;

#[derive(Deserialize)]
struct Entry {
    dtype: Dtype,
    shape: ArrayVec<usize, MAX_RANK>,
    data_offsets: [usize; 2],
}

/// Each tensor with the range of its bytes.
type Places = Vec<(Spec, Range<usize>)>;

struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = Places;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            let Entry { dtype, shape, data_offsets: [start, end] } =
                map.next_value().map_err(|error| A::Error::custom(format_args!("tensor `{name}`: {error}")))?;
            entries.push((Spec { name, dtype, shape: shape.to_vec() }, start..end));
        }
        Ok(entries)
    }
}

/// Whether a tensor takes exactly `bytes`. Even an empty one must have sizes whose product does not overflow.
fn fills(spec: &Spec, bytes: Option<usize>) -> bool {
    let bound = spec.shape.iter().try_fold(spec.dtype.bitsize(), |product, &size| product.checked_mul(size.max(1)));
    bound.is_some() && bytes.and_then(|bytes| bytes.checked_mul(8)) == Some(spec.size() * spec.dtype.bitsize())
}

/// Where a file's data starts, and each tensor with its place in the file, in the order of the data.
pub fn parse(file: &[u8]) -> Result<(usize, Places)> {
    let (length, rest) = file.split_first_chunk::<PREFIX>().context("it has no header")?;
    let length = u64::from_le_bytes(*length);
    ensure!(length <= MAX_BYTES, "its header claims {length} bytes, and the limit is {MAX_BYTES}");
    let (json, data) = rest.split_at_checked(length as usize).context("it ends within its header")?;
    let mut parser = serde_json::Deserializer::from_slice(json);
    let mut entries = parser.deserialize_map(Entries)?;
    parser.end()?;

    entries.sort_unstable_by(|(a, x), (b, y)| (x.start, x.end, &a.name).cmp(&(y.start, y.end, &b.name)));
    let (mut names, mut end) = (HashSet::with_capacity(entries.len()), 0);
    for (spec @ Spec { name, dtype, shape }, place) in &entries {
        ensure!(names.insert(name), "it lists tensor `{name}` twice");
        ensure!(fills(spec, place.end.checked_sub(place.start)), "tensor `{name}`, {dtype} {shape:?}, is at {place:?}");
        ensure!(place.start >= end, "tensor `{name}` overlaps the one before it");
        ensure!(place.start == end, "there is a gap before tensor `{name}`");
        ensure!(place.end <= data.len(), "it ends within tensor `{name}`");
        end = place.end;
    }
    ensure!(end == data.len(), "{} bytes follow its last tensor", data.len() - end);
    let start = PREFIX + json.len();
    entries.iter_mut().for_each(|(_, place)| *place = start + place.start..start + place.end);
    Ok((start, entries))
}
