//! Cuts running text into passages whose tokens, put together, are those of the whole text.

use std::io::Read;

use anyhow::{Result, ensure};

use crate::Tokenizer;
use crate::passage::Passage;
use crate::text_blocks::{MAX_PASSAGE_BYTES, TextBlocks};

/// How far on each side of a cut the tokenizer is consulted, in bytes. It exceeds the length of any special token.
const MARGIN: usize = 256;

/// Places to try in one block before reading on.
const ATTEMPTS: usize = 16;

/// The passages of a plain-text file.
///
/// Each starts with the end of the one before, because some tokenizers treat the start of a text specially.
pub struct PlainText<'a, R: Read> {
    blocks: TextBlocks<R>,
    tokenizer: &'a Tokenizer,
    pending: String,
    /// How many tokens at the start of `pending` were in the previous passage.
    context_tokens: usize,
}

impl<'a, R: Read> PlainText<'a, R> {
    /// Starts at the beginning of a file.
    pub fn new(reader: R, tokenizer: &'a Tokenizer) -> Self {
        Self { blocks: TextBlocks::new(reader), tokenizer, pending: String::new(), context_tokens: 0 }
    }

    fn next_passage(&mut self) -> Result<Option<Passage>> {
        while let Some(block) = self.blocks.next_block()? {
            let block_start = self.pending.len();
            self.pending += &block;
            if let Some(passage) = self.cut_after(block_start)? {
                return Ok(Some(passage));
            }
            let limit = MAX_PASSAGE_BYTES >> 20;
            ensure!(
                self.pending.len() <= MAX_PASSAGE_BYTES,
                "it has {limit} MiB without the end of a word; is it text?"
            );
        }
        let text = std::mem::take(&mut self.pending);
        Ok((!text.is_empty()).then_some(Passage::Text { text, context_tokens: self.context_tokens }))
    }

    /// Splits off the text up to the last word end after `start` at which what follows changes no earlier token.
    fn cut_after(&mut self, start: usize) -> Result<Option<Passage>> {
        let text = &self.pending;
        let candidates = word_ends(&text[start..]).map(|end| start + end).filter(|cut| cut + MARGIN <= text.len());
        let mut found = None;
        for cut in candidates.take(ATTEMPTS) {
            let context_start = text.floor_char_boundary(cut.saturating_sub(MARGIN));
            let context = self.tokenizer.encode(&text[context_start..cut])?;
            let across = self.tokenizer.encode(&text[context_start..text.ceil_char_boundary(cut + MARGIN)])?;
            if across.starts_with(&context) {
                found = Some((context_start, cut, context.len()));
                break;
            }
        }
        Ok(found.map(|(context_start, cut, context_tokens)| {
            let text = self.pending[..cut].to_owned();
            self.pending.drain(..context_start);
            Passage::Text { text, context_tokens: std::mem::replace(&mut self.context_tokens, context_tokens) }
        }))
    }
}

impl<R: Read> Iterator for PlainText<'_, R> {
    type Item = Result<Passage>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_passage().transpose()
    }
}

/// Where a letter or digit meets a space, a comma or a full stop, last first. Split patterns all break there.
fn word_ends(text: &str) -> impl Iterator<Item = usize> {
    let separators = text.rmatch_indices(|next: char| next.is_whitespace() || ",.，。、".contains(next));
    separators.map(|(index, _)| index).filter(|&index| text[..index].ends_with(char::is_alphanumeric))
}
