//! How prompts are continued.

use anyhow::{Result, ensure};
use latentq_compute::MAX_BATCH;

use crate::Sampling;

/// How prompts are continued.
#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Generating")]
pub struct Settings {
    /// The most tokens to generate for each prompt
    #[arg(long, value_name = "N", default_value_t = Self::default().max_tokens)]
    pub max_tokens: usize,
    /// How tokens are chosen.
    #[command(flatten)]
    pub sampling: Sampling,
    /// Stop before this text; repeatable
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,
    /// Stop at this token id; repeatable
    #[arg(long, value_name = "ID")]
    pub stop_token: Vec<u32>,
    /// Go on past the model's own end of text
    #[arg(long)]
    pub ignore_end: bool,
    /// The most prompts that are continued together, up to 64
    #[arg(long, value_name = "N", default_value_t = Self::default().batch)]
    pub batch: usize,
    /// The bytes that their caches may come to; by default half of the device's working memory.
    #[arg(skip)]
    pub cache_bytes: Option<u64>,
    /// Whether to keep snapshots for a later call, such as a conversation's next turn.
    #[arg(skip)]
    pub remembers: bool,
    /// Whether to count where tokens are routed, which takes a little time outside what is measured.
    #[arg(skip)]
    pub counts_routes: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_tokens: 256,
            sampling: Sampling::default(),
            stop: Vec::new(),
            stop_token: Vec::new(),
            ignore_end: false,
            batch: MAX_BATCH,
            cache_bytes: None,
            remembers: false,
            counts_routes: false,
        }
    }
}

impl Settings {
    /// Refuses values that make no sense.
    pub fn check(&self) -> Result<()> {
        ensure!(self.max_tokens > 0, "--max-tokens must be at least 1");
        ensure!((1..=MAX_BATCH).contains(&self.batch), "--batch must be from 1 to {MAX_BATCH}");
        ensure!(!self.stop.iter().any(String::is_empty), "--stop needs some text");
        self.sampling.check()
    }
}
