//! The places of an output in the making, from which a later run can take over what an earlier one wrote.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use positioned_io::{RandomAccessFile, ReadAt, WriteAt};
use rayon::prelude::*;

use crate::digest;

pub(crate) fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; check the free space and the permissions", path.display())
}

/// A file that has its full size from the start, and that any thread may write or sync meanwhile.
pub(crate) struct SizedFile {
    pub path: PathBuf,
    data: RandomAccessFile,
    for_syncing: File,
}

impl SizedFile {
    /// Keeps whatever the file already holds.
    pub fn open(path: &Path, bytes: u64) -> Result<Self> {
        let open = || {
            let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            file.set_len(bytes)?;
            anyhow::Ok(Self {
                path: path.into(),
                for_syncing: file.try_clone()?,
                data: RandomAccessFile::try_new(file)?,
            })
        };
        open().with_context(|| cannot_write(path))
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        (&self.data).write_all_at(offset, bytes).with_context(|| cannot_write(&self.path))
    }

    pub fn sync(&self) -> Result<()> {
        self.for_syncing.sync_all().with_context(|| cannot_write(&self.path))
    }
}

/// A run of bytes in a file, and their hash once they are written.
pub struct Place<'a> {
    pub(crate) file: &'a SizedFile,
    pub(crate) offset: u64,
    pub(crate) bytes: usize,
    pub(crate) hash: &'a OnceLock<String>,
}

impl Place<'_> {
    /// Writes all of it, once.
    pub(crate) fn fill(&self, name: &str, bytes: &[u8], hash: String) -> Result<()> {
        ensure!(bytes.len() == self.bytes, "`{name}` is not what was planned");
        ensure!(self.hash.set(hash).is_ok(), "`{name}` was written twice");
        self.file.write_at(self.offset, bytes)
    }

    fn hash_in_file(&self) -> Option<String> {
        let mut bytes = vec![0; self.bytes];
        self.file.data.read_exact_at(self.offset, &mut bytes).ok().map(|()| digest(&bytes))
    }
}

/// A writer that has a place for everything before it starts.
pub trait Places: Sync {
    /// Where what is written under `name` goes, if it was planned.
    fn places(&self, name: &str) -> Option<Vec<Place<'_>>>;

    /// One hash of what was written under some names, if all were.
    fn hash_of(&self, names: &[&str]) -> Option<String> {
        let hashes = places_of(self, names)?.into_iter().map(|place| place.hash.get().map(String::as_str));
        Some(digest(hashes.collect::<Option<String>>()?.as_bytes()))
    }

    /// Counts some names as written, if what the file holds for them has this [`Places::hash_of`].
    fn recover(&self, names: &[&str], hash: &str) -> bool {
        let Some(places) = places_of(self, names) else { return false };
        let Some(hashes) = places.par_iter().map(Place::hash_in_file).collect::<Option<Vec<_>>>() else { return false };
        digest(hashes.concat().as_bytes()) == hash
            && places.iter().zip(hashes).all(|(place, hash)| place.hash.set(hash).is_ok())
    }
}

fn places_of<'a>(writer: &'a (impl Places + ?Sized), names: &[&str]) -> Option<Vec<Place<'a>>> {
    Some(names.iter().map(|name| writer.places(name)).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}
