//! What the main job writes.

use serde_json::Value;

use crate::support::{QUICK, Scratch, Tensor, fixtures, number};

pub fn formats_of(outcome: &Value, role: &str) -> Vec<String> {
    let choices = outcome["plan"].as_array().unwrap().iter().filter(|choice| choice["role"] == role);
    choices.map(|choice| choice["format"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn the_default_rounds_experts_and_keeps_the_edges_higher() {
    let scratch = Scratch::with("k3-nano");
    let outcome = scratch.json(&format!("quantize model -o out {QUICK}"));
    assert_eq!(formats_of(&outcome, "experts"), ["int8", "nvfp4", "nvfp4", "int8"]);
    assert_eq!(number(&outcome["bytes"]), scratch.read("out/model.safetensors").len() as f64);
    assert!((1e-4..0.02).contains(&number(&outcome["kl"])) && outcome["reused_layers"] == 0);
    let (source, written) = (scratch.tensors("model"), scratch.tensors("out"));
    for (name, tensor) in source {
        assert_eq!(written.get(&name), (!name.contains(".experts.")).then_some(&tensor), "{name}");
    }
}

#[test]
fn it_can_write_the_report_too() {
    let scratch = Scratch::with("k3-nano");
    scratch.refuses("quantize model -o out --report report.pdf", &["report.pdf"]);
    scratch.json("quantize model -o out --method nearest --report report.json");
    assert!(number(&scratch.read_json("report.json")["kl"]) > 0.0);
}

#[test]
fn little_calibration_is_still_better_than_none() {
    let scratch = Scratch::with("k3-nano");
    let [solved, nearest] = [("solved", "--windows 4"), ("nearest", "--method nearest")].map(|(folder, options)| {
        scratch.json(&format!("quantize model -o {folder} --uniform {options}"));
        number(&scratch.json(&format!("eval model {folder} --context 512"))["kl"])
    });
    assert!(solved < nearest, "{solved} against {nearest}");
}

#[test]
fn every_tensor_and_side_file_is_accounted_for() {
    for name in fixtures() {
        let scratch = Scratch::with(&name);
        scratch.write("model/preprocessor_config.json", "{}");
        scratch.write("model/pytorch_model.bin", "never read");
        scratch.json("quantize model -o out --method nearest --uniform --shard-size 300kB");
        let (source, written) = (scratch.tensors("model"), scratch.tensors("out"));
        for (tensor_name, tensor) in &source {
            let is_bulk = !tensor_name.starts_with("mtp.")
                && ["experts.", "mlp.", "mixer.up", "mixer.down", "put_linear"]
                    .iter()
                    .any(|part| tensor_name.contains(part));
            assert!(written.get(tensor_name).map_or(is_bulk, |copy| copy == tensor), "{tensor_name} of {name}");
        }
        assert_eq!(scratch.json("inspect out")["parameters"], scratch.json("inspect model")["parameters"], "{name}");
        assert_eq!(scratch.read("out/preprocessor_config.json"), b"{}");
        assert!(!scratch.path("out/pytorch_model.bin").exists());
    }
}

#[test]
fn only_the_quantization_entry_of_the_config_changes() {
    let scratch = Scratch::with("qwen3-5-moe");
    scratch.json("quantize model -o out --method nearest");
    let mut config = scratch.read_json("out/config.json");
    let quantization = config.as_object_mut().unwrap().remove("quantization_config").unwrap();
    assert_eq!(config, scratch.read_json("model/config.json"));
    assert!(
        ["mtp", "visual", "in_proj_qkv", "lm_head"]
            .iter()
            .all(|word| quantization["ignore"].to_string().contains(word))
    );
}

#[test]
fn bytes_do_not_depend_on_the_number_of_threads() {
    for name in ["k3-nano", "nemotron-3-super", "llama"] {
        let scratch = Scratch::with(name);
        for threads in [1, 5] {
            scratch.json(&format!("quantize model -o out{threads} --edge-layers 0 --threads {threads} {QUICK}"));
        }
        assert_eq!(scratch.read("out1/latentq.json"), scratch.read("out5/latentq.json"), "{name}");
    }
}

#[test]
fn experts_that_are_already_4_bit_pass_through() {
    let scratch = Scratch::with("kimi-k3");
    let budget = number(&scratch.json("inspect model")["bytes"]) as u64 * 9 / 10;
    let outcome = scratch.json(&format!("quantize model -o out --size {budget} {QUICK}"));
    assert!(formats_of(&outcome, "mixer").contains(&"int8".into()));
    let written = scratch.tensors("out");
    let kept: Vec<_> = scratch
        .tensors("model")
        .into_iter()
        .filter(|(name, _)| name.contains(".experts.") || name.contains("A_log"))
        .collect();
    assert!(kept.len() > 100 && kept.iter().all(|(name, tensor)| written[name] == *tensor));
    let config = scratch.read_json("out/config.json");
    assert_eq!(config["text_config"]["quantization_config"]["format"], "mixed-precision");
}

#[test]
fn experts_that_no_token_reaches_are_counted_and_get_safe_scales() {
    let scratch = Scratch::with("k3-nano");
    let outcome = scratch.json("quantize model -o out --recipe w4a4 --windows 1 --length 3");
    assert!(number(&outcome["unreached_experts"]) >= 4.0 * 20.0 && number(&outcome["kl"]) < 0.2);
    let scales: Vec<_> =
        scratch.tensors("out").into_iter().filter(|(name, _)| name.ends_with("input_global_scale")).collect();
    assert!(
        scales.len() == 4 * 32 * 3
            && scales.iter().all(|(_, scale)| scale.floats()[0].is_normal() && scale.floats()[0] != 1.0)
    );
}

#[test]
fn a_failed_factorization_falls_back_to_the_scale_search() {
    let scratch = Scratch::with("llama");
    // The MLP's input is then zero, and so are its Hessians.
    scratch.edit_tensors("model", |tensors| {
        tensors.get_mut("model.layers.0.post_attention_layernorm.weight").unwrap().bytes.fill(0)
    });
    assert_eq!(scratch.json(&format!("quantize model -o solved --uniform {QUICK}"))["failed_factorizations"], 2);
    scratch.json(&format!("eval model solved -o report.json --context 64 --no-probes {QUICK}"));
    for (limit, code) in [(1, 1), (2, 0)] {
        scratch.write("policy.toml", format!("limits.max-failed-factorizations = {limit}"));
        scratch.json_with(code, "gate report.json --policy policy.toml");
    }
    scratch.json("quantize model -o nearest --uniform --method nearest");
    let (solved, nearest) = (scratch.tensors("solved"), scratch.tensors("nearest"));
    for name in ["gate_proj.weight_scale", "down_proj.weight_scale"].map(|name| format!("model.layers.0.mlp.{name}")) {
        assert_eq!(solved[&name], nearest[&name]);
    }
}

#[test]
fn eval_simulates_rounded_activations() {
    let scratch = Scratch::with("k3-nano");
    let [weights, both] = ["source", "nvfp4"].map(|activations| {
        scratch.json(&format!("quantize model -o {activations} --uniform --activations {activations} {QUICK}"));
        number(&scratch.json(&format!("eval model {activations} {QUICK}"))["kl"])
    });
    assert!(1.2 * weights < both && both < 5.0 * weights, "{weights} and {both}");
    assert_eq!(scratch.json("validate nvfp4")["ok"], true);
    assert_eq!(scratch.json(&format!("eval model model {QUICK}"))["kl"], 0.0);
}

#[test]
fn gate_and_up_share_a_global_scale_and_zeros_stay_zero() {
    let scratch = Scratch::with("k3-nano");
    let expert = |name: &str| format!("model.layers.2.block_sparse_moe.experts.0.{name}");
    scratch.edit_tensors("model", |tensors| {
        tensors.get_mut(&expert("w2.weight")).unwrap().bytes.fill(0);
        // Two more in the exponent's upper bits make a BF16 sixteen times as large.
        tensors.get_mut(&expert("w3.weight")).unwrap().bytes.chunks_mut(2).for_each(|value| value[1] += 2);
    });
    for (folder, options) in [("nearest", "--method nearest"), ("solved", QUICK)] {
        scratch.json(&format!("quantize model -o {folder} --uniform {options}"));
        let written = scratch.tensors(folder);
        assert_eq!(written[&expert("w1.weight_global_scale")], written[&expert("w3.weight_global_scale")]);
        assert!(written[&expert("w2.weight_packed")].bytes.iter().all(|codes| codes & 0x77 == 0));
        assert!(written[&expert("w2.weight_scale")].bytes.iter().all(|scale| (8..0x7f).contains(scale)));
    }
}

#[test]
fn fused_projections_share_a_global_scale() {
    let scratch = Scratch::with("llama");
    scratch.write("recipe.toml", "[[rule]]\nrole = 'mixer'\nformat = 'nvfp4'");
    scratch.json(&format!("quantize model -o out --recipe recipe.toml {QUICK}"));
    let written = scratch.tensors("out");
    let scale = |name: &str| &written[&format!("model.layers.1.self_attn.{name}_proj.weight_global_scale")];
    assert!(scale("q") == scale("k") && scale("q") == scale("v") && scale("q") != scale("o"));
}

#[test]
fn stacked_experts_are_rounded_as_separate_ones_are() {
    let scratch = Scratch::with("qwen3-5-moe-text");
    scratch.json(&format!("quantize model -o separate --uniform {QUICK}"));
    scratch.edit_tensors("model", |tensors| {
        let firsts = tensors.keys().filter_map(|name| name.strip_suffix("0.down_proj.weight"));
        for prefix in firsts.filter(|prefix| prefix.ends_with("experts.")).map(String::from).collect::<Vec<_>>() {
            for (stack, modules) in [("gate_up_proj", &["gate", "up"][..]), ("down_proj", &["down"])] {
                let names =
                    (0..).flat_map(|expert| modules.iter().map(move |own| format!("{expert}.{own}_proj.weight")));
                let parts: Vec<_> = names.map_while(|name| tensors.remove(&format!("{prefix}{name}"))).collect();
                let shape = vec![parts.len() / modules.len(), modules.len() * parts[0].shape[0], parts[0].shape[1]];
                let bytes = parts.iter().flat_map(|part| part.bytes.clone()).collect();
                tensors.insert(format!("{prefix}{stack}"), Tensor { dtype: parts[0].dtype, shape, bytes });
            }
        }
    });
    assert!(scratch.tensors("model").contains_key("model.layers.1.mlp.experts.gate_up_proj"));
    scratch.json(&format!("quantize model -o stacked --uniform {QUICK}"));
    assert!(scratch.tensors("stacked") == scratch.tensors("separate"));
}

#[test]
fn input_scales_follow_the_inputs_of_an_fp8_source() {
    let scratch = Scratch::with("llama");
    scratch.json("quantize model -o fp8 --uniform --method nearest --format fp8");
    std::fs::remove_file(scratch.path("fp8/latentq.json")).unwrap();
    let divisor = |folder: &str| {
        scratch.json(&format!("quantize fp8 -o {folder} --uniform --format nvfp4 --activations nvfp4 {QUICK}"));
        scratch.tensors(folder)["model.layers.0.mlp.up_proj.input_global_scale"].floats()[0]
    };
    let before = divisor("before");
    // Three more in the exponent make an F16 eight times as large.
    scratch.edit_tensors("fp8", |tensors| {
        let norm = tensors.get_mut("model.layers.0.post_attention_layernorm.weight").unwrap();
        norm.bytes.chunks_mut(2).for_each(|value| value[1] += 3 << 2);
    });
    assert_eq!(divisor("after"), before / 8.0);
}

#[test]
fn the_card_keeps_the_sources_and_may_be_edited() {
    let scratch = Scratch::with("granitemoe");
    scratch.write("model/README.md", "---\nlicense: mit\n---\n# Ours\n");
    scratch.write("model/LICENSE", "terms");
    let outcome = scratch.json(&format!("quantize model -o out --uniform {QUICK}"));
    let card = |folder: &str| String::from_utf8(scratch.read(&format!("{folder}/README.md"))).unwrap();
    let perplexity = format!("{:.3}", number(&outcome["score"]["perplexity"]));
    assert!(card("out").starts_with("---\nlicense: mit\n---\n") && card("out").ends_with("\n# Ours\n"));
    assert!(card("out").contains(&perplexity) && card("out").contains("| experts | nvfp4 |"), "{}", card("out"));
    assert_eq!(scratch.read("out/LICENSE"), b"terms");

    scratch.write("out/README.md", card("out") + "More.");
    assert_eq!(scratch.json("validate out")["ok"], true);
    scratch.json("convert out --to modelopt -o same");
    scratch.json("convert out --to bf16 -o other --allow-lossy");
    assert_eq!(card("same"), card("out"));
    assert!(
        card("other").contains("with a loss")
            && !card("other").contains(&perplexity)
            && card("other").ends_with("More.")
    );
}
