//! Chooses each token's experts.

use latentq_codec::simd::{largest, sum, vectorized};
use rayon::prelude::*;

use super::math::{exponentiate, sigmoid};
use crate::{Routes, Selection, View};

/// Removes the best entry, the first among equals, and says where it was.
#[inline(always)]
fn take_best(ranks: &mut [f32]) -> usize {
    let top = largest(ranks);
    let place = ranks.iter().position(|&rank| rank == top).unwrap_or(0);
    ranks[place] = f32::NEG_INFINITY;
    place
}

/// A group ranks by the sum of its two best experts.
fn keep_best_groups(ranks: &mut [f32], rule: Selection) {
    let size = ranks.len() / rule.groups;
    let best_two = |group: &[f32]| {
        let mut rest = group.to_vec();
        (0..size.min(2)).map(|_| group[take_best(&mut rest)]).sum()
    };
    let mut group_ranks: Vec<f32> = ranks.chunks(size).map(best_two).collect();
    let kept: Vec<_> = (0..rule.kept_groups).map(|_| take_best(&mut group_ranks)).collect();
    for (_, group) in ranks.chunks_mut(size).enumerate().filter(|(index, _)| !kept.contains(index)) {
        group.fill(f32::NEG_INFINITY);
    }
}

pub fn route(logits: View, bias: Option<View>, rule: Selection) -> Routes {
    assert!(logits.shape[0] == 1 && rule.fits(logits.width()));
    let count = logits.lines() * rule.per_token;
    let mut routes = Routes { per_token: rule.per_token, experts: vec![0; count], weights: vec![0.0; count] };
    let tokens = routes.experts.par_chunks_mut(rule.per_token).zip(routes.weights.par_chunks_mut(rule.per_token));
    let scratch = || (vec![0.0; logits.width()], vec![0.0; logits.width()]);
    tokens.enumerate().with_min_len(256).for_each_init(scratch, |(scores, ranks), (token, (experts, weights))| {
        vectorized(
            #[inline(always)]
            || {
                scores.copy_from_slice(logits.row(0, token));
                let total = if rule.softmax { exponentiate(scores).1 } else { 1.0 };
                for score in scores.iter_mut() {
                    *score = if rule.softmax { *score / total } else { sigmoid(*score) };
                }
                ranks.copy_from_slice(scores);
                if let Some(bias) = bias {
                    ranks.iter_mut().zip(bias.row(0, 0)).for_each(|(rank, bias)| *rank += bias);
                }
                if rule.kept_groups < rule.groups {
                    keep_best_groups(ranks, rule);
                }
                for (expert, weight) in experts.iter_mut().zip(weights.iter_mut()) {
                    let best = take_best(ranks);
                    (*expert, *weight) = (best as u32, scores[best]);
                }
                let factor = rule.scale / if rule.renormalize { sum(weights) + 1e-20 } else { 1.0 };
                weights.iter_mut().for_each(|weight| *weight *= factor);
            },
        );
    });
    routes
}
