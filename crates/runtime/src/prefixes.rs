//! Snapshots of caches, so that a prefix is computed once.

use anyhow::Result;
use latentq_compute::Device;
use latentq_model::Cache;

/// A shorter gain is not worth a snapshot.
const LEAST_GAIN: usize = 16;
const MOST_SNAPSHOTS: usize = 8;

pub fn shared_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// Where to take snapshots of a prompt that is computed from `start` on.
///
/// Prompts go in sorted order, and `neighbours` holds what each, from this one on, shares with the next.
pub fn marks(neighbours: &[usize], start: usize, last: usize) -> Vec<usize> {
    let shared = neighbours.iter().scan(last, |least, &shared| {
        *least = shared.min(*least);
        Some(*least)
    });
    let mut marks: Vec<_> = shared.take_while(|&shared| shared >= start + LEAST_GAIN).collect();
    marks.reverse();
    marks.dedup_by(|later, kept| *later < *kept + LEAST_GAIN);
    marks
}

/// The most recently used come last.
pub struct Prefixes {
    snapshots: Vec<(Vec<u32>, Cache)>,
    room: u64,
}

impl Prefixes {
    pub fn new(room: u64) -> Self {
        Self { snapshots: Vec::new(), room }
    }

    /// A cache for as much of `tokens` as is known.
    pub fn restore(&mut self, device: &Device, tokens: &[u32]) -> Result<Cache> {
        let usable = |(own, cache): &(Vec<u32>, Cache)| {
            let shared = shared_length(own, tokens);
            if shared == own.len() || cache.can_rewind() { shared } else { 0 }
        };
        let best = self.snapshots.iter().map(usable).enumerate().max_by_key(|(_, length)| *length);
        let Some((index, length @ 1..)) = best else { return Ok(Cache::default()) };
        self.snapshots[index..].rotate_left(1);
        self.snapshots[self.snapshots.len() - 1].1.fork(device, length)
    }

    /// `tokens` are those that `cache` has been through.
    pub fn keep(&mut self, tokens: Vec<u32>, cache: Cache) {
        assert_eq!(tokens.len(), cache.tokens());
        self.snapshots.retain(|(own, _)| !(*own == tokens || cache.can_rewind() && tokens.starts_with(own)));
        self.snapshots.push((tokens, cache));
        let bytes = |snapshots: &[(_, Cache)]| snapshots.iter().map(|(_, cache)| cache.bytes().total()).sum::<u64>();
        while self.snapshots.len() > MOST_SNAPSHOTS || self.snapshots.len() > 1 && bytes(&self.snapshots) > self.room {
            self.snapshots.remove(0);
        }
    }

    pub fn clear(&mut self) {
        self.snapshots.clear();
    }
}
