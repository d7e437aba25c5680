//! Chooses and orders the equal windows of tokens that a model is run on.

use anyhow::{Result, ensure};

use crate::source::SourceReader;
use crate::token_run::TokenRun;
use crate::{Source, Tokenizer};

/// A seed other than 0 draws from this many times the windows it needs, which keeps large files cheap.
const POOL_FACTOR: usize = 4;

/// The name and domain of a window that is made of several texts' remainders.
const MIXED: &str = "mixed";

/// Equal runs of tokens, each of which a model sees on its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Windows {
    /// Tokens in each window.
    pub length: usize,
    /// The windows, one after another.
    pub tokens: Vec<u32>,
    /// Where each window came from.
    pub origins: Vec<Origin>,
}

/// Where a window came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The file's name without its folders, or the built-in document's name.
    pub text: String,
    /// The file's name without its extension, or the built-in document's domain.
    pub domain: String,
}

impl Windows {
    /// Cuts up to `count` windows of `length` tokens, reading little more of each file than that takes.
    ///
    /// Sources take turns, and the built-in domains appear in proportion to their size, so any prefix of the result
    /// is a fair mix. With seed 0 a file gives consecutive windows from its first token; another seed draws another
    /// subset. There are fewer than `count` windows if the text runs out, and less than one is an error.
    pub fn read(tokenizer: &Tokenizer, sources: &[Source], count: usize, length: usize, seed: u64) -> Result<Self> {
        ensure!(count > 0 && length > 0, "the number of windows and their length must both be at least 1");
        ensure!(!sources.is_empty(), "no text was given to cut windows from");
        let readers = read_enough(tokenizer, sources, count, length, if seed == 0 { 1 } else { POOL_FACTOR })?;

        let mut ranked = Vec::new();
        for (source, reader) in sources.iter().zip(&readers) {
            ensure!(
                reader.runs.iter().any(|run| !run.tokens.is_empty()),
                "{source} has 0 tokens; give a file with text"
            );
            let in_file_order = seed == 0 && matches!(source, Source::File(_));
            let queue = mix_runs(&reader.runs, length, (!in_file_order).then_some(seed));
            ranked.extend(queue.into_iter().enumerate());
        }
        ranked.sort_by_key(|(turn, _)| *turn);

        let remainders = join_remainders(&readers, length);
        let last_resort = (0..remainders.tokens.len() / length).map(|index| remainders.window(index, length));
        let mut windows = Self { length, tokens: Vec::new(), origins: Vec::new() };
        for (tokens, origin) in ranked.into_iter().map(|(_, window)| window).chain(last_resort).take(count) {
            windows.tokens.extend_from_slice(tokens);
            windows.origins.push(origin.clone());
        }
        ensure!(
            windows.count() > 0,
            "{} gave {} tokens, less than one window of {length}; use more text or shorter windows",
            sources.iter().map(Source::to_string).collect::<Vec<_>>().join(" and "),
            remainders.tokens.len()
        );
        Ok(windows)
    }

    /// The number of windows.
    pub fn count(&self) -> usize {
        self.origins.len()
    }
}

/// Reads `pool_factor` times an equal share of `count` windows from each source, and more if others fall short.
fn read_enough<'a>(
    tokenizer: &'a Tokenizer,
    sources: &'a [Source],
    count: usize,
    length: usize,
    pool_factor: usize,
) -> Result<Vec<SourceReader<'a>>> {
    let mut readers = sources.iter().map(|source| SourceReader::open(source, tokenizer)).collect::<Result<Vec<_>>>()?;
    let mut share = count.div_ceil(sources.len());
    loop {
        let mut available = 0;
        for reader in &mut readers {
            reader.read_up_to(share.saturating_mul(length).saturating_mul(pool_factor))?;
            available += reader.runs.iter().map(|run| run.tokens.len() / length).sum::<usize>().min(share);
        }
        if available >= count || readers.iter().all(SourceReader::is_exhausted) {
            return Ok(readers);
        }
        share = share.saturating_mul(2).min(count);
    }
}

/// All the windows of `runs`: one from each run first, then each run in proportion to its size.
fn mix_runs(runs: &[TokenRun], length: usize, seed: Option<u64>) -> Vec<(&[u32], &Origin)> {
    let mut windows = Vec::new();
    for run in runs {
        let count = run.tokens.len() / length;
        let mut order: Vec<usize> = (0..count).collect();
        if let Some(seed) = seed {
            order.sort_by_key(|&index| spread_key(index, seed));
        }
        let ranked = order.into_iter().enumerate();
        windows.extend(ranked.map(|(rank, index)| (rank as f64 / count as f64, run.window(index, length))));
    }
    windows.sort_by(|(left, _), (right, _)| left.total_cmp(right));
    windows.into_iter().map(|(_, window)| window).collect()
}

/// Sorting by this key spreads every prefix evenly over the text, where a shuffle would leave clumps and gaps.
///
/// It is the fractional part of `index * φ + seed * √2` in fixed point.
fn spread_key(index: usize, seed: u64) -> u64 {
    (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(seed.wrapping_mul(0x6a09_e667_f3bc_c909))
}

/// What no whole window covers, which is much of the text when windows are long.
fn join_remainders(readers: &[SourceReader], length: usize) -> TokenRun {
    let origin = Origin { text: MIXED.into(), domain: MIXED.into() };
    let mut joined = TokenRun::default();
    for run in readers.iter().flat_map(|reader| &reader.runs) {
        joined.push(run.remainder(length), &origin);
    }
    joined
}
