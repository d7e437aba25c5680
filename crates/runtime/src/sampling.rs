//! Chooses a token from logits.

use anyhow::{Result, ensure};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// How tokens are chosen. By default, always the likeliest.
#[derive(clap::Args, Clone, Copy, Debug, Default)]
pub struct Sampling {
    /// Sample at this temperature; 0 takes the likeliest token [default: 0, or 1 with --top-k or --top-p]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    pub temperature: Option<f32>,
    /// Sample from this many of the likeliest tokens
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// Sample from the fewest likeliest tokens that have this much probability
    #[arg(long, value_name = "P")]
    pub top_p: Option<f32>,
    /// Each prompt has its own stream of random numbers, from this and its place in the list.
    #[arg(skip)]
    pub seed: u64,
}

impl Sampling {
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(self.temperature.is_none_or(|t| t.is_finite() && t >= 0.0), "--temperature must be 0 or more");
        ensure!(self.top_p.is_none_or(|p| p > 0.0 && p <= 1.0), "--top-p must be above 0, and at most 1");
        ensure!(self.top_k != Some(0), "--top-k must be at least 1");
        Ok(())
    }

    pub(crate) fn is_greedy(&self) -> bool {
        self.temperature.map_or(self.top_k.is_none() && self.top_p.is_none(), |temperature| temperature == 0.0)
    }

    pub(crate) fn generator(&self, prompt: usize) -> ChaCha8Rng {
        let mut generator = ChaCha8Rng::seed_from_u64(self.seed);
        generator.set_stream(prompt as u64);
        generator
    }

    /// The logits must be finite.
    pub(crate) fn draw(&self, logits: &[f32], generator: &mut ChaCha8Rng) -> u32 {
        let (top, temperature) = (logits.iter().copied().fold(f32::MIN, f32::max), self.temperature.unwrap_or(1.0));
        let mut odds: Vec<_> = logits.iter().map(|logit| ((logit - top) / temperature).exp()).zip(0u32..).collect();
        let likelier = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let sum = |odds: &[(f32, u32)]| odds.iter().map(|(odds, _)| f64::from(*odds)).sum::<f64>();
        if let Some(count) = self.top_k.filter(|&count| count < odds.len()) {
            odds.select_nth_unstable_by(count, likelier);
            odds.truncate(count);
            odds.sort_unstable_by(likelier);
        }
        if let Some(share) = self.top_p.map(f64::from) {
            // Tokens under this floor cannot add up to what is left out, so they need no sorting.
            let (total, count) = (sum(&odds), odds.len() as f64);
            odds.retain(|(odds, _)| f64::from(*odds) >= ((1.0 - share) * total / count).min(1.0));
            odds.sort_unstable_by(likelier);
            odds.truncate(1 + reaching(&odds, share * total));
        }
        let uniform = ((generator.next_u64() >> 11) + 1) as f64 / (1u64 << 53) as f64;
        odds[reaching(&odds, uniform * sum(&odds))].1
    }
}

/// The first place at which the running sum reaches `level`, or else the last.
fn reaching(odds: &[(f32, u32)], level: f64) -> usize {
    let mut sum = 0.0;
    let reaches = |(odds, _): &(f32, u32)| {
        sum += f64::from(*odds);
        sum >= level
    };
    odds.iter().position(reaches).unwrap_or(odds.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_probabilities() {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let squared = [1.0, 16.0, 4.0, 9.0].map(|odds| odds / 30.0);
        for (temperature, top_k, top_p, expected) in [
            (1.0, None, None, [0.1, 0.4, 0.2, 0.3]),
            (0.5, None, None, squared),
            (1.0, Some(3), None, [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]),
            (1.0, None, Some(0.6), [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]),
            (1.0, Some(2), Some(0.5), [0.0, 1.0, 0.0, 0.0]),
            (1e-30, None, None, [0.0, 1.0, 0.0, 0.0]),
        ] {
            let sampling = Sampling { temperature: Some(temperature), top_k, top_p, seed: 7 };
            let (mut generator, mut shares) = (sampling.generator(0), [0.0f64; 4]);
            (0..40_000).for_each(|_| shares[sampling.draw(&logits, &mut generator) as usize] += 1.0 / 40_000.0);
            let agrees =
                |(found, expected): (&f64, f64)| (found - expected).abs() <= if expected == 0.0 { 0.0 } else { 0.01 };
            assert!(shares.iter().zip(expected).all(agrees), "{sampling:?} gave {shares:?}");
        }
    }
}
