//! A mapped GGUF file that latentq wrote.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rayon::prelude::*;

use super::header::{ALIGNMENT, Header, Record};
use super::{CANARY, CHECKSUM, HASHES, ORIGINS, Origin, SIDE_FILE, Value};
use crate::manifest::{BLANK_CHECKSUM, Canary};
use crate::shard::Shard;
use crate::{ConfigFile, digest};

/// A GGUF file whose header has been checked.
pub struct File {
    pub(super) path: PathBuf,
    header: Header,
    origins: Vec<Origin>,
    data: Bytes,
}

impl File {
    /// Maps a file.
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self::map(path)?.0)
    }

    pub(crate) fn map(path: &Path) -> Result<(Self, Shard)> {
        let (mut shard, bytes) = Shard::map(path, &path.file_name().unwrap_or_default().to_string_lossy())?;
        let file = Self::parse(path, &bytes).with_context(|| {
            format!(
                "{} is damaged, or is not a GGUF file as latentq wrote it; convert its source again",
                path.display()
            )
        })?;
        shard.header = bytes.slice(..bytes.len() - file.data.len());
        Ok((file, shard))
    }

    fn parse(path: &Path, bytes: &Bytes) -> Result<Self> {
        let (mut header, start) = Header::parse(bytes)?;
        let checksum = header.metadata.insert(CHECKSUM.into(), BLANK_CHECKSUM.into());
        let checksum = checksum.with_context(|| format!("it has no `{CHECKSUM}`"))?;
        // Another tool that edits a key would leave us running the source's config, and llama.cpp something else.
        ensure!(checksum == digest(&header.to_bytes()).into(), "its header does not match its checksum");
        let origins = header.metadata.get(ORIGINS).and_then(Value::text).unwrap_or_default();
        let origins: Vec<Origin> =
            serde_json::from_str(origins).with_context(|| format!("`{ORIGINS}` is not valid"))?;
        ensure!(origins.len() == header.records.len(), "`{ORIGINS}` does not list every tensor");
        let mut end = start;
        for (record, origin) in header.records.iter().zip(&origins) {
            let is_sound = match origin.source.is_empty() {
                true => *origin == Origin::default(),
                false => record.bytes() <= bytes.len() && origin.fills(record),
            };
            let is_next = record.offset == (end - start) as u64;
            end = end.saturating_add(record.bytes()).min(bytes.len() + 1).next_multiple_of(ALIGNMENT);
            ensure!(end <= bytes.len(), "it ends within tensor `{}`", record.name);
            ensure!(is_sound && is_next, "tensor `{}` does not fit its record", record.name);
        }
        ensure!(end == bytes.len(), "it has {} bytes, and its tensors end at {end}", bytes.len());
        Ok(Self { path: path.into(), header, origins, data: bytes.slice(start..) })
    }

    /// The value of a key that holds text.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.header.metadata.get(key)?.text()
    }

    pub(crate) fn config(&self) -> Result<ConfigFile> {
        let text = self.text(&format!("{SIDE_FILE}{}", ConfigFile::NAME));
        ConfigFile::parse(text.unwrap_or_default(), &self.path)
    }

    /// The name and the text of each of the source's side files that it carries, apart from the config.
    pub fn side_files(&self) -> impl Iterator<Item = (&str, &str)> {
        let files = self.header.metadata.iter();
        let files = files.filter_map(|(key, value)| Some((key.strip_prefix(SIDE_FILE)?, value.text()?)));
        files.filter(|(name, _)| {
            *name != ConfigFile::NAME && Path::new(name).file_name().is_some_and(|own| own == *name)
        })
    }

    /// What the source's weights predicted, if they were kept and had been run.
    pub fn canary(&self) -> Result<Vec<Canary>> {
        let canary = serde_json::from_str(self.text(CANARY).unwrap_or("[]"));
        canary.with_context(|| format!("`{CANARY}` in {} is not valid", self.path.display()))
    }

    /// Each tensor with its origin and the data of each of its pieces.
    pub(super) fn tensors(&self) -> impl Iterator<Item = (&Record, &Origin, impl Iterator<Item = Bytes>)> {
        self.header.records.iter().zip(&self.origins).map(move |(record, origin)| {
            let (start, length) = (record.offset as usize, record.bytes() / origin.pieces());
            let piece = move |piece| self.data.slice(start + piece * length..start + (piece + 1) * length);
            (record, origin, (0..origin.pieces()).map(piece))
        })
    }

    /// Every tensor that differs from what was written. `hashed` is called after each.
    pub fn hash_problems(&self, hashed: impl Fn()) -> Vec<String> {
        let hashes = if let Some(Value::List(hashes)) = self.header.metadata.get(HASHES) { &hashes[..] } else { &[] };
        let differs = self.tensors().enumerate().filter_map(|(index, (record, _, pieces))| {
            let pieces: String = pieces.collect::<Vec<_>>().par_iter().map(|piece| digest(piece)).collect();
            hashed();
            (hashes.get(index) != Some(&digest(pieces.as_bytes()).into())).then_some(&record.name)
        });
        let path = self.path.display();
        differs
            .map(|name| format!("tensor `{name}` in {path} does not match its hash; copy or convert it again"))
            .collect()
    }
}
