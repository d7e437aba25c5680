//! One mapped weight file.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use memmap2::Mmap;
use safetensors::SafeTensors;

use crate::{Spec, Tensor};

#[derive(Clone)]
struct SharedMap(Arc<Mmap>);

impl AsRef<[u8]> for SharedMap {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub struct Shard {
    pub name: String,
    /// The length prefix and the JSON.
    pub header: Bytes,
    map: SharedMap,
}

impl Shard {
    /// Maps a file whose header is not yet known, and gives all of its bytes.
    pub fn map(path: &Path, name: &str) -> Result<(Self, Bytes)> {
        let file = File::open(path).with_context(|| format!("cannot open {}; download it again", path.display()))?;
        // SAFETY: checkpoints are not written while they are read, which the docs state as a limit.
        let map = unsafe { Mmap::map(&file) }.with_context(|| format!("cannot map {}", path.display()))?;
        let map = SharedMap(Arc::new(map));
        Ok((Self { name: name.into(), header: Bytes::new(), map: map.clone() }, Bytes::from_owner(map)))
    }

    /// Maps a safetensors file and checks its header. Tensors come in the order of their data.
    pub fn open(folder: &Path, name: &str) -> Result<(Self, Vec<Tensor>)> {
        let path = folder.join(name);
        let (shard, bytes) = Self::map(&path, name)?;
        let (json_length, metadata) = SafeTensors::read_metadata(&bytes).with_context(|| {
            if bytes.starts_with(b"version https://git-lfs") {
                format!("{} is a Git LFS pointer; run `git lfs pull`", path.display())
            } else {
                format!("{} is truncated or damaged; download it again", path.display())
            }
        })?;
        let (start, file) = (size_of::<u64>() + json_length, Arc::<str>::from(path.display().to_string()));
        let mut entries: Vec<_> = metadata.tensors().into_iter().collect();
        entries.sort_unstable_by(|(a, a_info), (b, b_info)| (a_info.data_offsets, a).cmp(&(b_info.data_offsets, b)));
        let tensors = entries.into_iter().map(|(name, info)| {
            let data = bytes.slice(start + info.data_offsets.0..start + info.data_offsets.1);
            Tensor::in_file(Spec { name, dtype: info.dtype, shape: info.shape.clone() }, data, file.clone())
        });
        Ok((Self { header: bytes.slice(..start), ..shard }, tensors.collect()))
    }

    pub fn bytes(&self) -> u64 {
        self.map.0.len() as u64
    }

    pub fn release_pages(&self) {
        // SAFETY: the map is shared and read-only, so dropped pages come back with the same contents.
        #[cfg(unix)]
        drop(unsafe { self.map.0.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) });
    }
}
