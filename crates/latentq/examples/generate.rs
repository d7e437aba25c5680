//! Validates a packed model, reads its logits and generates from it, through the library.
//!
//! `cargo run --release --example generate -- MODEL PROMPT`

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use latentq::{Cache, Device, DeviceChoice, DeviceOptions, Events, Precision, Prompt, Runtime, Settings, validate};

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (path, text) =
        arguments.next().map(PathBuf::from).zip(arguments.next()).context("usage: generate MODEL PROMPT")?;

    // Opening checks structure and hashes. This also replays the canary.
    let validation = validate(&path, &DeviceOptions::default(), Events::SILENT)?;
    ensure!(validation.ok, "{}", validation.problems.join("\n"));

    let mut runtime = Runtime::open(&path, Device::open(DeviceChoice::Auto, Precision::Fast)?)?;
    let prompt = Prompt::text(&runtime.tokenizer, &text)?;
    let logits = runtime.decoder.logits(&prompt.tokens, &mut Cache::default())?;
    println!("{} logits for {} tokens", logits.len(), prompt.tokens.len());

    print!("{text}");
    runtime.stream(&[prompt], &Settings { max_tokens: 32, ..Settings::default() }, &mut |_, piece| {
        print!("{piece}");
        ControlFlow::Continue(())
    })?;
    println!();
    Ok(())
}
