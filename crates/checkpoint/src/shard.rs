//! One mapped weight file.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;

use crate::mapping::Mapping;
use crate::{Tensor, shard_header};

pub struct Shard {
    pub name: String,
    /// The length prefix and the JSON.
    pub header: Bytes,
    pub mapping: Mapping,
}

impl Shard {
    /// Maps a file whose header is not yet known, and gives all of its bytes.
    pub fn map(path: &Path, name: &str) -> Result<(Self, Bytes)> {
        let mapping = Mapping::open(path)?;
        Ok((Self { name: name.into(), header: Bytes::new(), mapping: mapping.clone() }, Bytes::from_owner(mapping)))
    }

    /// Maps a safetensors file and checks its header. Tensors come in the order of their data.
    pub fn open(folder: &Path, name: &str) -> Result<(Self, Vec<Tensor>)> {
        let path = folder.join(name);
        let (shard, bytes) = Self::map(&path, name)?;
        let (start, entries) = shard_header::parse(&bytes).with_context(|| {
            if bytes.starts_with(b"version https://git-lfs") {
                format!("{} is a Git LFS pointer; run `git lfs pull`", path.display())
            } else {
                format!("{} is truncated or damaged; download it again", path.display())
            }
        })?;
        shard.mapping.release_pages();
        let file = Arc::<str>::from(path.display().to_string());
        let tensors = entries.into_iter().map(|(spec, place)| Tensor::in_file(spec, bytes.slice(place), file.clone()));
        Ok((Self { header: bytes.slice(..start), ..shard }, tensors.collect()))
    }

    pub fn bytes(&self) -> u64 {
        self.mapping.as_ref().len() as u64
    }
}
