//! Sensitivity, and the planner under budgets and targets.

use serde_json::Value;

use crate::quantize::formats_of;
use crate::support::{QUICK, Scratch, number};

#[test]
fn kl_falls_as_the_budget_grows_and_sizes_are_exact() {
    let scratch = Scratch::with("k3-nano");
    scratch.json(&format!("analyze model -o costs.json {QUICK}"));
    let mut previous = f64::INFINITY;
    for budget in [3_300_000, 3_700_000, 4_100_000, 4_600_000, 5_400_000] {
        let options = format!("--size {budget} --edge-layers 0 --sensitivity costs.json {QUICK}");
        let planned = scratch.json(&format!("quantize model -o {budget} --dry-run {options}"));
        assert!(!scratch.path(&budget.to_string()).exists());
        let outcome = scratch.json(&format!("quantize model -o {budget} {options}"));
        let size = scratch.read(&format!("{budget}/model.safetensors")).len();
        assert!(size <= budget && size > budget * 9 / 10 && planned["bytes"] == size, "{size} bytes for {budget}");
        assert!(number(&outcome["kl"]) < previous, "{} at {budget} after {previous}", outcome["kl"]);
        assert!(
            ["router", "shared-basis"]
                .iter()
                .all(|role| formats_of(&outcome, role).iter().all(|format| format == "bf16"))
        );
        previous = number(&outcome["kl"]);
    }
}

#[test]
fn an_impossible_budget_says_what_the_least_is() {
    let scratch = Scratch::with("k3-nano");
    let message = scratch.run("quantize model -o out --bits 2").stderr;
    let least: u64 = message.split("the least is ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    assert_eq!(scratch.json(&format!("quantize model -o out --size {least} {QUICK}"))["bytes"], least);
    scratch.refuses(&format!("quantize model -o other --size {}", least - 1), &[&least.to_string()]);
    scratch.refuses("quantize model -o other --size 1GB --method nearest", &["already fits"]);
}

#[test]
fn max_kl_is_decided_by_the_measured_score() {
    let scratch = Scratch::with("k3-nano");
    scratch.json(&format!("analyze model -o costs.json {QUICK}"));
    // Predictions that are far too hopeful must be caught, and corrected.
    scratch.edit_json("costs.json", |costs| {
        let formats =
            costs["units"].as_array_mut().unwrap().iter_mut().flat_map(|unit| unit["formats"].as_array_mut().unwrap());
        formats.for_each(|cost| cost["kl"] = (number(&cost["kl"]) / 4.0).into());
    });
    let ran = scratch.run(&format!("quantize model -o out --max-kl 0.004 --sensitivity costs.json {QUICK} --json"));
    assert!(ran.code == 0 && ran.stderr.contains("planning again"), "{}", ran.stderr);
    assert!(number(&serde_json::from_str::<Value>(&ran.stdout).unwrap()["kl"]) <= 0.004);
    assert!(number(&scratch.json_with(1, &format!("quantize model -o missed --max-kl 1e-12 {QUICK}"))["kl"]) > 1e-12);
}

#[test]
fn predictions_rank_units_as_swapping_does() {
    let scratch = Scratch::with("k3-nano");
    let ranks = |options: &str| {
        let found = scratch.json(&format!("analyze model --format nvfp4 --windows 32 --length 256 {options}"));
        let units = found["units"].as_array().unwrap();
        assert!(
            ["experts", "mixer", "shared-experts", "router", "shared-basis"]
                .iter()
                .all(|role| units.iter().any(|unit| unit["role"] == *role))
        );
        let kls: Vec<_> = units.iter().map(|unit| number(&unit["formats"][0]["kl"])).collect();
        kls.iter().map(|kl| kls.iter().filter(|other| *other < kl).count() as f64).collect::<Vec<_>>()
    };
    let (predicted, exact) = (ranks(""), ranks("--exact"));
    let (count, squares) =
        (exact.len() as f64, predicted.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum::<f64>());
    let spearman = 1.0 - 6.0 * squares / (count * (count * count - 1.0));
    assert!(spearman >= 0.9, "Spearman's coefficient is {spearman}");
}

#[test]
fn sensitivity_of_another_checkpoint_is_refused() {
    let scratch = Scratch::with("llama");
    scratch.json(&format!("analyze model -o costs.json {QUICK}"));
    scratch.edit_tensors("model", |tensors| tensors.get_mut("model.norm.weight").unwrap().bytes[0] ^= 1);
    scratch.refuses("quantize model -o out --sensitivity costs.json", &["costs.json", "another checkpoint"]);
}

#[test]
fn transformers_gets_a_plan_when_every_layer_is_at_an_edge() {
    for (name, role) in [("qwen3-5-moe", "experts"), ("llama", "mlp")] {
        let plan =
            Scratch::with(name).json("quantize model --dry-run --method nearest --target transformers --edge-layers 9");
        assert!(formats_of(&plan, role).iter().all(|format| format == "int8"), "{name}: {plan}");
    }
}

#[test]
fn targets_bind_the_plan() {
    let scratch = Scratch::with("k3-nano");
    let plan = |options: &str| scratch.json(&format!("quantize model --dry-run --method nearest {options}"));
    assert_eq!(formats_of(&plan("--target sglang"), "experts"), ["mxfp4"; 4]);
    assert_eq!(formats_of(&plan("--target native --uniform --format fp8"), "experts"), ["fp8"; 4]);
    let one_scheme = formats_of(&plan("--target transformers"), "experts");
    assert!(
        one_scheme[0] == "bf16"
            && one_scheme[1] == one_scheme[2]
            && one_scheme[1] != "nvfp4"
            && one_scheme[1] != "bf16"
    );
    assert!(plan("")["warnings"][0].as_str().unwrap().contains("128"));
    let refusals = [
        ("--target transformers --format nvfp4", "global scale"),
        ("--uniform --format fp8", "FP8 experts"),
        ("--format nvfp4 --target vllm", "multiple of 128"),
        ("--format mxfp4 --tensor-parallel 4", "4 ranks"),
        ("--uniform --format int4-g128", "whole blocks of 128"),
    ];
    for (options, word) in refusals {
        scratch.refuses(&format!("quantize model -o out --method nearest {options}"), &[word]);
    }
}
