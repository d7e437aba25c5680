//! Fills a planned GGUF file, module by module, in any order and from any thread.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result, ensure};
use latentq_codec::ggml::BlockType;

use super::header::{ALIGNMENT, Header, Record};
use super::{CHECKSUM, HASHES, Metadata, ORIGINS, Origin};
use crate::digest;
use crate::manifest::BLANK_CHECKSUM;
use crate::writer::cannot_write;

/// A tensor to be written.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Its name in the file.
    pub name: String,
    /// Its type.
    pub kind: BlockType,
    /// Its sizes, outermost first.
    pub shape: Vec<usize>,
    /// What it is made from.
    pub origin: Origin,
}

/// A GGUF file in the making.
pub struct Writer {
    path: PathBuf,
    file: Mutex<File>,
    header: Header,
    data_start: u64,
    origins: Vec<Origin>,
    /// For each source, the tensors that it goes into and which piece of them it is.
    places: HashMap<String, Vec<(usize, usize)>>,
    hashes: Vec<Vec<OnceLock<String>>>,
}

impl Writer {
    /// Starts a file that has its full size at once. Until [`Writer::finish`] it has no header, so nothing loads it.
    pub fn create(path: &Path, mut metadata: Metadata, entries: Vec<Entry>) -> Result<Self> {
        let (mut records, mut origins, mut places, mut end) = (Vec::new(), Vec::new(), HashMap::<_, Vec<_>>::new(), 0);
        for (index, Entry { name, kind, shape, origin }) in entries.into_iter().enumerate() {
            let record = Record { name, kind, shape, offset: end };
            if origin.source.is_empty() {
                places.insert(record.name.clone(), vec![(index, 0)]);
            } else {
                ensure!(origin.fills(&record), "`{}` cannot be stored as {kind} {:?}", origin.source, record.shape);
                origin
                    .sources()
                    .zip(0..)
                    .for_each(|(name, piece)| places.entry(name).or_default().push((index, piece)));
            }
            end += record.bytes().next_multiple_of(ALIGNMENT) as u64;
            records.push(record);
            origins.push(origin);
        }
        metadata.insert(ORIGINS.into(), serde_json::to_string(&origins)?.into());
        metadata.insert(HASHES.into(), records.iter().map(|_| BLANK_CHECKSUM).collect());
        metadata.insert(CHECKSUM.into(), BLANK_CHECKSUM.into());
        let header = Header { metadata, records };
        let data_start = header.to_bytes().len() as u64;
        let file = File::create(path).and_then(|file| file.set_len(data_start + end).map(|()| file));
        let file = Mutex::new(file.with_context(|| cannot_write(path))?);
        let hashes = origins.iter().map(|origin| vec![OnceLock::new(); origin.pieces()]).collect();
        Ok(Self { path: path.into(), file, header, data_start, origins, places, hashes })
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut file = self.file.lock().expect("no panic while writing");
        let written = file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(bytes));
        written.with_context(|| cannot_write(&self.path))
    }

    /// Takes a whole module or small tensor, once: its rows in the source's order, as blocks of its entries' type.
    ///
    /// A tensor that has no source goes by its own name.
    pub fn write(&self, source: &str, blocks: &[u8]) -> Result<()> {
        for &(index, piece) in self.places.get(source).with_context(|| format!("`{source}` was not planned"))? {
            let (record, origin) = (&self.header.records[index], &self.origins[index]);
            let shape = if origin.source.is_empty() { &record.shape } else { &origin.shape };
            ensure!(blocks.len() == record.kind.bytes(shape.iter().product()), "`{source}` is not what was planned");
            let bytes = origin.arrange(record.kind, blocks);
            ensure!(self.hashes[index][piece].set(digest(&bytes)).is_ok(), "`{source}` was written twice");
            self.write_at(self.data_start + record.offset + (piece * bytes.len()) as u64, &bytes)?;
        }
        Ok(())
    }

    /// Waits until what was written so far is on the disk. Writing may go on meanwhile.
    pub fn sync(&self) -> Result<()> {
        let file = self.file.lock().expect("no panic while writing").try_clone();
        file.and_then(|file| file.sync_all()).with_context(|| cannot_write(&self.path))
    }

    /// Writes the header. It fails if a planned piece was not written.
    pub fn finish(mut self) -> Result<()> {
        let hashes = self.header.records.iter().zip(&self.hashes).map(|(record, pieces)| {
            let pieces: Option<String> = pieces.iter().map(|hash| hash.get().map(String::as_str)).collect();
            Ok(digest(pieces.with_context(|| format!("tensor `{}` was not wholly written", record.name))?.as_bytes()))
        });
        self.header.metadata[HASHES] = hashes.collect::<Result<_>>()?;
        self.header.metadata[CHECKSUM] = digest(&self.header.to_bytes()).into();
        self.write_at(0, &self.header.to_bytes())?;
        self.sync()
    }
}
