//! Every family on every device. With no GPU, its tests are reported as skipped and not as passed.

#[path = "cli/support.rs"]
mod support;

use latentq::{Device, DeviceChoice, Precision};
use libtest_mimic::{Arguments, Trial};
use support::{QUICK, Scratch, distance, fixture, fixtures, number, read_tensors};

/// Takes a fixture and a device.
type Check = fn(&str, &str);

fn logits_match_the_reference(name: &str, device: &str) {
    let expected = read_tensors(&fixture(name).with_extension("expected.safetensors"));
    let found = Scratch::with(name).logits("model", &expected["input_ids"].integers(), &format!("--device {device}"));
    let (width, rows) = (found.shape[1], found.floats());
    let picked: Vec<_> = expected["positions"]
        .integers()
        .into_iter()
        .flat_map(|at| &rows[at as usize * width..][..width])
        .copied()
        .collect();
    let worst = distance(&picked, &expected["logits"].floats(), width);
    assert!(worst < 1e-4, "the logits are {worst} from the reference");
}

/// The output is checked on the CPU, whichever device made it.
fn calibration_beats_nearest(name: &str, device: &str) {
    let scratch = Scratch::with(name);
    scratch
        .json(&format!("quantize model -o solved --uniform --format int4 --windows 32 --length 128 --device {device}"));
    scratch.json("quantize model -o nearest --uniform --format int4 --method nearest");
    let [solved, nearest] = ["solved", "nearest"]
        .map(|folder| number(&scratch.json(&format!("eval model {folder} --device cpu {QUICK}"))["kl"]));
    assert!(0.0 < solved && solved < nearest, "a KL of {solved} against nearest rounding's {nearest}");
    assert_eq!(scratch.json("validate solved --device cpu")["ok"], true);
}

fn a_budget_is_met(name: &str, device: &str) {
    let scratch = Scratch::with(name);
    let budget = (0.85 * number(&scratch.json("inspect model")["bytes"])) as u64;
    let outcome =
        scratch.json(&format!("quantize model -o out --size {budget} --edge-layers 0 {QUICK} --device {device}"));
    assert!(number(&outcome["bytes"]) <= budget as f64 && number(&outcome["kl"]) > 0.0);
    assert_eq!(scratch.json(&format!("validate out --device {device}"))["ok"], true);
}

fn main() {
    let (has_gpu, mut trials) = (Device::open(DeviceChoice::Cuda(0), Precision::Exact).is_ok(), Vec::new());
    let checks: [(&str, Check); 3] = [
        ("logits_match_the_reference", logits_match_the_reference),
        ("calibration_beats_nearest", calibration_beats_nearest),
        ("a_budget_is_met", a_budget_is_met),
    ];
    for (device, present) in [("cpu", true), ("cuda", has_gpu)] {
        for (name, (check_name, check)) in
            fixtures().into_iter().flat_map(|name| checks.map(|check| (name.clone(), check)))
        {
            let trial = Trial::test(format!("{device}::{check_name}::{name}"), move || {
                check(&name, device);
                Ok(())
            });
            trials.push(trial.with_ignored_flag(!present));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
