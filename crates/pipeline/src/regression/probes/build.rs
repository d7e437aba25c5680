//! Turns probes into token sequences.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;
use latentq_report::{Needle, ProbeKind};
use latentq_text::Tokenizer;

use super::file::{Fact, ProbeFile, Question};
use super::{Answer, Case, Suite};
use crate::Events;
use crate::regression::exam::built_in_text;

/// Each haystack is a quarter of the one before, down to this.
const SHORTEST_HAYSTACK: usize = 256;

/// The tokens of a prompt and its answer together, and which of them the prompt alone does not settle.
fn encode(tokenizer: &Tokenizer, prompt: &str, answer: &str) -> Result<(Vec<u32>, Range<usize>)> {
    let (start, whole) = (tokenizer.encode(prompt)?, tokenizer.encode(&format!("{prompt}{answer}"))?);
    let span = start.iter().zip(&whole).take_while(|(a, b)| a == b).count().max(1)..whole.len();
    Ok((whole, span))
}

fn prompt(tokenizer: &Tokenizer, question: &Question) -> Result<String> {
    let start = match &question.prompt {
        Some(prompt) => prompt.clone(),
        None => {
            let gap = if tokenizer.has_chat_template() { "" } else { " " };
            tokenizer.render_chat(&question.messages, question.tools.as_ref(), true)? + gap
        }
    };
    Ok(start + &question.reply)
}

impl Suite {
    /// The longest haystack has about `context` tokens.
    pub fn build(tokenizer: &Tokenizer, files: &[PathBuf], context: usize, events: Events) -> Result<Self> {
        let file = ProbeFile::gather(files)?;
        let mut suite = Self { has_chat_template: tokenizer.has_chat_template(), ..Self::default() };
        let filler = built_in_text(tokenizer, context, |document| document.domain == "prose")?;
        let lengths = std::iter::successors(Some(context), |length| Some(length / 4));
        for length in lengths.take_while(|&length| length >= SHORTEST_HAYSTACK) {
            suite.add_haystack(tokenizer, &file.needle, &filler, length)?;
        }
        for question in &file.probe {
            let mut answers = Vec::new();
            match prompt(tokenizer, question) {
                Ok(prompt) => {
                    for answer in &question.answers {
                        let (tokens, span) = encode(tokenizer, &prompt, answer)?;
                        answers.extend((!span.is_empty()).then_some(Answer { sequence: suite.sequences.len(), span }));
                        suite.sequences.push(tokens);
                    }
                }
                // Some templates refuse a system prompt, say, and that is no reason to lose the rest of the report.
                Err(error) => events.note(format!("Probe `{}` is uninformative: {error:#}", question.name)),
            }
            suite.cases.push(Case { kind: question.kind, name: question.name.clone(), needle: None, answers });
        }
        Ok(suite)
    }

    /// One sequence holds every fact and then every question, so that all depths cost one pass.
    fn add_haystack(&mut self, tokenizer: &Tokenizer, facts: &[Fact], filler: &[u32], length: usize) -> Result<()> {
        let (mut hidden, mut asked) = (Vec::new(), Vec::new());
        for fact in facts {
            hidden.push((fact.depth, tokenizer.encode(&format!("\n{}\n", fact.fact))?));
            asked.push(encode(tokenizer, &format!("\n{}", fact.question), &fact.answer)?);
        }
        let taken = hidden.iter().map(|(_, tokens)| tokens).chain(asked.iter().map(|(tokens, _)| tokens));
        let mut sequence = filler[..length.saturating_sub(taken.map(Vec::len).sum()).min(filler.len())].to_vec();
        // The deepest first, so that each leaves the places of the others as they are.
        hidden.sort_by(|(a, _), (b, _)| b.total_cmp(a));
        let room = sequence.len() as f64;
        for (depth, tokens) in hidden {
            let place = (depth * room) as usize;
            sequence.splice(place..place, tokens);
        }
        for (&Fact { depth, .. }, (tokens, span)) in facts.iter().zip(asked) {
            let span = sequence.len() + span.start..sequence.len() + span.end;
            self.cases.push(Case {
                kind: ProbeKind::Needle,
                name: format!("{:.0}% into {length} tokens", 100.0 * depth),
                needle: Some(Needle { length, depth }),
                answers: Vec::from_iter((!span.is_empty()).then_some(Answer { sequence: self.sequences.len(), span })),
            });
            sequence.extend(tokens);
        }
        self.sequences.push(sequence);
        Ok(())
    }
}
