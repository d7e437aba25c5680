//! Times the forward pass with resident weights, through the library.
//!
//! `cargo run --release --example forward -- MODEL LENGTH...` prints one JSON line for each length.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use latentq::{Device, DeviceChoice, Model, Precision};
use latentq_model::{Resident, Run, Stream};
use serde_json::json;

const REPEATS: usize = 3;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let model = Model::open(Path::new(&arguments.next().context("usage: forward MODEL LENGTH...")?))?;
    let (device, resident) = (Device::open(DeviceChoice::Auto, Precision::Fast)?, Resident::default());
    let run = Run::new(&model, &device, &resident);
    for length in arguments {
        let length: usize = length.parse()?;
        let tokens: Vec<_> =
            (0..length).map(|at| ((at.wrapping_mul(0x9e37_79b9) >> 7) % model.vocabulary()) as u32).collect();
        let mut best = vec![f64::INFINITY; model.stages()];
        // The first turn also loads the weights.
        for _ in 0..=REPEATS {
            let mut stream = Stream::new(&tokens, length);
            for (stage, best) in best.iter_mut().enumerate() {
                let start = Instant::now();
                run.advance(stage, &mut stream)?;
                device.download(stream.hidden().rows(0..1))?;
                *best = best.min(start.elapsed().as_secs_f64());
            }
        }
        let mut blocks = indexmap::IndexMap::<_, f64>::new();
        for (stage, seconds) in best.iter().enumerate() {
            *blocks.entry(model.sublayer(stage).map_or("ends", |sublayer| sublayer.block.kind())).or_default() +=
                seconds;
        }
        println!("{}", json!({"length": length, "seconds": best.iter().sum::<f64>(), "blocks": blocks}));
    }
    device.timings().into_iter().for_each(|(name, calls, time)| eprintln!("{time:12.1?} {calls:7} calls  {name}"));
    Ok(())
}
