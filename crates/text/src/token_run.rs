//! A run of tokens from one or more texts, from which windows are cut.

use crate::Origin;

/// Tokens, and where each stretch of them came from.
#[derive(Default)]
pub struct TokenRun {
    /// All the tokens, in order.
    pub tokens: Vec<u32>,
    /// Each origin with the index of its first token.
    starts: Vec<(usize, Origin)>,
}

impl TokenRun {
    /// Appends tokens.
    pub fn push(&mut self, tokens: &[u32], origin: &Origin) {
        if self.starts.last().is_none_or(|(_, last)| last != origin) {
            self.starts.push((self.tokens.len(), origin.clone()));
        }
        self.tokens.extend_from_slice(tokens);
    }

    /// Window number `index` of the consecutive windows, with the origin of its middle token.
    pub fn window(&self, index: usize, length: usize) -> (&[u32], &Origin) {
        let start = index * length;
        let stretch = self.starts.partition_point(|(first, _)| *first <= start + length / 2) - 1;
        (&self.tokens[start..start + length], &self.starts[stretch].1)
    }

    /// The tokens after the last whole window.
    pub fn remainder(&self, length: usize) -> &[u32] {
        self.tokens.chunks_exact(length).remainder()
    }
}
