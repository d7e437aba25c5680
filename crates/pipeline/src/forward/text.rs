//! Which text a job reads, and how much of it by default.

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use latentq_calibration::{CORPUS, Document, EVALUATION};
use latentq_compute::Device;
use latentq_model::Model;
use latentq_runtime::{Runtime, Sampling, Settings};
use latentq_text::{Source, Tokenizer, Windows};

use super::pass::stream_capacity;
use crate::{CalibrationOptions, Events};

/// A default amount of text: `work` multiplications' worth on a CPU, within bounds.
pub struct Amount {
    pub work: f64,
    pub cpu_tokens: [usize; 2],
    pub gpu_tokens: usize,
}

const CALIBRATION: Amount = Amount { work: 7e12, cpu_tokens: [16_384, 65_536], gpu_tokens: 262_144 };
const FINAL_SCORE: Amount = Amount { work: 9e11, cpu_tokens: [2048, 8192], gpu_tokens: 8192 };
const EVALUATION_TEXT: Amount = Amount { work: 3.6e12, cpu_tokens: [8192, 16_384], gpu_tokens: 16_384 };

/// In place of a file, this asks for text that the model writes. `./self` is a file.
pub(crate) const SELF: &str = "self";
const OPENING_TOKENS: usize = 8;

const SHORT_WINDOW: usize = 512;
const LONG_WINDOW: usize = 2048;

impl Amount {
    pub fn tokens(&self, model: &Model, device: &Device) -> usize {
        let affordable = 1 << (self.work / model.active_weights() as f64).log2().max(0.0) as u32;
        if device.is_gpu() { self.gpu_tokens } else { usize::clamp(affordable, self.cpu_tokens[0], self.cpu_tokens[1]) }
    }
}

fn sources(files: &[PathBuf], built_in: &'static [Document]) -> Vec<Source> {
    if files.is_empty() { vec![Source::BuiltIn(built_in)] } else { files.iter().cloned().map(Source::File).collect() }
}

fn announce(purpose: &str, sources: &[Source], windows: &Windows, asked: Option<usize>, events: Events) {
    let names: Vec<_> = sources.iter().map(Source::to_string).collect();
    let short = asked
        .filter(|&asked| asked > windows.count())
        .map(|asked| format!(", which has fewer than the {asked} asked for"));
    let (count, length) = (windows.count(), windows.length);
    events.note(format!(
        "{purpose}: {count} windows of {length} tokens from {}{}",
        names.join(" and "),
        short.unwrap_or_default()
    ));
}

/// The windows that `eval` scores: of the files or, with none, of the built-in evaluation text.
pub fn evaluation_windows(
    model: &Model,
    device: &Device,
    files: &[PathBuf],
    [count, length]: [Option<usize>; 2],
    seed: u64,
    events: Events,
) -> Result<Windows> {
    let (tokenizer, sources) = (Tokenizer::open(&model.inventory.checkpoint.folder)?, sources(files, EVALUATION));
    let length = length.unwrap_or(SHORT_WINDOW);
    ensure!(length > 1, "--length must be at least 2, so that there is a next token to predict");
    let windows = Windows::read(
        &tokenizer,
        &sources,
        count.unwrap_or(EVALUATION_TEXT.tokens(model, device).div_ceil(length)),
        length,
        seed,
    )?;
    announce("Evaluation", &sources, &windows, count, events);
    Ok(windows)
}

/// Has the model write the rest of each window, after its first few tokens, which keep the windows' subjects varied.
fn rewrite(windows: &mut Windows, model: &Model, device: &Device, seed: u64, events: Events) -> Result<()> {
    let (length, given) = (windows.length, OPENING_TOKENS.min(windows.length - 1));
    let prompts: Vec<_> = windows.tokens.chunks(length).map(|window| window[..given].to_vec().into()).collect();
    let settings = Settings {
        max_tokens: length - given,
        sampling: Sampling { temperature: Some(1.0), seed, ..Sampling::default() },
        ignore_end: true,
        // Fixed, since the size of a batch changes rounding, and so which tokens are drawn.
        cache_bytes: Some(if device.is_gpu() { 8 << 30 } else { 1 << 30 }),
        ..Settings::default()
    };
    events.start("Sampling text from the model", prompts.len() * settings.max_tokens);
    let completions = Runtime::new(model, device.clone())?.stream(&prompts, &settings, &mut |_, _| {
        events.advance(1);
        ControlFlow::Continue(())
    })?;
    for (window, completion) in windows.tokens.chunks_mut(length).zip(completions) {
        window[given..].copy_from_slice(&completion.tokens);
    }
    model.inventory.checkpoint.release_pages();
    Ok(())
}

/// The windows to calibrate on and, if the user's files have that many more, `spare_tokens` of those that follow.
pub fn calibration_windows(
    model: &Model,
    device: &Device,
    options: &CalibrationOptions,
    spare_tokens: usize,
    seed: u64,
    events: Events,
) -> Result<(Windows, Option<Windows>)> {
    let is_sampled = options.calibration.iter().any(|path| path.as_os_str() == SELF);
    ensure!(
        !is_sampled || options.calibration.len() == 1,
        "--calibration self cannot be mixed with files; give one or the other"
    );
    let files = if is_sampled { &[] } else { &options.calibration[..] };
    let (tokenizer, sources) = (Tokenizer::open(&model.inventory.checkpoint.folder)?, sources(files, CORPUS));
    let length = options.length.unwrap_or(if device.is_gpu() { LONG_WINDOW } else { SHORT_WINDOW });
    ensure!(length > 1 && options.windows != Some(0), "--length must be at least 2, and --windows at least 1");
    // All calibration streams are alive at once, so by default they get three eighths of the memory at most.
    let tokens = CALIBRATION.tokens(model, device).min(3 * stream_capacity(model, device)).max(1);
    let count = options.windows.unwrap_or(tokens.div_ceil(length));
    let spare = if files.is_empty() { 0 } else { spare_tokens.div_ceil(length) };

    let mut calibration = Windows::read(&tokenizer, &sources, count.saturating_add(spare), length, seed)?;
    let kept = count.min(calibration.count());
    let rest = Windows {
        length,
        tokens: calibration.tokens.split_off(kept * length),
        origins: calibration.origins.split_off(kept),
    };
    announce(
        if is_sampled { "Openings for calibration" } else { "Calibration" },
        &sources,
        &calibration,
        options.windows,
        events,
    );
    if is_sampled {
        rewrite(&mut calibration, model, device, seed, events).context("cannot sample calibration text, which needs the whole model on the device; give a file or use the built-in corpus")?;
    }
    let rest = (spare > 0 && rest.count() == spare).then_some(rest);
    rest.iter().for_each(|rest| announce("Score", &sources, rest, None, events));
    Ok((calibration, rest))
}

/// The text of a calibrated run.
pub struct Texts {
    pub calibration: Windows,
    /// For the final score. Calibration has not seen it.
    pub held_out: Windows,
}

impl Texts {
    /// Without `scoring` files, the score is taken on what follows the calibration windows, or on the built-in text.
    pub fn read(
        model: &Model,
        device: &Device,
        options: &CalibrationOptions,
        scoring: &[PathBuf],
        seed: u64,
        events: Events,
    ) -> Result<Self> {
        let score_tokens = FINAL_SCORE.tokens(model, device);
        let spare_tokens = if scoring.is_empty() { score_tokens } else { 0 };
        let (calibration, rest) = calibration_windows(model, device, options, spare_tokens, seed, events)?;
        if let Some(held_out) = rest {
            return Ok(Self { calibration, held_out });
        }
        let (tokenizer, sources) = (Tokenizer::open(&model.inventory.checkpoint.folder)?, sources(scoring, EVALUATION));
        let held_out = Windows::read(&tokenizer, &sources, score_tokens / SHORT_WINDOW, SHORT_WINDOW, 0)?;
        announce("Score", &sources, &held_out, None, events);
        Ok(Self { calibration, held_out })
    }
}

/// Many short sequences vary less than a few long ones.
pub const SAMPLE_LENGTH: usize = 128;

/// Up to `count` sequences of `length` tokens, from all over some windows.
pub fn spread_sample<'a>(windows: impl Iterator<Item = &'a [u32]>, length: usize, count: usize) -> Vec<u32> {
    let pieces: Vec<_> = windows.flat_map(|window| window.chunks_exact(length)).collect();
    let count = count.clamp(1, pieces.len());
    (0..count).flat_map(|at| pieces[(2 * at + 1) * pieces.len() / (2 * count)]).copied().collect()
}
