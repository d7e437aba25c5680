//! Bad input gives a clear error and leaves nothing behind, and a damaged output fails validation.

use serde_json::json;

use crate::support::{QUICK, Scratch, Tensors, hash};

const EXPERT: &str = "model.layers.3.block_sparse_moe.experts.7.w2.weight";
const NEAREST: &str = "quantize model -o out --method nearest";

fn refused_by_both_methods(scratch: &Scratch, words: &[&str]) {
    scratch.refuses(NEAREST, words);
    scratch.refuses(&format!("quantize model -o out --uniform {QUICK}"), words);
}

fn with_tensors(edit: impl FnOnce(&mut Tensors)) -> Scratch {
    let scratch = Scratch::with("k3-nano");
    scratch.edit_tensors("model", edit);
    scratch
}

#[test]
fn a_truncated_shard_is_named() {
    let scratch = Scratch::with("k3-nano");
    let bytes = scratch.read("model/model.safetensors");
    for length in [0, 5, 1000, bytes.len() - 1] {
        scratch.write("model/model.safetensors", &bytes[..length]);
        refused_by_both_methods(&scratch, &["model.safetensors", "truncated"]);
    }
}

#[test]
fn a_missing_or_misshapen_tensor_is_named() {
    refused_by_both_methods(&with_tensors(|tensors| drop(tensors.remove(EXPERT))), &[EXPERT, "missing"]);
    let reshaped = with_tensors(|tensors| tensors.get_mut(EXPERT).unwrap().shape = vec![32, 128]);
    refused_by_both_methods(&reshaped, &[EXPERT, "[32, 128]", "[64, 64]"]);
}

#[test]
fn a_renamed_tensor_is_named_beside_the_missing_one() {
    let renamed = EXPERT.replace("w2", "down_proj");
    let scratch = with_tensors(|tensors| {
        let tensor = tensors.remove(EXPERT).unwrap();
        tensors.insert(renamed.clone(), tensor);
    });
    refused_by_both_methods(&scratch, &[EXPERT, "missing", "down_proj.weight"]);
}

#[test]
fn a_nan_or_an_infinity_is_named_whether_its_tensor_is_rounded_or_kept() {
    for (name, bits) in [(EXPERT, 0x7fc0u16), ("model.norm.weight", 0xff80), ("lm_head.weight", 0x7fc0)] {
        let scratch =
            with_tensors(|tensors| tensors.get_mut(name).unwrap().bytes[10..12].copy_from_slice(&bits.to_le_bytes()));
        refused_by_both_methods(&scratch, &[name, "NaN", "index 5"]);
    }
}

#[test]
fn an_unknown_architecture_can_only_be_inspected() {
    let scratch = Scratch::with("llama");
    scratch.edit_json("model/config.json", |config| config["model_type"] = "mystery".into());
    refused_by_both_methods(&scratch, &["mystery", "config.json", "kimi_k3"]);
    assert_eq!(scratch.json("inspect model")["family"], "unknown");
}

#[test]
fn options_that_change_the_maths_are_refused_by_name() {
    let cases = [
        ("llama", "rope_scaling", json!({"rope_type": "yarn", "factor": 4.0}), "yarn"),
        ("llama", "attention_bias", json!(true), "attention_bias"),
        ("llama", "hidden_act", json!("gelu"), "hidden_act"),
        ("llama", "num_hidden_layers", json!(1), "past the 1 layers"),
        ("llama", "num_key_value_heads", json!(4), "num_key_value_heads"),
        ("llama", "hidden_size", json!(1e30), "hidden_size"),
        ("qwen3", "use_sliding_window", json!(true), "use_sliding_window"),
        ("qwen3-moe", "num_experts_per_tok", json!(14), "num_experts_per_tok"),
        ("qwen3-next", "linear_num_value_heads", json!(null), "linear_num_value_heads"),
        ("kimi-linear", "dsa_config", json!({"index_topk": 2048}), "dsa_config"),
        ("kimi-linear", "mla_use_nope", json!(false), "mla_use_nope"),
        ("kimi-linear", "value_residual", json!(true), "value_residual"),
        ("nemotron-h", "mamba_proj_bias", json!(true), "mamba_proj_bias"),
    ];
    for (name, key, value, word) in cases {
        let scratch = Scratch::with(name);
        scratch.edit_json("model/config.json", |config| config[key] = value);
        scratch.refuses(NEAREST, &[word]);
    }
}

#[test]
fn a_bias_that_the_config_does_not_mention_is_refused() {
    let bias = "model.layers.3.self_attn.o_proj.bias";
    refused_by_both_methods(
        &with_tensors(|tensors| drop(tensors.insert(bias.into(), tensors["model.norm.weight"].clone()))),
        &[bias],
    );
}

#[test]
fn a_config_saved_on_windows_gives_the_same_output() {
    let scratch = Scratch::with("nemotron-3-super");
    scratch.json("quantize model -o clean --method nearest");
    let config = String::from_utf8(scratch.read("model/config.json")).unwrap();
    scratch.write("model/config.json", format!("\u{feff}{}\r\n\r\n", config.replace('\n', "\r\n")));
    scratch.json(NEAREST);
    assert_eq!(scratch.read("out/latentq.json"), scratch.read("clean/latentq.json"));
    assert!(String::from_utf8(scratch.read("out/config.json")).unwrap().contains(" Infinity\n"));
}

#[test]
fn nothing_but_an_earlier_output_is_replaced() {
    let scratch = Scratch::with("llama");
    scratch.copy(&scratch.path("model"), "other");
    scratch.refuses("quantize model -o other --method nearest --force", &["not an output"]);
    for target in ["model", "model/inside", "."] {
        scratch.refuses(&format!("quantize model -o {target} --method nearest --force"), &["overlaps the source"]);
    }
    let first = scratch.json(NEAREST);
    scratch.refuses(NEAREST, &["--force"]);
    assert_ne!(scratch.json(&format!("{NEAREST} --uniform --force"))["bytes"], first["bytes"]);
}

#[test]
fn bad_text_and_bad_tokens_are_refused() {
    let scratch = Scratch::with("k3-nano");
    scratch.write("short.txt", "Too short.");
    scratch.refuses("quantize model -o out --calibration short.txt", &["short.txt", "less than one window"]);
    for (ids, word) in [("[]", "no token ids"), ("[1, 4096]", "4096"), ("[1, -2]", "ids.json"), ("{}", "array")] {
        scratch.write("ids.json", ids);
        scratch.refuses("logits model --tokens ids.json -o logits.safetensors", &[word]);
    }
}

#[test]
fn any_flipped_bit_fails_validation() {
    let scratch = Scratch::with("granitemoe");
    scratch.json(&format!("quantize model -o out --uniform {QUICK}"));
    // The card is the owner's to edit.
    for name in scratch.list("out").into_iter().filter(|name| name != "README.md") {
        let (path, intact) = (format!("out/{name}"), scratch.read(&format!("out/{name}")));
        let spread = (0..12).map(|step| step * (intact.len() - 1) / 11);
        for (at, bit) in spread.chain([9, 40]).zip((0..8).cycle()) {
            let mut damaged = intact.clone();
            damaged[at] ^= 1 << bit;
            scratch.write(&path, damaged);
            assert_eq!(scratch.json_with(1, "validate out")["ok"], false, "bit {bit} of byte {at} of {name}");
        }
        scratch.write(&path, intact);
    }
    assert_eq!(scratch.json("validate out")["problems"], json!([]));
}

#[test]
fn a_nan_among_the_scales_fails_validation_whatever_the_hashes_say() {
    let (scratch, scales) = (Scratch::with("k3-nano"), format!("{EXPERT}_scale"));
    scratch.json(NEAREST);
    for nan in [0x7f, 0xff] {
        scratch.edit_tensors("out", |tensors| tensors.get_mut(&scales).unwrap().bytes[3] = nan);
        let problems = scratch.json_with(1, "validate out")["problems"].to_string();
        assert!(problems.contains(&format!("{scales}` in out/model.safetensors holds a NaN")), "{problems}");
    }
}

#[test]
fn the_canary_catches_what_hashes_cannot() {
    let scratch = Scratch::with("granitemoe");
    scratch.json(&format!("quantize model -o out --uniform {QUICK}"));
    scratch.edit_json("out/config.json", |config| config["residual_multiplier"] = 0.65.into());
    let config_hash = hash(&scratch.read("out/config.json"));
    scratch.edit_manifest("out", |manifest| manifest["hashes"]["files"]["config.json"] = config_hash.into());
    let problems = scratch.json_with(1, "validate out")["problems"].clone();
    assert!(problems.as_array().unwrap().len() == 1 && problems[0].as_str().unwrap().contains("canary"), "{problems}");
}

#[test]
fn a_damaged_output_gets_no_fresh_hashes_as_a_source() {
    let scratch = Scratch::with("k3-nano");
    scratch.json("quantize model -o first --uniform --method nearest");
    let mut bytes = scratch.read("first/model.safetensors");
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    scratch.write("first/model.safetensors", &bytes);
    let command = format!("quantize first -o second --method nearest --size {}", bytes.len() * 9 / 10);
    scratch.refuses(&command, &["first is damaged", "does not match its hash", "remove its latentq.json"]);
    std::fs::remove_file(scratch.path("first/latentq.json")).unwrap();
    scratch.json(&command);
}
