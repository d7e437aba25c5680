//! The text that sensitivity is measured on.

use latentq_compute::Device;
use latentq_model::Model;
use latentq_text::Windows;

use crate::forward::pass::stream_capacity;
use crate::forward::text::{Amount, SAMPLE_LENGTH, spread_sample};

const AMOUNT: Amount = Amount { work: 1e11, cpu_tokens: [1024, 4096], gpu_tokens: 4096 };

/// The tokens of the trials that go through a model together. A trial shares its earlier blocks with the clean stream.
pub fn wave_capacity(model: &Model, device: &Device) -> usize {
    stream_capacity(model, device) * if device.is_gpu() { 2 } else { 1 }
}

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
        // Every wave reads the whole model again, so a deep and wide one gets fewer tokens.
        let in_one_wave = (wave_capacity(model, device) / model.stages()).max(AMOUNT.cpu_tokens[0]);
        let usual = AMOUNT.tokens(model, device);
        let wanted = tokens
            .unwrap_or(if device.is_gpu() { usual.min(in_one_wave / SAMPLE_LENGTH * SAMPLE_LENGTH) } else { usual })
            .div_ceil(length);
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
