//! Small tasks with known answers.
//!
//! Nothing is generated. Greedy decoding gives an answer exactly when each of its tokens is the most likely one after
//! those before it, and one pass over the prompt and the answer shows that.

mod build;
mod file;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::Result;
use latentq_compute::{Device, Divergence};
use latentq_model::{Model, Resident, Run, Stream};
use latentq_report::{Attempt, Needle, Probe, ProbeKind, ProbeStatus};
use latentq_text::Tokenizer;
use serde::{Deserialize, Serialize};

use crate::Events;
use crate::forward::compare::predict;
use crate::forward::pass::run_all;

/// Sequences are padded at their end to a multiple of this, so that many run as one batch.
const PADDING: usize = 16;
const BATCH_TOKENS: usize = 2048;
/// An outcome that flips while its probability changes by less than this factor was a near tie.
const DECISIVE: f64 = 2.0;

/// Probes as tokens.
#[derive(Default, Serialize, Deserialize)]
pub struct Suite {
    pub sequences: Vec<Vec<u32>>,
    cases: Vec<Case>,
    has_chat_template: bool,
}

#[derive(Serialize, Deserialize)]
struct Case {
    kind: ProbeKind,
    name: String,
    needle: Option<Needle>,
    /// Any of them will do. There are none if the tokenizer cannot pose the question.
    answers: Vec<Answer>,
}

/// Some tokens of a sequence, never its first.
#[derive(Serialize, Deserialize)]
struct Answer {
    sequence: usize,
    span: Range<usize>,
}

/// What one model made of a case.
#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    answers: bool,
    probability: f64,
    /// What greedy decoding gives, up to the first token that leaves the answers.
    output: Vec<u32>,
}

impl Outcome {
    /// Takes in one more answer, and what was predicted before each of its tokens.
    fn consider(&mut self, tokens: &[u32], predicted: &[Divergence]) {
        let agreed = tokens.iter().zip(predicted).take_while(|(token, at)| **token == at.top[0]).count();
        self.probability += predicted.iter().map(|at| f64::from(at.log_probability[0])).sum::<f64>().exp();
        if !self.answers && (agreed == tokens.len() || agreed >= self.output.len()) {
            self.output = predicted.iter().take(agreed + 1).map(|at| at.top[0]).collect();
            self.answers = agreed == tokens.len();
        }
    }
}

fn status(is_informative: bool, source: &Outcome, candidate: &Outcome) -> ProbeStatus {
    let [likelier, other] = if source.answers { [source, candidate] } else { [candidate, source] };
    match (is_informative, source.answers == candidate.answers) {
        (false, _) => ProbeStatus::Uninformative,
        (true, true) => ProbeStatus::Passed,
        (true, false) if likelier.probability < DECISIVE * other.probability => ProbeStatus::Borderline,
        (true, false) => ProbeStatus::Failed,
    }
}

impl Suite {
    /// The sequences in batches, and for each sequence that is asked about, its batch and its first row there.
    fn batches(&self) -> (Vec<Stream>, BTreeMap<usize, (usize, usize)>) {
        let asked: BTreeSet<_> =
            self.cases.iter().flat_map(|case| &case.answers).map(|answer| answer.sequence).collect();
        let mut by_length = BTreeMap::<_, Vec<_>>::new();
        for sequence in asked {
            by_length.entry(self.sequences[sequence].len().next_multiple_of(PADDING)).or_default().push(sequence);
        }
        let (mut streams, mut places) = (Vec::new(), BTreeMap::new());
        for (length, sequences) in by_length {
            for batch in sequences.chunks(BATCH_TOKENS.div_ceil(length)) {
                let mut tokens = Vec::new();
                for &sequence in batch {
                    places.insert(sequence, (streams.len(), tokens.len()));
                    tokens.extend(self.sequences[sequence].iter().cycle().take(length));
                }
                streams.push(Stream::new(&tokens, length));
            }
        }
        (streams, places)
    }

    /// Counts a step for each stage.
    pub fn attempt(&self, model: &Model, device: &Device, events: Events) -> Result<Vec<Outcome>> {
        let ((mut streams, places), head) = (self.batches(), Resident::default());
        run_all(model, device, &mut streams, events)?;
        let each = self.cases.iter().map(|case| {
            let mut outcome = Outcome::default();
            for Answer { sequence, span } in &case.answers {
                let (batch, first) = places[sequence];
                let rows = first + span.start - 1..first + span.end - 1;
                let (_, predicted) = predict(Run::new(model, device, &head), &streams[batch], rows)?;
                outcome.consider(&self.sequences[*sequence][span.clone()], &predicted);
            }
            Ok(outcome)
        });
        each.collect()
    }

    pub fn compare(&self, [before, after]: [&[Outcome]; 2], tokenizer: &Tokenizer) -> Result<Vec<Probe>> {
        let cases = || self.cases.iter().zip(before).zip(after);
        // A source that never refuses makes no decision for the candidate to repeat.
        let refuses = cases().any(|((case, source), _)| case.kind == ProbeKind::Refusal && source.answers);
        let attempt = |outcome: &Outcome| {
            let output = tokenizer.decode(&outcome.output)?;
            anyhow::Ok(Attempt { answers: outcome.answers, probability: outcome.probability, output })
        };
        let each = cases().map(|((case, source), candidate)| {
            let is_informative = match case.kind {
                ProbeKind::Refusal => {
                    self.has_chat_template && !case.answers.is_empty() && (refuses || candidate.answers)
                }
                _ => source.answers,
            };
            Ok(Probe {
                kind: case.kind,
                name: case.name.clone(),
                needle: case.needle,
                status: status(is_informative, source, candidate),
                source: attempt(source)?,
                candidate: attempt(candidate)?,
            })
        });
        each.collect()
    }
}
