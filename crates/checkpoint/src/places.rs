//! The places of an output in the making, from which a later run can take over what an earlier one wrote.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result};
use rayon::prelude::*;

use crate::digest;
use crate::writer::cannot_write;

/// Gives a file its full size, and keeps whatever it already holds.
pub(crate) fn open_sized(path: &Path, bytes: u64) -> Result<Mutex<File>> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
    file.and_then(|file| file.set_len(bytes).map(|()| Mutex::new(file))).with_context(|| cannot_write(path))
}

/// A run of bytes in a file, and their hash once they are written.
pub struct Place<'a> {
    pub(crate) file: &'a Mutex<File>,
    pub(crate) offset: u64,
    pub(crate) bytes: usize,
    pub(crate) hash: &'a OnceLock<String>,
}

impl Place<'_> {
    fn hash_in_file(&self) -> Option<String> {
        let (mut bytes, mut file) = (vec![0; self.bytes], self.file.lock().expect("no panic while writing"));
        file.seek(SeekFrom::Start(self.offset)).and_then(|_| file.read_exact(&mut bytes)).ok()?;
        drop(file);
        Some(digest(&bytes))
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
