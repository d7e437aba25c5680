//! Fills a planned GGUF file, module by module, in any order and from any thread.

use std::collections::HashMap;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use latentq_codec::ggml::BlockType;

use super::header::{ALIGNMENT, Header, Record};
use super::{CHECKSUM, HASHES, Metadata, ORIGINS, Origin};
use crate::manifest::BLANK_CHECKSUM;
use crate::places::SizedFile;
use crate::{Place, Places, digest};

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
    file: SizedFile,
    header: Header,
    data_start: u64,
    origins: Vec<Origin>,
    /// For each source, the tensors that it goes into and which piece of them it is.
    places: HashMap<String, Vec<(usize, usize)>>,
    hashes: Vec<Vec<OnceLock<String>>>,
}

/// The header with blank hashes, and the size of the data after it.
fn lay_out(mut metadata: Metadata, entries: &[Entry]) -> Result<(Header, u64)> {
    let (mut records, mut end) = (Vec::new(), 0);
    for Entry { name, kind, shape, origin } in entries {
        let record = Record { name: name.clone(), kind: *kind, shape: shape.clone(), offset: end };
        let is_filled = origin.source.is_empty() || origin.fills(&record);
        ensure!(is_filled, "`{}` cannot be stored as {kind} {shape:?}", origin.source);
        end += record.bytes().next_multiple_of(ALIGNMENT) as u64;
        records.push(record);
    }
    let origins: Vec<_> = entries.iter().map(|entry| &entry.origin).collect();
    metadata.insert(ORIGINS.into(), serde_json::to_string(&origins)?.into());
    metadata.insert(HASHES.into(), records.iter().map(|_| BLANK_CHECKSUM).collect());
    metadata.insert(CHECKSUM.into(), BLANK_CHECKSUM.into());
    Ok((Header { metadata, records }, end))
}

impl Writer {
    /// The size of the file that [`Writer::create`] would start.
    pub fn bytes(metadata: Metadata, entries: &[Entry]) -> Result<u64> {
        lay_out(metadata, entries).map(|(header, data)| header.to_bytes().len() as u64 + data)
    }

    /// Starts a file that has its full size at once. Until [`Writer::finish`] it has no header, so nothing loads it.
    pub fn create(path: &Path, metadata: Metadata, entries: Vec<Entry>) -> Result<Self> {
        let ((header, end), mut places) = (lay_out(metadata, &entries)?, HashMap::<_, Vec<_>>::new());
        for (index, Entry { name, origin, .. }) in entries.iter().enumerate() {
            let sources = if origin.source.is_empty() { vec![name.clone()] } else { origin.sources().collect() };
            sources.into_iter().zip(0..).for_each(|(name, piece)| places.entry(name).or_default().push((index, piece)));
        }
        let (data_start, origins) =
            (header.to_bytes().len() as u64, Vec::from_iter(entries.into_iter().map(|entry| entry.origin)));
        let file = SizedFile::open(path, data_start + end)?;
        let hashes = origins.iter().map(|origin| vec![OnceLock::new(); origin.pieces()]).collect();
        Ok(Self { file, header, data_start, origins, places, hashes })
    }

    fn place(&self, index: usize, piece: usize) -> Place<'_> {
        let (record, hashes) = (&self.header.records[index], &self.hashes[index]);
        let bytes = record.bytes() / hashes.len();
        Place {
            file: &self.file,
            offset: self.data_start + record.offset + (piece * bytes) as u64,
            bytes,
            hash: &hashes[piece],
        }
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
            self.place(index, piece).fill(source, &bytes, digest(&bytes))?;
        }
        Ok(())
    }

    /// Waits until what was written so far is on the disk. Writing may go on meanwhile.
    pub fn sync(&self) -> Result<()> {
        self.file.sync()
    }

    /// Writes the header. It fails if a planned piece was not written.
    pub fn finish(&self) -> Result<()> {
        self.write_header(self.header.metadata.clone())
    }

    /// Writes the header again, with another text of the same length under `key`.
    pub fn amend(&self, key: &str, text: &str) -> Result<()> {
        let mut metadata = self.header.metadata.clone();
        metadata.insert(key.into(), text.into());
        self.write_header(metadata)
    }

    fn write_header(&self, metadata: Metadata) -> Result<()> {
        let mut header = Header { metadata, records: self.header.records.clone() };
        let hashes = header.records.iter().zip(&self.hashes).map(|(record, pieces)| {
            let pieces: Option<String> = pieces.iter().map(|hash| hash.get().map(String::as_str)).collect();
            Ok(digest(pieces.with_context(|| format!("tensor `{}` was not wholly written", record.name))?.as_bytes()))
        });
        header.metadata[HASHES] = hashes.collect::<Result<_>>()?;
        header.metadata[CHECKSUM] = digest(&header.to_bytes()).into();
        let bytes = header.to_bytes();
        ensure!(bytes.len() as u64 == self.data_start, "the header of {} outgrew its place", self.file.path.display());
        self.file.write_at(0, &bytes)?;
        self.sync()
    }
}

impl Places for Writer {
    fn places(&self, source: &str) -> Option<Vec<Place<'_>>> {
        Some(self.places.get(source)?.iter().map(|&(index, piece)| self.place(index, piece)).collect())
    }
}
