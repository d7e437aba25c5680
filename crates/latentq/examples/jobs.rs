//! Does every job through the library, with its defaults, and times each.
//!
//! `cargo run --release --example jobs -- MODEL WORK` prints one JSON line for each. WORK is a new folder.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use latentq::conversion::{ConversionOptions, Layout, convert};
use latentq::regression::{self, Named};
use latentq::report::{Policy, gate};
use latentq::{
    Analysis, CalibrationOptions, Device, DeviceChoice, DeviceOptions, Events, Method, Model, Precision, Prompt,
    Recipe, Runtime, Settings, Subject, Workload, analyze, inspect, logits, quantize, validate,
};
use serde_json::json;

const QUIET: Events = Events::SILENT;

fn timed<T>(job: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    work().inspect(|_| println!("{}", json!({"job": job, "seconds": start.elapsed().as_secs_f64()})))
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [name, work] = arguments.as_array().context("usage: jobs MODEL WORK")?;
    let (source, work) = (latentq::hub::resolve(name, &|_| ())?, PathBuf::from(work));
    let (packed, open) = (work.join("packed"), |precision| Device::open(DeviceChoice::Auto, precision));

    timed("inspect", || Ok(inspect(&Subject::open(&source)?)))?;
    let data = CalibrationOptions { method: Some(Method::Nearest), ..CalibrationOptions::default() };
    timed("nearest", || quantize(&source, &work.join("nearest"), &Recipe { data, ..Recipe::default() }, QUIET))?;
    timed("quantize", || quantize(&source, &packed, &Recipe::default(), QUIET))?;
    timed("analyze", || analyze(&Model::open(&source)?, &Analysis::default(), QUIET))?;
    let validation = timed("validate", || validate(&packed, &DeviceOptions::default(), QUIET))?;
    ensure!(validation.ok, "{}", validation.problems.join("\n"));

    let options =
        ConversionOptions { to: Layout::Modelopt, format: None, allow_lossy: false, shard_size: None, force: false };
    timed("convert", || convert(&packed, &work.join("converted"), &options, QUIET))?;
    let report = timed("eval", || {
        let (source, candidate) =
            (Named { name, model: &Model::open(&source)? }, Named { name: "packed", model: &Model::open(&packed)? });
        regression::evaluate(source, candidate, &regression::Options::default(), &[], QUIET)
    })?;
    timed("gate", || gate(&report, None, &Policy::built_in()))?;

    timed("logits", || logits(&Model::open(&packed)?, &open(Precision::Exact)?, &Vec::from_iter(0..256), QUIET))?;
    timed("run", || {
        let mut runtime = Runtime::open(&packed, open(Precision::Fast)?)?;
        let prompt = Prompt::text(&runtime.tokenizer, "Once upon a time")?;
        runtime.generate(&[prompt], &Settings { max_tokens: 64, ignore_end: true, ..Settings::default() })
    })?;
    timed("bench", || {
        Runtime::open(&packed, open(Precision::Fast)?)?.measure(Workload { batch: 8, context: 128, steps: 64 })
    })?;
    Ok(())
}
