//! One continuation as it grows: its text, and where it stops.

use anyhow::Result;
use latentq_text::TextStream;
use serde::Serialize;

/// Why a continuation ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Finish {
    /// It has the most tokens that were asked for.
    #[default]
    Length,
    /// The model ended it.
    End,
    /// It came to a stop text or a stop token, or the listener stopped it.
    Stop,
}

/// What a model wrote after a prompt.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Completion {
    /// The text, without whatever ended it.
    pub text: String,
    /// Every generated id, those that ended it included.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish: Finish,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How much of that came from a snapshot.
    pub reused_tokens: usize,
}

impl Completion {
    /// The place of the first token at which two continuations differ.
    pub fn parts_from(&self, other: &Self) -> Option<usize> {
        (self.tokens != other.tokens).then(|| crate::prefixes::shared_length(&self.tokens, &other.tokens))
    }
}

/// A completion in the making.
pub(crate) struct Reply {
    pub completion: Completion,
    pub is_finished: bool,
    stream: TextStream,
    /// Bytes of the text that were handed out.
    shown: usize,
}

impl Reply {
    pub fn new(completion: Completion, stream: TextStream) -> Self {
        Self { completion, is_finished: false, stream, shown: 0 }
    }

    pub fn finish(&mut self, why: Finish) {
        (self.completion.finish, self.is_finished) = (why, true);
    }

    /// Adds a token's text, and finishes at the first stop text.
    pub fn write(&mut self, token: u32, stops: &[String]) -> Result<()> {
        let text = &mut self.completion.text;
        *text += &self.stream.push(token)?;
        if let Some(start) = stops.iter().filter_map(|stop| text[self.shown..].find(stop)).min() {
            text.truncate(self.shown + start);
            self.finish(Finish::Stop);
        }
        Ok(())
    }

    /// The text that is new, less an end that may yet become a stop text.
    pub fn take_new(&mut self, stops: &[String]) -> &str {
        let new = &self.completion.text[self.shown..];
        let may_stop = |at: &usize| !self.is_finished && stops.iter().any(|stop| stop.starts_with(&new[*at..]));
        let sure = new.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(new.len());
        self.shown += sure;
        &new[..sure]
    }
}
