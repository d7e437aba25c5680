//! Turns a file's bytes into text: UTF-8 with no byte order mark and `\n` line ends.

use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use latentq_checkpoint::read_text;

/// Small enough that a short read is still shared among threads.
const BLOCK_BYTES: u64 = 32 * 1024;
/// The most text that is tokenized in one piece, which takes many times its size.
pub const MAX_PASSAGE_BYTES: usize = 16 << 20;

/// Reads text a block at a time, so that a large file costs only as much as is used of it.
pub struct TextBlocks<R> {
    reader: R,
    /// The end of the last block, if the next could change its meaning: part of a character, or a `\r`.
    held_back: Vec<u8>,
    at_start: bool,
    line: usize,
}

impl<R: Read> TextBlocks<R> {
    /// Starts at the beginning of a file.
    pub fn new(reader: R) -> Self {
        Self { reader, held_back: Vec::new(), at_start: true, line: 1 }
    }

    /// The next stretch of text, or `None` at the end.
    pub fn next_block(&mut self) -> Result<Option<String>> {
        let mut bytes = std::mem::take(&mut self.held_back);
        let at_end = (self.reader.by_ref().take(BLOCK_BYTES).read_to_end(&mut bytes)? as u64) < BLOCK_BYTES;
        if bytes.is_empty() {
            return Ok(None);
        }
        let at_start = std::mem::take(&mut self.at_start);
        ensure!(
            !(at_start && matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, _, ..] | [_, 0, ..])),
            "the file is UTF-16 or binary; save it as UTF-8"
        );
        let (mut text, invalid) = bytes.utf8_chunks().next().map_or(("", &[][..]), |run| (run.valid(), run.invalid()));
        let may_be_cut_short = !at_end && text.len() + invalid.len() == bytes.len();
        if !invalid.is_empty() && !may_be_cut_short {
            let line = self.line + with_unix_line_ends(text).matches('\n').count();
            bail!("line {line} is not valid UTF-8 (byte {:#04x}); save the file as UTF-8 text", invalid[0]);
        }
        if !at_end {
            text = text.strip_suffix('\r').unwrap_or(text);
        }
        self.held_back = bytes[text.len()..].to_vec();
        let block = with_unix_line_ends(text.strip_prefix('\u{feff}').filter(|_| at_start).unwrap_or(text));
        self.line += block.matches('\n').count();
        Ok(Some(block))
    }
}

/// All the text of a small file.
pub fn read_whole(path: &Path) -> Result<String> {
    Ok(with_unix_line_ends(&read_text(path)?))
}

/// Python's universal newlines.
fn with_unix_line_ends(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}
