//! Every family on every device. With no GPU, its tests are reported as skipped and not as passed.

#[path = "cli/support.rs"]
mod support;

use latentq::{Cache, Decoder, Device, DeviceChoice, Events, Model, Precision, logits};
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

/// Every way to continue a sequence, from packed weights, against one pass over decoded ones.
fn caches_change_nothing(name: &str, device: &str) {
    let scratch = Scratch::with(name);
    let tokens = read_tensors(&fixture(name).with_extension("expected.safetensors"))["input_ids"].integers();
    let tokens = Vec::from_iter(tokens.into_iter().cycle().take(150));
    scratch.json("quantize model -o packed --uniform --format int4 --method nearest");
    let expected = scratch.logits("packed", &tokens, &format!("--device {device}"));
    let (width, expected, tokens) =
        (expected.shape[1], expected.floats(), Vec::from_iter(tokens.iter().map(|&id| id as u32)));
    let (model, device) = (
        Model::open(&scratch.path("packed")).unwrap(),
        Device::open(device.parse().unwrap(), Precision::Exact).unwrap(),
    );
    let check = |what: &str, found: &[f32], first: usize| {
        let worst = distance(found, &expected[first * width..][..found.len()], width);
        assert!(worst < 1e-4, "{what} is {worst} from one pass");
    };

    let mut decoder = Decoder::new(&model, device.clone()).unwrap();
    for chunk in [1, 2, 7, 70, 150] {
        decoder.chunk = chunk;
        check(&format!("a chunk of {chunk}"), &decoder.logits(&tokens, &mut Cache::default()).unwrap(), 0);
    }
    let after = |length: usize| {
        let mut cache = Cache::default();
        decoder.logits(&tokens[..length], &mut cache).unwrap();
        cache
    };
    let lengths = [40, 0, 3, 97];
    let mut caches = lengths.map(after);
    for step in 0..5 {
        let found = decoder.step(&lengths.map(|length| tokens[length + step]), &mut caches).unwrap();
        found.chunks(width).zip(lengths).for_each(|(row, length)| check("a batch", row, length + step));
    }
    let mut original = after(33);
    let mut snapshot = original.fork(&device, 33).unwrap();
    decoder.logits(&tokens[100..], &mut original).unwrap();
    check("a restored prefix", &decoder.logits(&tokens[33..], &mut snapshot).unwrap(), 33);
    if original.can_rewind() {
        check(
            "a shortened prefix",
            &decoder.logits(&tokens[20..], &mut original.fork(&device, 20).unwrap()).unwrap(),
            20,
        );
    }

    // A KL goes with the square of a distance. Rounding may change a close choice of experts, so medians are compared.
    let median_distance = |found: &[f32], first: usize| {
        let rows = found.chunks(width).zip(expected[first * width..].chunks(width));
        let mut distances: Vec<_> = rows.map(|(found, expected)| distance(found, expected, width)).collect();
        distances.sort_by(f32::total_cmp);
        distances[distances.len() / 2]
    };
    let source = Decoder::new(Model::open(&scratch.path("model")).unwrap(), device.clone()).unwrap();
    let of_weights = median_distance(&source.logits(&tokens, &mut Cache::default()).unwrap(), 0);
    let (mut fast, mut cache) = (Decoder::new(&model, device.at(Precision::Fast)).unwrap(), Cache::default());
    for (part, chunk) in [(0..70, 70), (70..135, 65), (135..150, 1)] {
        fast.chunk = chunk;
        let share = (median_distance(&fast.logits(&tokens[part.clone()], &mut cache).unwrap(), part.start)
            / of_weights)
            .powi(2);
        assert!(share < 0.05, "fast kernels add {share} of the weights' error at {part:?}");
    }
}

/// With room for the experts as they are stored, and with room for only some of them.
fn little_memory_changes_nothing(name: &str, device: &str) {
    let scratch = Scratch::with(name);
    scratch.json("quantize model -o packed --uniform --format int4 --method nearest");
    let (device, tokens) = (
        Device::open(device.parse().unwrap(), Precision::Exact).unwrap(),
        Vec::from_iter((0..700).map(|at| at * 7 % 200)),
    );
    for model in ["model", "packed"].map(|folder| Model::open(&scratch.path(folder)).unwrap()) {
        let bulk = model.inventory.units.iter().find(|unit| unit.role == model.inventory.bulk_role()).unwrap();
        let run = |memory: u64| logits(&model, &device.limited(memory), &tokens, Events::SILENT).unwrap();
        let expected = run(u64::MAX);
        for bytes_per_weight in [1, 6] {
            let worst = distance(&run(bytes_per_weight * bulk.size() as u64), &expected, model.vocabulary());
            assert!(worst < 1e-4, "{worst} off, with {bytes_per_weight} bytes for each weight");
        }
    }
}

fn main() {
    let (has_gpu, mut trials) = (Device::open(DeviceChoice::Cuda(0), Precision::Exact).is_ok(), Vec::new());
    let checks: [(&str, Check); 5] = [
        ("logits_match_the_reference", logits_match_the_reference),
        ("calibration_beats_nearest", calibration_beats_nearest),
        ("a_budget_is_met", a_budget_is_met),
        ("caches_change_nothing", caches_change_nothing),
        ("little_memory_changes_nothing", little_memory_changes_nothing),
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
