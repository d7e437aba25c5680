//! The text that sensitivity is measured on.

use latentq_compute::Device;
use latentq_model::Model;
use latentq_text::Windows;

use crate::forward::text::{Amount, SAMPLE_LENGTH, spread_sample};

const AMOUNT: Amount = Amount { work: 1e11, cpu_tokens: [1024, 4096], gpu_tokens: 4096 };

/// Calibration text divided between probing a model and a trial of the solver.
pub struct Sample {
    /// Short sequences from all over the text.
    pub probes: Vec<u32>,
    pub length: usize,
    /// Whole windows that the probes are not from, where there is enough text.
    pub training: Vec<u32>,
    pub training_length: usize,
}

impl Sample {
    pub fn new(model: &Model, device: &Device, windows: &Windows, tokens: Option<usize>) -> Self {
        let (length, count) = (windows.length.min(SAMPLE_LENGTH), windows.count());
        let wanted = tokens.unwrap_or_else(|| AMOUNT.tokens(model, device)).div_ceil(length);
        // Every fourth window trains the solver, and the others are cut up for probes.
        let share = |training: bool| {
            windows
                .tokens
                .chunks(windows.length)
                .enumerate()
                .filter(move |(at, _)| (at % 4 == 0) == training || count == 1)
        };
        Self {
            probes: spread_sample(share(false).map(|(_, window)| window), length, wanted),
            training: share(true).flat_map(|(_, window)| window).copied().collect(),
            training_length: windows.length,
            length,
        }
    }
}
