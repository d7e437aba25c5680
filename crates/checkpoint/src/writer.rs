//! Writes a folder's files and keeps the hash of everything written.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use crate::checkpoint::INDEX;
use crate::manifest::Hashes;
use crate::mapping::Mapping;
use crate::places::open_sized;
use crate::shard_plan::PlannedShard;
use crate::{Place, Places, ShardPlan, Tensor, digest};

/// Fills planned shards, in any order and from any thread.
pub struct Writer {
    folder: PathBuf,
    plan: ShardPlan,
    shards: Vec<Mutex<File>>,
    tensor_hashes: Vec<OnceLock<String>>,
    file_hashes: BTreeMap<String, String>,
}

pub(crate) fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; check the free space and the permissions", path.display())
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
        let open =
            |shard: &PlannedShard| open_sized(&folder.join(&shard.name), shard.header.len() as u64 + shard.data_bytes);
        let shards = plan.shards.iter().map(open);
        let (shards, index) = (shards.collect::<Result<_>>()?, plan.index());
        let tensor_hashes = vec![OnceLock::new(); plan.places.len()];
        let mut writer = Self { folder: folder.into(), plan, shards, tensor_hashes, file_hashes: BTreeMap::new() };
        if let Some(index) = index {
            writer.write_file(INDEX, index.as_bytes())?;
        }
        Ok(writer)
    }

    /// Writes a planned tensor, once.
    pub fn write(&self, tensor: &Tensor) -> Result<()> {
        let (index, _, place) =
            self.plan.places.get_full(tensor.name()).with_context(|| format!("{tensor} was not planned"))?;
        let is_new = self.tensor_hashes[index].set(tensor.digest().into()).is_ok();
        ensure!(is_new && place.bytes == tensor.spec.bytes(), "{tensor} is not what was planned");
        self.write_at(place.shard, self.plan.shards[place.shard].header.len() as u64 + place.offset, &tensor.bytes)
    }

    fn write_at(&self, shard: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut file = self.shards[shard].lock().expect("no panic while writing");
        let written = file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(bytes));
        written.with_context(|| cannot_write(&self.folder.join(&self.plan.shards[shard].name)))
    }

    /// Writes a file that holds no tensors. `name` is relative, with `/` between folders.
    pub fn write_file(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.file_hashes.insert(name.into(), digest(bytes));
        write_synced(&self.folder.join(name), bytes)
    }

    /// Does the same with the contents of another file, of any size.
    pub fn copy_file(&mut self, name: &str, from: &Path) -> Result<()> {
        self.write_file(name, Mapping::open(from)?.as_ref())
    }

    /// Waits until the tensors written so far are on the disk. Writing may go on meanwhile.
    pub fn sync(&self) -> Result<()> {
        self.shards.iter().zip(&self.plan.shards).try_for_each(|(file, shard)| {
            let file = file.lock().expect("no panic while writing").try_clone();
            file.and_then(|file| file.sync_all()).with_context(|| cannot_write(&self.folder.join(&shard.name)))
        })
    }

    /// Writes the headers, and gives the hashes of all that was written. It fails if a planned tensor was not.
    pub fn finish(&self) -> Result<Hashes> {
        let tensors = self.plan.places.keys().zip(&self.tensor_hashes).map(|(name, hash)| {
            Ok((name.clone(), hash.get().with_context(|| format!("tensor `{name}` was never written"))?.clone()))
        });
        let tensors = tensors.collect::<Result<_>>()?;
        self.plan.shards.iter().enumerate().try_for_each(|(at, shard)| self.write_at(at, 0, &shard.header))?;
        Ok(Hashes {
            headers: self.plan.shards.par_iter().map(|shard| (shard.name.clone(), digest(&shard.header))).collect(),
            files: self.file_hashes.clone(),
            tensors,
        })
    }
}

impl Places for Writer {
    fn places(&self, name: &str) -> Option<Vec<Place<'_>>> {
        let (index, _, place) = self.plan.places.get_full(name)?;
        let (file, start) = (&self.shards[place.shard], self.plan.shards[place.shard].header.len() as u64);
        Some(vec![Place {
            file,
            offset: start + place.offset,
            bytes: place.bytes as usize,
            hash: &self.tensor_hashes[index],
        }])
    }
}
