//! Where text comes from, and how much of it is tokenized.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, bail, ensure};
use latentq_calibration::{Document, Form};
use rayon::prelude::*;

use crate::jsonl::JsonLines;
use crate::passage::{Passage, Passages};
use crate::plain_text::PlainText;
use crate::token_run::TokenRun;
use crate::{Origin, Tokenizer, parquet_rows};

/// A guess that sets how much is read at a time. Reading goes on if it falls short.
const BYTES_PER_TOKEN: usize = 4;

/// Bounds the text that waits to be tokenized.
const MAX_BATCH_BYTES: usize = 16 << 20;

/// Text to cut windows from.
#[derive(Clone, Debug)]
pub enum Source {
    /// A file: `.jsonl`, `.ndjson` and `.json` are JSON Lines, `.parquet` is Parquet, and any other is plain text.
    File(PathBuf),
    /// Documents that are compiled into the program.
    BuiltIn(&'static [Document]),
}

impl std::fmt::Display for Source {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(formatter),
            Self::BuiltIn(_) => formatter.write_str("the built-in text"),
        }
    }
}

/// A source that is being tokenized.
pub struct SourceReader<'a> {
    /// The tokens so far: one run for a file, and one for each domain of the built-in text.
    pub runs: Vec<TokenRun>,
    /// What is left of a file.
    unread: Option<(&'a Path, Passages<'a>)>,
    tokenizer: &'a Tokenizer,
}

impl<'a> SourceReader<'a> {
    /// Opens a file, or tokenizes the built-in text, which is small.
    pub fn open(source: &'a Source, tokenizer: &'a Tokenizer) -> Result<Self> {
        Ok(match source {
            Source::File(path) => {
                let passages = open_file(path, tokenizer).with_context(|| cannot_read(path))?;
                Self { runs: vec![TokenRun::default()], unread: Some((path, passages)), tokenizer }
            }
            Source::BuiltIn(documents) => Self { runs: runs_by_domain(documents, tokenizer)?, unread: None, tokenizer },
        })
    }

    /// Reads on until there are `wanted` tokens or the text ends.
    pub fn read_up_to(&mut self, wanted: usize) -> Result<()> {
        while let Some((path, passages)) = &mut self.unread
            && self.runs[0].tokens.len() < wanted
        {
            let bytes = (wanted - self.runs[0].tokens.len()).saturating_mul(BYTES_PER_TOKEN).min(MAX_BATCH_BYTES);
            let batch = take_about(bytes, passages).with_context(|| cannot_read(path))?;
            let tokens = encode_all(&batch, self.tokenizer).with_context(|| cannot_read(path))?;
            self.runs[0].push(&tokens, &origin_of(path));
            if batch.is_empty() {
                self.unread = None;
            }
        }
        Ok(())
    }

    /// Whether the whole text has been tokenized.
    pub fn is_exhausted(&self) -> bool {
        self.unread.is_none()
    }
}

fn open_file<'a>(path: &Path, tokenizer: &'a Tokenizer) -> Result<Passages<'a>> {
    ensure!(!path.is_dir(), "it is a folder; name the files in it one by one");
    let file = File::open(path)?;
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    Ok(match extension.as_str() {
        "jsonl" | "ndjson" | "json" => Box::new(JsonLines::new(file)),
        "parquet" => Box::new(parquet_rows::passages(file)?),
        "gz" | "zst" | "xz" | "bz2" | "zip" => bail!("it is compressed; unpack it first"),
        _ => Box::new(PlainText::new(file, tokenizer)),
    })
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

fn origin_of(path: &Path) -> Origin {
    let [text, domain] =
        [path.file_name(), path.file_stem()].map(|name| name.unwrap_or_default().display().to_string());
    Origin { text, domain }
}

/// The next passages, up to the one that brings their size to `bytes`.
fn take_about(bytes: usize, passages: &mut Passages) -> Result<Vec<Passage>> {
    let (mut batch, mut size) = (Vec::new(), 0);
    while size < bytes
        && let Some(passage) = passages.next().transpose()?
    {
        size += passage.size() + size_of::<Passage>();
        batch.push(passage);
    }
    Ok(batch)
}

/// Maps in parallel. The error is that of the first item to fail, whichever thread met it, and stops all later items.
fn try_map<T: Sync, U: Send>(items: &[T], work: impl Fn(&T) -> Result<U> + Sync) -> Result<Vec<U>> {
    let first_failure = AtomicUsize::new(usize::MAX);
    let results = items.par_iter().enumerate().filter(|(at, _)| *at < first_failure.load(Ordering::Relaxed));
    let results =
        results.map(|(at, item)| work(item).inspect_err(|_| _ = first_failure.fetch_min(at, Ordering::Relaxed)));
    results.collect::<Vec<_>>().into_iter().collect()
}

fn encode_all(passages: &[Passage], tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    Ok(try_map(passages, |passage| passage.encode(tokenizer))?.concat())
}

fn runs_by_domain(documents: &[Document], tokenizer: &Tokenizer) -> Result<Vec<TokenRun>> {
    let encoded = try_map(documents, |document| {
        encode_document(document, tokenizer)
            .with_context(|| format!("cannot use the built-in document {}", document.name))
    })?;
    let mut runs = std::collections::BTreeMap::<&str, TokenRun>::new();
    for (document, tokens) in documents.iter().zip(encoded) {
        let origin = Origin { text: document.name.into(), domain: document.domain.into() };
        runs.entry(document.domain).or_default().push(&tokens, &origin);
    }
    Ok(runs.into_values().collect())
}

fn encode_document(document: &Document, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let passages = match document.form {
        Form::Plain => vec![Passage::document(document.text)],
        Form::Chat => JsonLines::new(document.text.as_bytes()).collect::<Result<_>>()?,
    };
    encode_all(&passages, tokenizer)
}
