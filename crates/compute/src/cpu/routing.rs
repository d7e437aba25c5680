//! Chooses each token's experts, sorts tokens by them, and adds their results up.

use std::ops::Range;

use latentq_codec::simd::{largest, sum, vectorized};
use rayon::prelude::*;

use super::host::from_rows;
use super::math::{add_scaled, exponentiate, sigmoid};
use crate::{Dispatch, Routes, Routing, Selection, Tensor, View};

/// Routes in runs of rows, one run for each expert.
pub struct Sorted {
    pub ends: Vec<usize>,
    /// Each row's token.
    pub sources: Vec<u32>,
    /// Each route's row, if its expert is among those dispatched to.
    picks: Vec<Option<u32>>,
}

impl Routing {
    pub(super) fn on_host(&self) -> &Routes {
        self.form.downcast_ref().expect("routes on the CPU")
    }
}

impl Dispatch<'_> {
    pub(super) fn on_host(&self) -> &Sorted {
        self.form.downcast_ref().expect("a dispatch on the CPU")
    }
}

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

pub fn route(logits: View, bias: Option<View>, rule: Selection) -> Routing {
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
    Routing { per_token: rule.per_token, tokens: logits.lines(), form: Box::new(routes) }
}

pub fn dispatch(routing: &Routing, experts: Range<usize>) -> Option<Dispatch<'_>> {
    let local = |expert: &u32| experts.contains(&(*expert as usize)).then(|| *expert as usize - experts.start);
    let (routes, mut next, mut rows) = (&routing.on_host().experts, vec![0; experts.len()], 0);
    routes.iter().filter_map(local).for_each(|matrix| next[matrix] += 1);
    next.iter_mut().for_each(|load| rows += std::mem::replace(load, rows));
    let mut sources = vec![0; rows];
    let place = |(route, expert)| {
        let row = &mut next[local(expert)?];
        sources[*row] = (route / routing.per_token) as u32;
        Some(std::mem::replace(row, *row + 1) as u32)
    };
    let picks = routes.iter().enumerate().map(place).collect();
    (rows > 0).then(|| Dispatch { routing, experts, form: Box::new(Sorted { ends: next, sources, picks }) })
}

pub fn combine(x: View, dispatch: &Dispatch) -> Tensor {
    let (picks, Routes { per_token, weights, .. }) = (&dispatch.on_host().picks, dispatch.routing.on_host());
    from_rows(
        [1, dispatch.routing.tokens, x.width()],
        #[inline(always)]
        |_, token, out| {
            out.fill(0.0);
            for route in token * per_token..(token + 1) * per_token {
                if let Some(row) = picks[route] {
                    add_scaled(out, weights[route], x.row(0, row as usize));
                }
            }
        },
    )
}
