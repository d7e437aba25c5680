//! Where every tensor of an output goes, fixed before any is computed.

use std::cmp::Reverse;
use std::io::Write;

use indexmap::IndexMap;
use rayon::prelude::*;
use serde_json::json;

use crate::Spec;
use crate::checkpoint::SINGLE_SHARD;

/// The data in one weight file, unless a single tensor is larger.
pub const DEFAULT_SHARD_BYTES: u64 = 5_000_000_000;
/// Keeps a header well under the 100 MB that safetensors readers accept.
const MAX_SHARD_TENSORS: usize = 200_000;
/// A CPU multiplies mapped weights half again as fast when its loads do not straddle cache lines.
const LINE: usize = 64;

pub(crate) struct PlannedShard {
    pub name: String,
    /// The length prefix and the JSON.
    pub header: Vec<u8>,
    pub data_bytes: u64,
}

pub(crate) struct Slot {
    pub shard: usize,
    /// From the start of the shard's data.
    pub offset: u64,
    pub bytes: u64,
}

/// The weight files of an output. Knowing it gives the exact size, and lets tensors be written in any order.
pub struct ShardPlan {
    pub(crate) shards: Vec<PlannedShard>,
    pub(crate) slots: IndexMap<String, Slot>,
}

impl ShardPlan {
    /// Fills shards with tensors in the order given.
    pub fn new(specs: Vec<Spec>, shard_bytes: u64) -> Self {
        let (mut slots, mut groups, mut filled) = (IndexMap::with_capacity(specs.len()), vec![Vec::new()], 0);
        for spec in specs {
            let count = groups.last().map_or(0, Vec::len);
            if count > 0 && (filled + spec.bytes() > shard_bytes || count == MAX_SHARD_TENSORS) {
                groups.push(Vec::new());
                filled = 0;
            }
            filled += spec.bytes();
            groups.last_mut().expect("never empty").push(spec);
        }
        // Round sizes first, so that each tensor starts on a multiple of what divides its size, up to a cache line.
        groups
            .iter_mut()
            .for_each(|group| group.sort_by_key(|spec| Reverse((spec.bytes() | LINE as u64).trailing_zeros())));
        let name = |index: usize| match groups.len() {
            1 => SINGLE_SHARD.to_owned(),
            count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
        };
        let shards = groups.par_iter().enumerate().map(|(index, group)| PlannedShard {
            name: name(index),
            header: header(group).expect("writing to memory"),
            data_bytes: group.iter().map(Spec::bytes).sum(),
        });
        let shards = shards.collect();
        for (shard, group) in groups.into_iter().enumerate() {
            let mut offset = 0;
            for spec in group {
                let bytes = spec.bytes();
                assert!(slots.insert(spec.name, Slot { shard, offset, bytes }).is_none(), "two tensors share a name");
                offset += bytes;
            }
        }
        Self { shards, slots }
    }

    /// What comes before the data in a file of one tensor.
    pub fn lone_header(spec: Spec) -> Vec<u8> {
        header(&[spec]).expect("writing to memory")
    }

    /// The total size of the weight files.
    pub fn bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.header.len() as u64 + shard.data_bytes).sum()
    }

    /// The text of the index, unless there is only one file.
    pub(crate) fn index(&self) -> Option<String> {
        (self.shards.len() > 1).then(|| {
            let total: u64 = self.shards.iter().map(|shard| shard.data_bytes).sum();
            let map: IndexMap<_, _> =
                self.slots.iter().map(|(name, slot)| (name, &self.shards[slot.shard].name)).collect();
            format!("{:#}\n", json!({"metadata": {"total_size": total}, "weight_map": map}))
        })
    }
}

/// Written here because the safetensors crate wants all data at once.
fn header(specs: &[Spec]) -> std::io::Result<Vec<u8>> {
    const PREFIX: usize = size_of::<u64>();
    let (mut header, mut start) = (vec![0; PREFIX], 0);
    header.extend(br#"{"__metadata__":{"format":"pt"}"#);
    for spec in specs {
        let (end, name, shape) = (start + spec.bytes(), json!(spec.name), json!(spec.shape));
        write!(header, r#",{name}:{{"dtype":"{}","shape":{shape},"data_offsets":[{start},{end}]}}"#, spec.dtype)?;
        start = end;
    }
    header.push(b'}');
    header.resize(header.len().next_multiple_of(LINE), b' ');
    let length = (header.len() - PREFIX) as u64;
    header[..PREFIX].copy_from_slice(&length.to_le_bytes());
    Ok(header)
}
