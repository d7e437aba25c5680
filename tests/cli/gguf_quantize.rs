//! `quantize --target llama.cpp`. `tests/engines` runs such files in llama.cpp.

use std::collections::BTreeSet;

use latentq_codec::Scalar;
use serde_json::{Value, json};

use crate::convert::{drift, with_dialect};
use crate::gguf::for_llama_cpp;
use crate::quantize::formats_of;
use crate::support::{QUICK, Scratch, number};

/// Granite's fixture with a stream of 256, experts of `neurons`, and random matrices.
fn widened(neurons: usize) -> Scratch {
    let (scratch, mut state) = (Scratch::with("granitemoe"), 1u32);
    scratch.edit_json("model/config.json", |config| {
        (config["hidden_size"], config["intermediate_size"]) = (256.into(), neurons.into());
    });
    let mut uniform = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 8) as f32 / 16_777_216.0 - 0.5
    };
    let sizes = [(96, 256), (24, 64), (32, neurons), (64, 2 * neurons)];
    scratch.edit_tensors("model", |tensors| {
        for tensor in tensors.values_mut() {
            for size in &mut tensor.shape {
                *size = sizes.iter().find(|(old, _)| old == size).map_or(*size, |(_, new)| *new);
            }
            let mean = f32::from(tensor.shape.len() == 1);
            let values = (0..tensor.shape.iter().product()).map(|_| mean + 0.1 * (uniform() + uniform() + uniform()));
            tensor.bytes = Scalar::Bf16.encode(&values.collect::<Vec<_>>());
        }
    });
    scratch
}

/// The types that a file has for a role.
fn stored(scratch: &Scratch, file: &str, role: &str) -> BTreeSet<String> {
    let roles = scratch.json(&format!("inspect {file}"))["roles"].clone();
    let shares = roles.as_array().unwrap().iter().filter(|share| share["role"] == role);
    shares.map(|share| share["format"].as_str().unwrap().into()).collect()
}

fn set<const N: usize>(names: [&str; N]) -> BTreeSet<String> {
    names.map(String::from).into()
}

fn warns(outcome: &Value, words: &str) -> bool {
    outcome["warnings"].as_array().unwrap().iter().any(|warning| warning.as_str().unwrap().contains(words))
}

#[test]
fn a_file_has_its_predicted_size_a_canary_and_the_weights_that_a_folder_would_have() {
    let (scratch, options) = (Scratch::with("granitemoe"), format!("--uniform --format mxfp4 {QUICK}"));
    let planned = scratch.json(&format!("quantize model --target llama.cpp --dry-run {options}"));
    let ran = scratch.run(&format!("quantize model -o out.gguf {options}"));
    assert!(ran.stdout.contains("llama-server -m out.gguf"), "{}{}", ran.stdout, ran.stderr);
    assert_eq!(planned["bytes"], scratch.read("out.gguf").len());
    let checked = scratch.json("validate out.gguf --engine llama.cpp")["checked"].clone();
    assert!(["hashes", "canary"].iter().all(|check| checked.as_array().unwrap().contains(&json!(check))), "{checked}");

    scratch.json(&format!("quantize model -o folder {options}"));
    assert!(drift(&scratch, ["folder", "out.gguf"]) < 1e-6);
    scratch.refuses(&format!("quantize model -o out.gguf {options}"), &["--force"]);
    scratch.refuses(&format!("quantize model -o folder --target llama.cpp --force {options}"), &["not a GGUF file"]);
}

#[test]
fn the_solver_beats_nearest_rounding_in_every_type_with_spans_and_more_bits_lose_less() {
    let (scratch, mut kls) = (widened(256), Vec::new());
    for format in ["iq4_xs", "q4_k", "q6_k"] {
        let kl = |file: &str, options: &str| {
            let done = scratch.json(&format!("quantize model -o {file} --uniform --force --format {format} {options}"));
            assert_eq!(done["bytes"], scratch.read(file).len());
            assert_eq!(stored(&scratch, file, "experts"), set([format]));
            number(
                &scratch.json(&format!("eval model {file} --windows 4 --length 128 --context 128 --no-probes"))["kl"],
            )
        };
        let (solved, nearest) = (kl("solved.gguf", QUICK), kl("nearest.gguf", "--method nearest"));
        assert!(solved < nearest, "{format}: {solved} against {nearest}");
        kls.push(solved);
    }
    assert!(kls[0].min(kls[1]) > 2.0 * kls[2], "{kls:?}");
}

#[test]
fn rows_that_are_not_whole_spans_get_a_fallback_that_is_reported() {
    let scratch = widened(96);
    for (format, fallback) in [("q4_k", "iq4_nl"), ("iq4_xs", "iq4_nl"), ("q6_k", "q8_0")] {
        let done = scratch.json(&format!("quantize model -o out.gguf --uniform --force --format {format} {QUICK}"));
        assert_eq!(formats_of(&done, "experts")[0], format!("{format}+{fallback}"));
        assert!(warns(&done, &format!("{fallback} where rows are not whole spans of 256")), "{done}");
        assert_eq!(stored(&scratch, "out.gguf", "experts"), set([format, fallback]));
        assert_eq!(scratch.json("validate out.gguf")["ok"], true);
    }
    widened(48).refuses("quantize model -o out.gguf --uniform --method nearest", &["cannot be q4_k", "whole blocks"]);
}

#[test]
fn a_budget_is_met_exactly_and_spent_by_projection() {
    let scratch = widened(256);
    scratch.json(&format!("analyze model -o costs.json {QUICK}"));
    // With all of a layer's damage in its down matrices, only those are worth more bits.
    scratch.edit_json("costs.json", |costs| {
        for unit in costs["units"].as_array_mut().unwrap().iter_mut().filter(|unit| unit["role"] == "experts") {
            assert!((0.05..0.95).contains(&number(&unit["last_share"])), "{unit}");
            unit["last_share"] = 1.into();
        }
    });
    let (options, mut previous) = (format!("--edge-layers 0 --sensitivity costs.json {QUICK}"), f64::INFINITY);
    for budget in (2_300_000..3_400_000).step_by(137_000) {
        let plan = scratch.json(&format!("quantize model --target llama.cpp --dry-run --size {budget} {options}"));
        assert!(number(&plan["bytes"]) <= f64::from(budget) && number(&plan["predicted_kl"]) <= previous, "{plan}");
        previous = number(&plan["predicted_kl"]);
    }
    let done = scratch.json(&format!("quantize model -o out.gguf --size 2900000 {options}"));
    assert_eq!(done["bytes"], scratch.read("out.gguf").len());
    assert!(formats_of(&done, "experts").iter().all(|format| format.starts_with("iq4_xs+q")), "{done}");

    let limit = 2.0 * number(&done["kl"]);
    assert!(number(&scratch.json(&format!("quantize model -o kl.gguf --max-kl {limit} {options}"))["kl"]) <= limit);
}

#[test]
fn recipes_reach_every_role_and_the_file_converts() {
    let scratch = widened(256);
    let rules = [("embedding", "q6_k"), ("mixer", "iq4_xs"), ("experts", "int4")];
    let rules = rules.map(|(role, format)| format!("[[rule]]\nrole = '{role}'\nformat = '{format}'\n"));
    scratch.write("recipe.toml", format!("target = 'llama.cpp'\nmethod = 'nearest'\n{}", rules.concat()));
    scratch.json("quantize model -o out --recipe recipe.toml");
    let found = ["embedding", "mixer", "experts"].map(|role| stored(&scratch, "out", role));
    assert_eq!(found, [set(["q6_k"]), set(["iq4_xs"]), set(["q4_0"])]);

    assert_eq!(scratch.json("convert out --to gguf -o again.gguf")["lossless"], true);
    assert!(scratch.read("again.gguf") == scratch.read("out"));
    // With every matrix quantized, nothing says that the model was BF16, and spans are decoded to F32.
    assert_eq!(scratch.json("convert out --to compressed-tensors -o folder")["lossless"], true);
    assert!(drift(&scratch, ["out", "folder"]) < 1e-5);
    scratch.refuses("convert out --to bf16 -o plain", &["--allow-lossy"]);
}

#[test]
fn every_family_is_quantized_under_a_budget_whatever_the_threads() {
    for name in ["llama", "qwen3-next", "qwen3-5-moe", "nemotron-3-super", "kimi-k3"] {
        let (scratch, options) = (for_llama_cpp(name), "--edge-layers 0 --max-kl 10 --windows 2 --length 64");
        let done = scratch.json(&format!("quantize model -o one.gguf --threads 1 {options}"));
        assert_eq!(done["bytes"], scratch.read("one.gguf").len(), "{name}");
        assert!(name != "qwen3-5-moe" || warns(&done, "GGUF leaves out"), "{done}");
        scratch.json(&format!("quantize model -o three.gguf --threads 3 {options}"));
        assert!(scratch.read("one.gguf") == scratch.read("three.gguf"), "{name}");
    }
}

#[test]
fn what_gguf_would_decode_is_rounded_instead() {
    let done = with_dialect("modelopt-fp8").json("quantize model -o out.gguf --method nearest");
    assert!(formats_of(&done, "mlp").iter().all(|format| format == "q8_0"), "{done}");
}

#[test]
fn requests_that_gguf_cannot_meet_are_refused() {
    let scratch = widened(32);
    for (options, word) in [
        ("-o out --format q4_k", "--target llama.cpp"),
        ("-o out.gguf --format fp8", "no such type"),
        ("-o out.gguf --shard-size 1MB", "--shard-size"),
        ("-o out.gguf --activations nvfp4", "--activations"),
    ] {
        scratch.refuses(&format!("quantize model --uniform {QUICK} {options}"), &[word]);
    }
    let damage = |value: f32| {
        scratch.edit_tensors("model", |tensors| {
            let weights = tensors.get_mut("model.layers.1.block_sparse_moe.input_linear.weight").unwrap();
            weights.bytes[..2].copy_from_slice(&Scalar::Bf16.encode(&[value]));
        });
    };
    for value in [f32::NAN, 1e12] {
        damage(value);
        for format in ["q4_k", "iq4_nl", "q8_0"] {
            scratch
                .refuses(&format!("quantize model -o out.gguf --uniform --method nearest --format {format}"), &["NaN"]);
        }
    }
    Scratch::with("qwen3-mobe").refuses("quantize model -o out.gguf", &["llama.cpp cannot run"]);
}
