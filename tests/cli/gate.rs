//! What `gate` passes and fails.

use std::fs;

use serde_json::{Value, json};

use crate::report::{BRIEF, items};
use crate::support::{Scratch, Tensors, number};

const MEASURE: &str = "--windows 16 --length 256 --context 1024 --no-probes";
const CALIBRATE: &str = "--uniform --windows 64 --length 256";

/// A scratch folder with `report.json`, and the same report as `baseline.json`.
fn with_reports() -> Scratch {
    let scratch = Scratch::with("k3-nano");
    scratch.json("quantize model -o out --uniform --method nearest");
    scratch.json(&format!("eval model out {BRIEF} -o report.json -o baseline.json"));
    scratch
}

/// The checks that a gate fails.
#[track_caller]
fn failures(scratch: &Scratch, arguments: &str) -> Vec<Value> {
    let verdict = scratch.json_with(1, &format!("gate {arguments}"));
    assert_eq!(verdict["passed"], false);
    items(&verdict["checks"]).iter().filter(|check| check["passed"] == false).cloned().collect()
}

#[track_caller]
fn failed_names(scratch: &Scratch, arguments: &str) -> Vec<Value> {
    failures(scratch, arguments).into_iter().map(|check| check["name"].clone()).collect()
}

fn edit_bytes(tensors: &mut Tensors, [within, ending]: [&str; 2], edit: impl Fn(&mut [u8])) {
    let is_chosen = |name: &str| name.contains(".layers.2.") && name.contains(within) && name.ends_with(ending);
    let chosen: Vec<_> = tensors.iter_mut().filter(|(name, _)| is_chosen(name)).collect();
    assert!(!chosen.is_empty());
    chosen.into_iter().for_each(|(_, tensor)| edit(&mut tensor.bytes));
}

fn double(bytes: &mut [u8]) {
    let doubled = 2.0 * bytemuck::pod_read_unaligned::<f32>(bytes);
    bytes.copy_from_slice(&doubled.to_le_bytes());
}

/// Rounds BF16 values to 15 levels in groups of 32.
fn round_to_four_bits(bytes: &mut [u8]) {
    let read = |pair: &[u8]| f32::from_le_bytes([0, 0, pair[0], pair[1]]);
    for group in bytes.chunks_mut(64) {
        let step = group.chunks(2).map(|pair| read(pair).abs()).fold(0.0, f32::max) / 7.0;
        for pair in group.chunks_mut(2) {
            pair.copy_from_slice(&((read(pair) / step).round() * step).to_le_bytes()[2..]);
        }
    }
}

#[test]
fn the_default_policy_catches_faults_and_lets_reruns_pass() {
    let (scratch, against) = (Scratch::with("k3-nano"), "report.json --baseline baseline.json");
    scratch.json(&format!("quantize model -o good {CALIBRATE}"));
    let baseline = scratch.json(&format!("eval model good {MEASURE} -o baseline.json"));
    let load = items(&baseline["layers"][3]["routing"]["source_load"]);
    let busiest = (0..load.len()).max_by_key(|&expert| load[expert].as_u64()).unwrap();
    let busiest = format!(".experts.{busiest}.");

    type Fault<'a> = ([&'a str; 2], fn(&mut [u8]));
    let faults: [Fault; 4] = [
        ([".experts.", "weight_packed"], |codes| codes.iter_mut().for_each(|pair| *pair = pair.rotate_left(4))),
        ([".experts.7.w2.", "weight_global_scale"], double),
        (["", ".gate.weight"], round_to_four_bits),
        ([&busiest, "weight_packed"], |codes| codes.fill(0)),
    ];
    for (place, fault) in faults {
        scratch.copy(&scratch.path("good"), "bad");
        scratch.edit_tensors("bad", |tensors| edit_bytes(tensors, place, fault));
        let report = scratch.json(&format!("eval model bad {MEASURE} -o report.json"));
        assert_eq!(report["suspects"][0]["name"], "layer 2", "{place:?}");
        assert_eq!(failures(&scratch, against)[0]["blame"][0]["name"], "layer 2", "{place:?}");
    }
    scratch.json("quantize model -o nearest --uniform --method nearest");
    scratch.json(&format!("eval model nearest {MEASURE} -o report.json"));
    assert!(failed_names(&scratch, against).contains(&json!("regression.kl")));

    scratch.json(&format!("quantize model -o redrawn {CALIBRATE} --seed 1"));
    for rerun in ["good --threads 1 --batch 256", "redrawn"] {
        scratch.json(&format!("eval model {rerun} {MEASURE} -o report.json"));
        assert_eq!(scratch.json(&format!("gate {against}"))["passed"], true);
    }
}

/// Gives the report's windows their baseline's KL plus these multiples of its mean.
fn shift_windows(scratch: &Scratch, shifts: [f64; 8]) {
    let mut report = scratch.read_json("baseline.json");
    let mean = number(&report["kl"]);
    for (window, shift) in report["windows"].as_array_mut().unwrap().iter_mut().zip(shifts) {
        window["kl"] = json!(number(&window["kl"]) + shift * mean);
    }
    report["kl"] = json!(mean * (1.0 + shifts.iter().sum::<f64>() / 8.0));
    scratch.write("report.json", report.to_string());
}

#[test]
fn noise_is_excused_but_only_so_far() {
    let (scratch, arguments) = (with_reports(), "gate report.json --baseline baseline.json --policy policy.toml");
    scratch.write("policy.toml", "\u{feff}[regression]\r\n\r\nkl = 0.1\r\n");
    // A rise of 14% that is the same everywhere, then the same on average, then one wrecked window.
    let cases = [
        ([0.14; 8], 1),
        ([0.34, -0.06, 0.34, -0.06, 0.34, -0.06, 0.34, -0.06], 0),
        ([4.0, 0., 0., 0., 0., 0., 0., 0.], 1),
    ];
    for (shifts, code) in cases {
        shift_windows(&scratch, shifts);
        scratch.json_with(code, arguments);
    }
}

#[test]
fn each_key_holds_its_own_figure() {
    let scratch = with_reports();
    let attempt = json!({"answers": true, "probability": 1.0, "output": ""});
    for (file, status) in [("report.json", "failed"), ("baseline.json", "passed")] {
        let probe = json!({"kind": "copy", "name": "a", "status": status, "source": attempt, "candidate": attempt});
        scratch.edit_json(file, |report| report["probes"] = json!([probe]));
    }
    scratch.edit_json("report.json", |report| report["layers"][2]["routing"]["unreached_experts"] = json!([3]));
    scratch.edit_json("baseline.json", |baseline| {
        baseline["candidate"]["bytes"] = json!(number(&baseline["candidate"]["bytes"]) as u64 / 2);
        baseline["layers"][5]["routing"]["agreement"] = json!(1.0);
        baseline["context"]["stretches"] = json!([1e-3, 1e-3]);
    });
    let limits = ["kl", "kl-p99", "domain-kl", "context-kl", "state-error", "weight-error", "unreached-experts"];
    let limits =
        limits.into_iter().chain(["failed-probes", "bytes"]).map(|key| (format!("limits.max-{key}"), 0, 1 << 30));
    let floors = ["top1", "routing-agreement"].map(|key| (format!("limits.min-{key}"), 1, 0));
    let rises = ["probes", "bytes", "routing-agreement", "context-kl"].map(|key| (format!("regression.{key}"), 0, 99));
    for (key, strict, lax) in limits.chain(floors).chain(rises) {
        let baseline = if key.starts_with("limits") { "" } else { "--baseline baseline.json" };
        let arguments = format!("report.json --policy policy.toml {baseline}");
        scratch.write("policy.toml", format!("{key} = {strict}"));
        assert_eq!(failed_names(&scratch, &arguments), [key.as_str()]);
        scratch.write("policy.toml", format!("{key} = {lax}"));
        scratch.json(&format!("gate {arguments}"));
    }
}

#[test]
fn a_figure_that_is_missing_or_edited_never_passes() {
    let scratch = with_reports();
    let edited = |edit: &dyn Fn(&mut Value)| {
        scratch.write("report.json", scratch.read("baseline.json"));
        scratch.edit_json("report.json", edit);
    };
    for key in ["kl", "top1", "perplexity", "source_perplexity", "windows"] {
        edited(&|report| report[key] = Value::Null);
        scratch.refuses("gate report.json --junit gate.xml", &["report.json", key]);
        edited(&|report| _ = report.as_object_mut().unwrap().remove(key));
        scratch.refuses("gate baseline.json --baseline report.json", &["report.json", key]);
    }
    edited(&|report| report["format_version"] = json!(2));
    scratch.refuses("gate report.json", &["report.json", "version 2"]);
    scratch.write("report.json", r#"{"format_version": 1, "kl": NaN}"#);
    scratch.refuses("gate report.json", &["report.json", "kl"]);

    edited(&|report| report["kl"] = json!(0.0));
    assert_eq!(failed_names(&scratch, "report.json"), ["report.whole"]);
    edited(&|report| (report["windows"], report["tokens"]) = (json!([]), json!(0)));
    assert_eq!(failed_names(&scratch, "report.json"), ["report.whole"]);
    edited(&|report| report["layers"] = json!([]));
    assert_eq!(failed_names(&scratch, "report.json --baseline baseline.json"), ["regression.weight-error"]);
    scratch.write("policy.toml", "[limits]\nmax-failed-probes = 9\nmax-unreached-experts = 9");
    assert_eq!(failures(&scratch, "baseline.json --policy policy.toml").len(), 2);
}

#[test]
fn reports_of_different_things_are_not_compared() {
    let (scratch, against) = (with_reports(), "report.json --baseline baseline.json");
    let measure = |arguments: &str| scratch.json(&format!("eval {arguments} {BRIEF} -o report.json"));
    measure("model out --seed 1");
    assert_eq!(failed_names(&scratch, against), ["baseline.text"]);
    measure("out out");
    assert_eq!(failed_names(&scratch, against), ["baseline.source"]);

    // The same tokenizer in other bytes is the same, and none at all means the source's.
    scratch.edit_json("out/tokenizer.json", |_| ());
    measure("model out");
    scratch.json(&format!("gate {against}"));
    scratch
        .edit_json("out/tokenizer.json", |tokenizer| tokenizer["model"]["merges"].as_array_mut().unwrap().truncate(99));
    measure("model out");
    assert_eq!(failed_names(&scratch, against), ["report.tokenizer"]);
    fs::rename(scratch.path("out/tokenizer.json"), scratch.path("model/tokenizer.json")).unwrap();
    measure("model out");
    assert_eq!(failed_names(&scratch, against), ["baseline.tokenizer", "baseline.text"]);
}

#[test]
fn a_policy_that_would_check_less_than_it_seems_to_is_refused() {
    let scratch = with_reports();
    for (policy, options, words) in [
        ("[limits]\nmax-kll = 1", "", "max-kll"),
        ("[limit]\nmax-kl = 1", "", "limit"),
        ("[limits]\nmax-kl = nan", "", "finite"),
        ("[limits]\nmax-kl = inf", "", "finite"),
        ("", "", "[limits]"),
        ("[regression]\nkl = 0.1", "", "--baseline"),
        ("[limits]\nmax-kl = 1", "--baseline baseline.json", "[regression]"),
    ] {
        scratch.write("policy.toml", policy);
        scratch.refuses(&format!("gate report.json --policy policy.toml {options}"), &["policy.toml", words]);
    }
    scratch.refuses("gate report.json --max-kl nan", &["--max-kl"]);
}

#[test]
fn a_failure_reaches_the_terminal_junit_and_the_step_summary() {
    let scratch = with_reports();
    scratch.write("summary.md", "Earlier.\n");
    let mut command = scratch.command("gate report.json --max-kl 0.001 --junit gate.xml");
    let output = command.env("GITHUB_STEP_SUMMARY", "summary.md").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let culprit = scratch.read_json("report.json")["suspects"][0]["name"].as_str().unwrap().to_owned();
    let [stdout, junit, summary] = [output.stdout, scratch.read("gate.xml"), scratch.read("summary.md")]
        .map(|bytes| String::from_utf8(bytes).unwrap());
    for text in [&stdout, &junit, &summary] {
        assert!(["limits.max-kl", "0.00100", &culprit].iter().all(|word| text.contains(word)), "{text}");
    }
    assert!(junit.contains(r#"tests="5""#) && junit.contains(r#"failures="1""#) && summary.starts_with("Earlier.\n"));
}
