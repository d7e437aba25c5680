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
use crate::{ShardPlan, Tensor, digest};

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
    /// Starts the planned files in an existing folder.
    pub fn create(folder: &Path, plan: ShardPlan) -> Result<Self> {
        let shards = plan.shards.iter().map(|shard| {
            let path = folder.join(&shard.name);
            let started = File::create(&path).and_then(|mut file| file.write_all(&shard.header).map(|()| file));
            started.map(Mutex::new).with_context(|| cannot_write(&path))
        });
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
        let (shard, mut file) =
            (&self.plan.shards[place.shard], self.shards[place.shard].lock().expect("no panic while writing"));
        let written = file
            .seek(SeekFrom::Start(shard.header.len() as u64 + place.offset))
            .and_then(|_| file.write_all(&tensor.bytes));
        written.with_context(|| cannot_write(&self.folder.join(&shard.name)))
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

    /// The hashes of all that was written. It fails if a planned tensor was not.
    pub fn hashes(&self) -> Result<Hashes> {
        let tensors = self.plan.places.keys().zip(&self.tensor_hashes).map(|(name, hash)| {
            Ok((name.clone(), hash.get().with_context(|| format!("tensor `{name}` was never written"))?.clone()))
        });
        Ok(Hashes {
            headers: self.plan.shards.par_iter().map(|shard| (shard.name.clone(), digest(&shard.header))).collect(),
            files: self.file_hashes.clone(),
            tensors: tensors.collect::<Result<_>>()?,
        })
    }
}
