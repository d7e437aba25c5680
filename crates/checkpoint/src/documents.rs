//! Reads the small text files that people edit.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

/// Several times the index of the largest published checkpoint.
const MAX_BYTES: u64 = 512 << 20;

/// A UTF-8 file without its byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let cannot_read = || format!("cannot read {}", path.display());
    let file = File::open(path).with_context(cannot_read)?;
    ensure!(file.metadata()?.len() <= MAX_BYTES, "{} is over the limit of {} MiB", path.display(), MAX_BYTES >> 20);
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes).with_context(cannot_read)?;
    let mut text =
        String::from_utf8(bytes).with_context(|| format!("{} is not UTF-8; save it as UTF-8", path.display()))?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

/// A JSON file, with errors that name the file and the key.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(&read_text(path)?, path)
}

pub(crate) fn parse_json<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T> {
    let invalid = || format!("{} is not valid", path.display());
    let mut parser = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut parser).with_context(invalid)?;
    parser.end().with_context(invalid)?;
    Ok(value)
}
