//! Sums up the positions of the windows.

use std::collections::BTreeMap;

use anyhow::Result;
use latentq_compute::Divergence;
use latentq_report::{Figures, Position, Slice, Window, mean_interval, quantile};
use latentq_text::Tokenizer;

use super::exam::Exam;
use crate::Score;
use crate::forward::compare::mean_kl;

const WORST: usize = 10;
const CONTEXT_TOKENS: usize = 16;

/// The figures of any whole windows.
pub fn overall(exam: &Exam, positions: &[Divergence]) -> Figures {
    let Score { kl, top1, perplexity, source_perplexity, tokens } = Score::new(positions, exam.length);
    let mut ascending: Vec<_> = positions.iter().map(|at| f64::from(at.kl).max(0.0)).collect();
    ascending.sort_by(f64::total_cmp);
    let [kl_median, kl_p99, kl_max] = [0.5, 0.99, 1.0].map(|share| quantile(&ascending, share));
    let kl_interval = mean_interval(&positions.chunks(exam.length).map(mean_kl).collect::<Vec<_>>());
    Figures { kl, kl_interval, kl_median, kl_p99, kl_max, top1, perplexity, source_perplexity, tokens }
}

/// The figures of the windows that share a name, given each window's.
pub fn slices(exam: &Exam, positions: &[Divergence], names: &[String]) -> Vec<Slice> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (name, window) in names.iter().zip(positions.chunks(exam.length)) {
        groups.entry(name).or_default().extend(window);
    }
    groups.into_iter().map(|(name, own)| Slice { name: name.clone(), figures: overall(exam, &own) }).collect()
}

pub fn windows(exam: &Exam, positions: &[Divergence]) -> Vec<Window> {
    let each = positions.chunks(exam.length).zip(&exam.domains).map(|(window, domain)| {
        let Score { kl, top1, perplexity, .. } = Score::new(window, exam.length);
        Window { domain: domain.clone(), kl, top1, loss: perplexity.ln() }
    });
    each.collect()
}

pub fn worst(exam: &Exam, positions: &[Divergence], tokenizer: &Tokenizer) -> Result<Vec<Position>> {
    let mut order: Vec<_> = (0..positions.len()).filter(|&at| positions[at].kl > 0.0).collect();
    order.sort_by(|&a, &b| positions[b].kl.total_cmp(&positions[a].kl));
    let each = order.into_iter().take(WORST).map(|at| {
        let (window, position, Divergence { kl, top, .. }) = (at / exam.length, at % exam.length, positions[at]);
        Ok(Position {
            text: exam.texts[window].clone(),
            window,
            position,
            kl: kl.into(),
            context: tokenizer.decode(&exam.tokens[at - position.min(CONTEXT_TOKENS - 1)..=at])?,
            source_token: tokenizer.decode(&top[..1])?,
            candidate_token: tokenizer.decode(&top[1..])?,
        })
    });
    each.collect()
}
