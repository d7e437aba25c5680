//! Writes a folder's files and keeps the hash of everything written.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use rayon::prelude::*;

use crate::checkpoint::INDEX;
use crate::manifest::Hashes;
use crate::mapping::Mapping;
use crate::places::{SizedFile, cannot_write};
use crate::shard_plan::PlannedShard;
use crate::side_files::side_files;
use crate::{Checkpoint, Place, Places, ShardPlan, Tensor, digest};

/// Fills planned shards, in any order and from any thread.
pub struct Writer {
    folder: PathBuf,
    plan: ShardPlan,
    shards: Vec<SizedFile>,
    tensor_hashes: Vec<OnceLock<String>>,
    file_hashes: BTreeMap<String, String>,
}

/// Writes a whole file and waits until it is on the disk.
pub(crate) fn write_synced(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let mut file = File::create(path)?;
        file.write_all(bytes)?;
        file.sync_all()
    };
    write().with_context(|| cannot_write(path))
}

impl Writer {
    /// Starts the planned files in an existing folder. Tensors that an earlier run wrote stay, and all else goes.
    ///
    /// Until [`Writer::finish`] the files have no headers, so nothing loads them.
    pub fn create(folder: &Path, plan: ShardPlan) -> Result<Self> {
        for entry in folder.read_dir().with_context(|| cannot_write(folder))?.flatten() {
            let (path, is_shard) = (entry.path(), plan.shards.iter().any(|shard| entry.file_name() == *shard.name));
            if !is_shard {
                fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path)).with_context(|| cannot_write(&path))?;
            }
        }
        let open = |shard: &PlannedShard| {
            SizedFile::open(&folder.join(&shard.name), shard.header.len() as u64 + shard.data_bytes)
        };
        let shards = plan.shards.iter().map(open);
        let (shards, index) = (shards.collect::<Result<_>>()?, plan.index());
        let tensor_hashes = vec![OnceLock::new(); plan.slots.len()];
        let mut writer = Self { folder: folder.into(), plan, shards, tensor_hashes, file_hashes: BTreeMap::new() };
        if let Some(index) = index {
            writer.write_file(INDEX, index.as_bytes())?;
        }
        Ok(writer)
    }

    /// Writes a planned tensor, once.
    pub fn write(&self, tensor: &Tensor) -> Result<()> {
        let place = self.place(tensor.name()).with_context(|| format!("{tensor} was not planned"))?;
        place.fill(tensor.name(), &tensor.bytes, tensor.digest().into())
    }

    fn place(&self, name: &str) -> Option<Place<'_>> {
        let (index, _, slot) = self.plan.slots.get_full(name)?;
        let offset = self.plan.shards[slot.shard].header.len() as u64 + slot.offset;
        Some(Place {
            file: &self.shards[slot.shard],
            offset,
            bytes: slot.bytes as usize,
            hash: &self.tensor_hashes[index],
        })
    }

    /// Writes a file that holds no tensors. `name` is relative, with `/` between folders.
    pub fn write_file(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.file_hashes.insert(name.into(), digest(bytes));
        write_synced(&self.folder.join(name), bytes)
    }

    /// Takes over a checkpoint's side files, and gives a note on any that it leaves behind.
    pub fn copy_side_files(&mut self, source: &Checkpoint) -> Result<Option<String>> {
        if let Some(file) = source.gguf() {
            return file
                .side_files()
                .try_for_each(|(name, text)| self.write_file(name, text.as_bytes()))
                .map(|()| None);
        }
        let (taken, left) = side_files(source)?;
        for name in taken {
            self.write_file(&name, Mapping::open(&source.folder.join(&name))?.as_ref())?;
        }
        let note =
            || format!("Not copied, as other forms of the weights or links out of the model: {}", left.join(", "));
        Ok((!left.is_empty()).then(note))
    }

    /// Waits until the tensors written so far are on the disk. Writing may go on meanwhile.
    pub fn sync(&self) -> Result<()> {
        self.shards.iter().try_for_each(SizedFile::sync)
    }

    /// Writes the headers, and gives the hashes of all that was written. It fails if a planned tensor was not.
    pub fn finish(&self) -> Result<Hashes> {
        let tensors = self.plan.slots.keys().zip(&self.tensor_hashes).map(|(name, hash)| {
            Ok((name.clone(), hash.get().with_context(|| format!("tensor `{name}` was never written"))?.clone()))
        });
        let tensors = tensors.collect::<Result<_>>()?;
        self.shards.iter().zip(&self.plan.shards).try_for_each(|(file, shard)| file.write_at(0, &shard.header))?;
        Ok(Hashes {
            headers: self.plan.shards.par_iter().map(|shard| (shard.name.clone(), digest(&shard.header))).collect(),
            files: self.file_hashes.clone(),
            tensors,
        })
    }
}

impl Places for Writer {
    fn places(&self, name: &str) -> Option<Vec<Place<'_>>> {
        self.place(name).map(|place| vec![place])
    }
}
