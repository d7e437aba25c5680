//! `validate --engine`: each engine's load rules, on our checkpoints and on other tools'.

use std::fs;

use serde_json::{Value, json};

use crate::convert::{NEAREST, with_dialect};
use crate::support::Scratch;

/// A quantized fixture in `packed`, without the manifest, as if another tool had written it.
fn foreign(fixture: &str, options: &str) -> Scratch {
    let scratch = Scratch::with(fixture);
    scratch.json(&format!("quantize model -o packed {NEAREST} {options}"));
    fs::remove_file(scratch.path("packed/latentq.json")).unwrap();
    scratch
}

fn edit_quantization(scratch: &Scratch, edit: impl FnOnce(&mut Value)) {
    scratch.edit_json("packed/config.json", |config| edit(&mut config["quantization_config"]));
}

/// An engine must give this status, and one of its problems must have all of `words`.
#[track_caller]
fn expect(scratch: &Scratch, arguments: &str, status: &str, words: &[&str]) {
    let found = scratch.json_with(i32::from(status != "loads"), &format!("validate {arguments}"));
    let says = |problem: &Value| words.iter().all(|word| problem.as_str().unwrap().contains(word));
    let problems = found["problems"].as_array().unwrap();
    assert!(found["engine"]["status"] == status && (words.is_empty() || problems.iter().any(says)), "{found:#}");
}

#[test]
fn other_tools_checkpoints_are_judged_without_a_manifest() {
    for dialect in ["modelopt-nvfp4", "modelopt-fp8", "block-fp8", "llm-compressor"] {
        let scratch = with_dialect(dialect);
        scratch.json_with(1, "validate model");
        if dialect != "llm-compressor" {
            expect(&scratch, "model --engine vllm", "loads", &[]);
        }
        expect(&scratch, "model --engine llama.cpp", "refuses", &["latentq convert model --to gguf"]);
    }
    expect(&with_dialect("llm-compressor"), "model --engine transformers", "loads", &[]);
    expect(&with_dialect("modelopt-fp8"), "model --engine transformers", "misreads", &["ModelOpt"]);
    // Under this format, engines do not read the release's incomplete `ignore`.
    expect(&Scratch::with("kimi-k3"), "model --engine vllm", "loads", &[]);
    expect(&Scratch::with("kimi-k3"), "model --engine sglang", "loads", &[]);
    expect(&Scratch::with("value-residual"), "model --engine transformers", "misreads", &["value residuals"]);
}

#[test]
fn a_plain_module_that_the_config_calls_quantized_is_named_in_either_spelling() {
    for (fixture, module) in [("qwen3-next", "in_proj_qkvz"), ("qwen3-5", "in_proj_qkv"), ("qwen3-5", "in_proj_b")] {
        let scratch = foreign(fixture, "--uniform --format mxfp4");
        expect(&scratch, "packed --engine sglang", "loads", &[]);
        edit_quantization(&scratch, |config| {
            let ending = format!("{module}$");
            config["ignore"].as_array_mut().unwrap().retain(|entry| !entry.as_str().unwrap().ends_with(&ending));
        });
        expect(&scratch, "packed --engine sglang", "refuses", &[module, "ignore"]);
        expect(&scratch, "packed --engine vllm", "loads", &[]);
        edit_quantization(&scratch, |config| config["config_groups"]["group_0"]["targets"] = json!(["Linear"]));
        expect(&scratch, "packed --engine vllm", "misreads", &[module, "scheme of group_0"]);
    }
}

#[test]
fn a_plain_draft_head_must_be_ignored() {
    let scratch = foreign("qwen3-5-moe", "--uniform --format mxfp4");
    expect(&scratch, "packed --engine vllm", "loads", &[]);
    edit_quantization(&scratch, |config| {
        config["ignore"].as_array_mut().unwrap().retain(|entry| !entry.as_str().unwrap().contains("mtp"));
    });
    expect(&scratch, "packed --engine vllm", "refuses", &["`mtp.layers.0.mlp.experts"]);
}

#[test]
fn targets_must_be_disjoint_and_may_look_ahead() {
    let scratch = foreign("qwen3", "--uniform");
    edit_quantization(&scratch, |config| {
        config["config_groups"]["group_0"]["targets"] = json!(["re:(?!.*attn).*_proj$"])
    });
    expect(&scratch, "packed --engine vllm", "loads", &[]);
    edit_quantization(&scratch, |config| config["config_groups"]["again"] = config["config_groups"]["group_0"].clone());
    expect(&scratch, "packed --engine vllm", "misreads", &["2 groups"]);
    edit_quantization(&scratch, |config| config["ignore"] = json!(["re:("]));
    assert!(scratch.json_with(1, "validate packed --engine vllm")["problems"][0].as_str().unwrap().contains("`re:(`"));
}

#[test]
fn fused_matrices_need_one_scheme_and_one_global_scale() {
    const UP: &str = "model.layers.1.mlp.up_proj";
    let scratch = foreign("qwen3", "--uniform");
    scratch.edit_tensors("packed", |tensors| {
        let scale = tensors.get_mut(&format!("{UP}.weight_global_scale")).unwrap();
        scale.bytes = (scale.floats()[0] / 10.0).to_le_bytes().to_vec();
    });
    expect(&scratch, "packed --engine vllm", "misreads", &["model.layers.1.mlp", "one global scale"]);
    expect(&scratch, "packed --engine transformers", "loads", &[]);
    scratch.edit_tensors("packed", |tensors| {
        tensors.retain(|name, _| !name.starts_with(UP));
        tensors.extend(scratch.tensors("model").into_iter().filter(|(name, _)| name.starts_with(UP)));
    });
    expect(&scratch, "packed --engine sglang", "misreads", &["model.layers.1.mlp", "one scheme"]);
}

#[test]
fn widths_are_checked_on_each_rank() {
    let scratch = foreign("llama", "--uniform");
    let command = &scratch.json("validate packed --engine vllm --tensor-parallel 2")["engine"]["command"];
    assert_eq!(command, "vllm serve packed --tensor-parallel-size 2");
    expect(&scratch, "packed --engine vllm --tensor-parallel 4", "refuses", &["blocks of 16", "4 ranks", "160"]);
    scratch.refuses(
        "quantize model --dry-run --method nearest --uniform --tensor-parallel 4",
        &["blocks of 16", "4 ranks", "160"],
    );
}

#[test]
fn known_loader_faults_are_reported() {
    expect(&foreign("qwen3-moe", "--uniform"), "packed --engine transformers", "misreads", &["global scale"]);
    expect(&foreign("granitemoe", "--uniform --format int4"), "packed --engine transformers", "misreads", &["stacked"]);
    expect(
        &foreign("kimi-linear", "--uniform --format int4"),
        "packed --engine transformers",
        "misreads",
        &["convolutions"],
    );
    expect(
        &foreign("nemotron-3-nano", "--uniform --format int4"),
        "packed --engine sglang",
        "refuses",
        &["gated SiLU"],
    );
    expect(&foreign("k3-nano", "--uniform"), "packed --engine sglang", "misreads", &["loses Kimi K3's experts"]);

    let scratch = Scratch::with("nemotron-3-super");
    scratch.write("recipe.toml", "edge_layers = 0\n[[rule]]\nlayers = [-1]\nrole = 'experts'\nformat = 'source'\n");
    scratch.json(&format!("quantize model -o packed --recipe recipe.toml --format mxfp4 {NEAREST}"));
    expect(&scratch, "packed --engine transformers", "misreads", &["skips plain experts"]);
    scratch.json("quantize model -o planned --method nearest --target transformers");
    expect(&scratch, "planned --engine transformers", "loads", &[]);

    let scratch = foreign("k3-nano", "--format mxfp4");
    edit_quantization(&scratch, |config| config["format"] = "mxfp4-pack-quantized".into());
    expect(&scratch, "packed --engine vllm", "misreads", &["top-level format"]);
}

#[test]
fn a_path_in_a_printed_command_stays_one_word() {
    let scratch = foreign("qwen3", "--uniform");
    let output =
        scratch.command("convert packed --to compressed-tensors --json").arg("--output=-a b;$(c)").output().unwrap();
    let done: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(done["engines"][0]["command"], "vllm serve './-a b;$(c)'");
}
