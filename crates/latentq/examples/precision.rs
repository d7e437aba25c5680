//! Measures what the runtime's fast kernels add to the KL that packed weights cost.
//!
//! `cargo run --release --example precision -- SOURCE PACKED TEXT WINDOWS` prints one JSON line.

use anyhow::{Context, Result};
use latentq::{Cache, Decoder, Device, DeviceChoice, Model, Precision, Tokenizer};
use latentq_text::{Source, Windows};
use serde_json::json;

const LENGTH: usize = 256;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [source, packed, text, count] = arguments.as_array().context("usage: precision SOURCE PACKED TEXT WINDOWS")?;
    let tokens =
        Windows::read(&Tokenizer::open(source.as_ref())?, &[Source::File(text.into())], count.parse()?, LENGTH, 0)?
            .tokens;
    let device = Device::open(DeviceChoice::Auto, Precision::Exact)?;
    let open = |path: &str, precision| Decoder::new(Model::open(path.as_ref())?, device.at(precision));
    let (source, exact, mut fast) =
        (open(source, Precision::Exact)?, open(packed, Precision::Exact)?, open(packed, Precision::Fast)?);

    let mut totals = [0.0; 5];
    for window in tokens.chunks(LENGTH) {
        let logits = |decoder: &Decoder| {
            device.upload([1, LENGTH, source.model().vocabulary()], &decoder.logits(window, &mut Cache::default())?)
        };
        let (expected, mut found) = (logits(&source)?, vec![logits(&exact)?]);
        for chunk in [LENGTH, 1] {
            fast.chunk = chunk;
            found.push(logits(&fast)?);
        }
        let pairs = found.iter().map(|found| [&expected, found]).chain(found[1..].iter().map(|fast| [&found[0], fast]));
        for (total, pair) in totals.iter_mut().zip(pairs) {
            *total +=
                device.compare(pair.map(|side| side.view()), window)?.iter().map(|at| f64::from(at.kl)).sum::<f64>();
        }
    }
    // The rise in the KL from the source is noisy, so the KL between the two precisions is given too.
    let [weights, prefill, decode, prefill_apart, decode_apart] = totals.map(|total| total / tokens.len() as f64);
    let shares = |with: f64, apart: f64| json!({"adds": with / weights - 1.0, "from_exact": apart / weights});
    println!(
        "{}",
        json!({"kl": weights, "prefill": shares(prefill, prefill_apart), "decode": shares(decode, decode_apart)})
    );
    Ok(())
}
