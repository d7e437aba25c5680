//! Reads JSON Lines: one record on each line that is not blank.

use std::io::Read;

use anyhow::{Result, anyhow, ensure};

use crate::passage::Passage;
use crate::text_blocks::{MAX_PASSAGE_BYTES, TextBlocks};

/// The passages of a JSONL file.
pub struct JsonLines<R: Read> {
    blocks: TextBlocks<R>,
    block: String,
    /// How many bytes of `block` have been handed out.
    used: usize,
    line_number: usize,
}

impl<R: Read> JsonLines<R> {
    /// Starts at the beginning of a file.
    pub fn new(reader: R) -> Self {
        Self { blocks: TextBlocks::new(reader), block: String::new(), used: 0, line_number: 0 }
    }

    fn next_line(&mut self) -> Result<Option<String>> {
        let mut line = String::new();
        while !line.ends_with('\n') {
            if let Some(part) = self.block[self.used..].split_inclusive('\n').next() {
                line += part;
                self.used += part.len();
                let (number, limit) = (self.line_number + 1, MAX_PASSAGE_BYTES >> 20);
                ensure!(line.len() <= MAX_PASSAGE_BYTES, "line {number} is over {limit} MiB; split it into records");
            } else if let Some(block) = self.blocks.next_block()? {
                (self.block, self.used) = (block, 0);
            } else {
                break;
            }
        }
        self.line_number += 1;
        Ok(Some(line).filter(|line| !line.is_empty()))
    }

    fn next_passage(&mut self) -> Result<Option<Passage>> {
        while let Some(line) = self.next_line()? {
            if !line.trim().is_empty() {
                let place = format!("line {}", self.line_number);
                let record = serde_json::from_str(line.trim_end()).map_err(|error| {
                    // The parser saw a single line, so its own line number would mislead.
                    let cause = error.to_string().replace("at line 1 column", "at column");
                    anyhow!("{place} is not JSON ({cause}); write one whole object on each line")
                })?;
                return Passage::from_record(record, place).map(Some);
            }
        }
        Ok(None)
    }
}

impl<R: Read> Iterator for JsonLines<R> {
    type Item = Result<Passage>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_passage().transpose()
    }
}
