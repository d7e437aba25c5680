//! Turns a file's bytes into text: UTF-8 with no byte order mark and `\n` line ends.

use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Result, ensure};
use latentq_checkpoint::read_text;
use utf8_zero::{BufReadDecoder, BufReadDecoderError};

/// Small enough that a short read is still shared among threads.
const BLOCK_BYTES: usize = 32 * 1024;
const BYTE_ORDER_MARK: &str = "\u{feff}";
/// The most text that is tokenized in one piece, which takes many times its size.
pub const MAX_PASSAGE_BYTES: usize = 16 << 20;

/// Reads text a block at a time, so that a large file costs only as much as is used of it.
pub struct TextBlocks<R: Read> {
    decoder: BufReadDecoder<BufReader<R>>,
    /// What the next block may start with that is not text: a byte order mark, or the rest of a `\r\n`.
    skipped: &'static str,
    line: usize,
}

impl<R: Read> TextBlocks<R> {
    /// Starts at the beginning of a file.
    pub fn new(reader: R) -> Self {
        let decoder = BufReadDecoder::new(BufReader::with_capacity(BLOCK_BYTES / 4, reader));
        Self { decoder, skipped: BYTE_ORDER_MARK, line: 1 }
    }

    /// The next stretch of text, or `None` at the end.
    pub fn next_block(&mut self) -> Result<Option<String>> {
        let (mut text, mut is_text) = (String::new(), true);
        while is_text && text.len() < BLOCK_BYTES {
            match self.decoder.next_strict() {
                Some(Ok(part)) => text += part,
                Some(Err(BufReadDecoderError::InvalidByteSequence(_))) => is_text = false,
                Some(Err(BufReadDecoderError::Io(error))) => return Err(error.into()),
                None if text.is_empty() => return Ok(None),
                None => break,
            }
        }
        // ASCII saved as UTF-16 is valid UTF-8, with a zero beside each letter.
        if self.skipped == BYTE_ORDER_MARK && text.bytes().take(2).any(|byte| byte == 0) {
            (text, is_text) = (String::new(), false);
        }
        let block = with_unix_line_ends(text.strip_prefix(self.skipped).unwrap_or(&text));
        self.skipped = if text.ends_with('\r') { "\n" } else { "" };
        self.line += block.matches('\n').count();
        ensure!(is_text, "line {} is not valid UTF-8; if the file is UTF-16 or Latin-1, save it as UTF-8", self.line);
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
