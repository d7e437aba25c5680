//! `convert` among the safetensors layouts, and reading what other tools wrote.

use std::fs;

use latentq_checkpoint::Checkpoint;
use safetensors::Dtype;
use serde_json::json;

use crate::support::{QUICK, Scratch, Tensor, distance, number, read_tensors, root};

pub const TOKENS: [i64; 9] = [256, 3, 141, 59, 26, 5, 35, 89, 79];
pub const NEAREST: &str = "--method nearest --target native";
const DIALECTS: [&str; 5] = ["llm-compressor", "modelopt-nvfp4", "modelopt-fp8", "modelopt-fp8-rows", "block-fp8"];

/// A scratch folder with a checkpoint that another tool wrote in `model`.
pub fn with_dialect(name: &str) -> Scratch {
    let scratch = Scratch::with("llama");
    fs::remove_file(scratch.path("model/model.safetensors")).unwrap();
    scratch.copy(&root().join("tests/fixtures/dialects").join(name), "model");
    scratch
}

/// The greatest distance between the logits of two checkpoints.
pub fn drift(scratch: &Scratch, [first, second]: [&str; 2]) -> f32 {
    let [first, second] = [first, second].map(|path| scratch.logits(path, &TOKENS, ""));
    distance(&second.floats(), &first.floats(), first.shape[1])
}

fn weights(scratch: &Scratch, folder: &str, module: &str) -> (Vec<f32>, usize) {
    let checkpoint = Checkpoint::open(&scratch.path(folder)).unwrap();
    let matrix = checkpoint.quantized_matrix(module).unwrap();
    (matrix.stored().unwrap().to_vec(), matrix.columns)
}

/// Holds every quantized module of a folder against what the dialect's own library decoded.
#[track_caller]
fn assert_decodes_like(scratch: &Scratch, folder: &str, dialect: &str) {
    let expected = read_tensors(&root().join(format!("tests/fixtures/dialects/{dialect}.expected.safetensors")));
    assert!(expected.len() >= 7);
    for (module, products) in expected {
        let (weights, columns) = weights(scratch, folder, &module);
        let product =
            |row: &[f32]| row.iter().zip(1..).map(|(&weight, at)| f64::from(weight) * f64::from(at).sin()).sum::<f64>();
        let found: Vec<_> = weights.chunks(columns).map(|row| product(row) as f32).collect();
        let error = distance(&found, &products.floats(), found.len());
        assert!(error < 1e-6, "`{module}` of {dialect} is off by {error} in {folder}");
    }
}

#[test]
fn other_tools_checkpoints_decode_as_their_own_libraries_do_in_every_layout() {
    for dialect in DIALECTS {
        let scratch = with_dialect(dialect);
        assert_decodes_like(&scratch, "model", dialect);
        assert_eq!(scratch.json("convert model --to compressed-tensors -o ours")["lossless"], true, "{dialect}");
        assert_decodes_like(&scratch, "ours", dialect);
        assert_eq!(scratch.json("validate ours")["ok"], true);
        assert_eq!(drift(&scratch, ["model", "ours"]), 0.0, "{dialect}");
        if dialect != "llm-compressor" {
            assert_eq!(scratch.json("convert ours --to modelopt -o nvidia")["lossless"], true, "{dialect}");
            assert_decodes_like(&scratch, "nvidia", dialect);
            assert_eq!(scratch.json("validate nvidia")["ok"], true);
        }
    }
}

#[test]
fn modelopt_output_has_the_tensors_and_the_algorithm_of_modelopts_own() {
    for dialect in DIALECTS.into_iter().filter(|dialect| dialect.starts_with("modelopt")) {
        let scratch = with_dialect(dialect);
        scratch.json("convert model --to compressed-tensors -o ours");
        scratch.json("convert ours --to modelopt -o back");
        let [theirs, ours] = ["model", "back"].map(|folder| scratch.tensors(folder));
        assert_eq!(ours.keys().collect::<Vec<_>>(), theirs.keys().collect::<Vec<_>>());
        for ((name, ours), theirs) in ours.iter().zip(theirs.values()) {
            assert_eq!((ours.dtype, &ours.shape), (theirs.dtype, &theirs.shape), "{name}");
            // A reciprocal's reciprocal may differ in its last place.
            let is_close = || ours.shape.is_empty() && distance(&ours.floats(), &theirs.floats(), 1) <= f32::EPSILON;
            assert!(ours.bytes == theirs.bytes || is_close(), "{name}");
        }
        let [theirs, ours] =
            ["model", "back"].map(|folder| scratch.read_json(&format!("{folder}/hf_quant_config.json")));
        for key in ["quant_algo", "kv_cache_quant_algo"] {
            assert_eq!(ours["quantization"][key], theirs["quantization"][key]);
        }
    }
}

#[test]
fn a_config_keeps_the_activation_schemes_that_llm_compressor_gave() {
    let scratch = with_dialect("llm-compressor");
    scratch.json("convert model --to compressed-tensors -o ours");
    let schemes = |folder: &str| {
        let config = scratch.read_json(&format!("{folder}/config.json"));
        let describe = |group: &serde_json::Value| {
            let keys = ["num_bits", "type", "strategy", "group_size", "block_structure", "symmetric", "dynamic"];
            let sides = ["weights", "input_activations"].map(|side| keys.map(|key| &group[side][key]));
            json!([group["format"], sides]).to_string()
        };
        let mut schemes: Vec<_> =
            config["quantization_config"]["config_groups"].as_object().unwrap().values().map(describe).collect();
        schemes.sort();
        schemes
    };
    assert_eq!(schemes("ours"), schemes("model"));
}

#[test]
fn other_dialects_are_sources_for_quantize_too() {
    let scratch = with_dialect("block-fp8");
    scratch.json("quantize model -o kept --method nearest --target native");
    assert_eq!(scratch.json("validate kept")["ok"], true);
    assert_decodes_like(&scratch, "kept", "block-fp8");

    let scratch = with_dialect("modelopt-fp8");
    scratch.json(&format!("quantize model -o narrow --uniform {NEAREST}"));
    assert_eq!(scratch.json("validate narrow")["ok"], true);
    let attention = "model.layers.0.self_attn.q_proj";
    assert_eq!(weights(&scratch, "narrow", attention), weights(&scratch, "model", attention));
    assert_eq!(scratch.tensors("narrow")["model.layers.0.mlp.up_proj.weight_packed"].dtype, Dtype::U8);
}

#[test]
fn our_formats_keep_their_logits_through_modelopt_and_back() {
    for (fixture, options) in
        [("k3-nano", ""), ("granitemoe", "--uniform --format int4"), ("qwen3-5-moe", "--uniform --format mxfp4")]
    {
        let scratch = Scratch::with(fixture);
        scratch.json(&format!("quantize model -o packed {NEAREST} {options}"));
        assert_eq!(scratch.json("convert packed --to modelopt -o nvidia --shard-size 100KB")["lossless"], true);
        assert!(scratch.list("nvidia").contains(&"model.safetensors.index.json".into()));
        assert_eq!(scratch.json("convert nvidia --to compressed-tensors -o back")["lossless"], true);
        for folder in ["nvidia", "back"] {
            assert_eq!(scratch.json(&format!("validate {folder}"))["ok"], true);
            assert!(drift(&scratch, ["packed", folder]) < 1e-5, "{fixture} in {folder}");
        }
    }
}

/// Gives the blocks of one of K3's experts exponents that span `spread`.
fn spread_exponents(scratch: &Scratch, spread: u8) -> &'static str {
    const EXPERT: &str = "language_model.model.layers.1.block_sparse_moe.experts.0";
    scratch.edit_tensors("model", |tensors| {
        for projection in ["w1", "w3"] {
            tensors.get_mut(&format!("{EXPERT}.{projection}.weight_scale")).unwrap().bytes.fill(125);
        }
        tensors.get_mut(&format!("{EXPERT}.w3.weight_scale")).unwrap().bytes[5] = 125 - spread;
    });
    "language_model.model.layers.1.block_sparse_moe.experts.0.w3"
}

#[test]
fn mxfp4_becomes_nvfp4_exactly_up_to_a_spread_of_17() {
    let scratch = Scratch::with("kimi-k3");
    let module = spread_exponents(&scratch, 17);
    assert_eq!(scratch.json("convert model --to compressed-tensors --format nvfp4 -o exact")["lossless"], true);
    assert_eq!(weights(&scratch, "exact", module), weights(&scratch, "model", module));
    let (tensors, scale) = (scratch.tensors("exact"), format!("{module}.weight_global_scale"));
    assert_eq!(tensors[&scale], tensors[&scale.replace("w3", "w1")]);
    assert_eq!(drift(&scratch, ["model", "exact"]), 0.0);
    let verdict = scratch.json_with(1, "validate exact --engine vllm");
    assert!(verdict["engine"]["warnings"][0].as_str().unwrap().contains("Marlin"), "{verdict}");

    spread_exponents(&scratch, 18);
    scratch.refuses("convert model --to modelopt -o lossy", &[module, "in 1 matrices", "--allow-lossy"]);
    let done = scratch.json("convert model --to modelopt -o lossy --allow-lossy");
    let [before, after] = ["model", "lossy"].map(|folder| weights(&scratch, folder, module).0);
    let changed = before.iter().zip(&after).filter(|(before, after)| before != after).count();
    assert!((1..=32).contains(&changed));
    assert_eq!((&done["lossless"], &done["loss"]["changed_weights"]), (&json!(false), &json!(changed)));
}

#[test]
fn quantize_also_keeps_mxfp4s_values_in_nvfp4() {
    let scratch = Scratch::with("kimi-k3");
    let module = spread_exponents(&scratch, 14);
    for options in [NEAREST.into(), QUICK.into(), format!("--activations nvfp4 {QUICK}")] {
        scratch.json(&format!("quantize model -o out --force --uniform --format nvfp4 {options}"));
        assert_eq!(scratch.tensors("out")[&format!("{module}.weight_scale")].dtype, Dtype::F8_E4M3);
        assert_eq!(weights(&scratch, "out", module), weights(&scratch, "model", module));
        assert!(options.contains("activations") || drift(&scratch, ["model", "out"]) < 1e-6, "{options}");
    }
}

#[test]
fn a_matrix_whose_largest_weight_is_three_quarters_decodes_alike_in_both_dialects() {
    const MODULE: &str = "model.layers.0.mlp.down_proj";
    // Each dialect's own rule: 448 is the scale of the block that has the largest weight, and code 7 is 6.
    for (dialect, codes, global, value) in [
        ("modelopt-nvfp4", "weight", "weight_scale_2", 0.75f32 / 2688.0),
        ("converted", "weight_packed", "weight_global_scale", 2688.0 / 0.75),
    ] {
        let scratch = with_dialect("modelopt-nvfp4");
        let folder = if dialect == "converted" { dialect } else { "model" };
        scratch.json("convert model --to compressed-tensors -o converted");
        fs::remove_file(scratch.path("converted/latentq.json")).unwrap();
        scratch.edit_tensors(folder, |tensors| {
            let mut set = |suffix: &str, bytes: &[u8]| {
                tensors.get_mut(&format!("{MODULE}.{suffix}")).unwrap().bytes[..bytes.len()].copy_from_slice(bytes);
            };
            set(codes, &[0xb7]);
            set("weight_scale", &[0x7e]);
            set(global, &value.to_le_bytes());
        });
        let other = if dialect == "converted" { "modelopt" } else { "compressed-tensors" };
        scratch.json(&format!("convert {folder} --to {other} -o other"));
        let [before, after] = [folder, "other"].map(|folder| weights(&scratch, folder, MODULE).0);
        assert!(distance(&before[..2], &[0.75, -0.1875], 1) <= 2.0 * f32::EPSILON, "{dialect}: {:?}", &before[..2]);
        assert!(distance(&after, &before, before.len()) <= 2.0 * f32::EPSILON, "{dialect}");
    }
}

#[test]
fn mxfp4_block_maxima_do_not_saturate() {
    const MODULE: &str = "model.layers.0.mlp.up_proj";
    let scratch = Scratch::with("qwen3");
    scratch.edit_tensors("model", |tensors| {
        let blocks = tensors.get_mut(&format!("{MODULE}.weight")).unwrap().bytes.chunks_mut(32 * size_of::<u16>());
        for (block, maximum) in blocks.zip([1.2f32, 2.7, 5.5, 7.0]) {
            block.fill(0);
            block[..2].copy_from_slice(&maximum.to_le_bytes()[2..]);
        }
    });
    scratch.json(&format!("quantize model -o packed --uniform --format mxfp4 {NEAREST}"));
    assert_eq!(scratch.tensors("packed")[&format!("{MODULE}.weight_scale")].bytes[..4], [125, 126, 127, 127]);
}

#[test]
fn bf16_holds_mxfp4_exactly_and_says_what_it_loses_of_nvfp4() {
    let scratch = Scratch::with("granitemoe");
    scratch.json(&format!("quantize model -o mx --uniform --format mxfp4 {NEAREST}"));
    assert_eq!(scratch.json("convert mx --to bf16 -o plain")["lossless"], true);
    assert!(drift(&scratch, ["mx", "plain"]) < 1e-6);
    // Granite's experts are stacked again, as engines expect them.
    let layout = |folder| {
        scratch.tensors(folder).into_iter().map(|(name, tensor)| (name, tensor.dtype, tensor.shape)).collect::<Vec<_>>()
    };
    assert_eq!(layout("plain"), layout("model"));
    assert_eq!(scratch.read_json("plain/config.json"), scratch.read_json("model/config.json"));

    scratch.json(&format!("quantize model -o nv --uniform {NEAREST}"));
    scratch.refuses("convert nv --to bf16 -o rounded", &["lossy", "relative error", "--allow-lossy"]);
    let done = scratch.json("convert nv --to bf16 -o rounded --allow-lossy");
    // Rounding to 8 significant bits moves a value by at most one part in 256.
    assert!((1e-4..1.0 / 256.0).contains(&number(&done["loss"]["worst_relative_error"])), "{done}");
}

#[test]
fn an_f32_model_becomes_bf16_only_on_request() {
    let scratch = Scratch::with("llama-rope-llama3");
    scratch.refuses("convert model --to bf16 -o half", &["--allow-lossy"]);
    scratch.json("convert model --to bf16 -o half --allow-lossy");
    assert!(scratch.tensors("half").values().all(|tensor| tensor.dtype == Dtype::BF16));
    assert_eq!(scratch.read_json("half/config.json")["torch_dtype"], "bfloat16");
}

#[test]
fn draft_heads_vision_towers_side_files_and_unknown_keys_are_carried() {
    let scratch = Scratch::with("qwen3-5-moe");
    scratch.write("model/preprocessor_config.json", "{\"size\": 3}");
    scratch.edit_json("model/config.json", |config| config["unheard_of"] = json!({"nested": [1, 2]}));
    let odd = Tensor { dtype: Dtype::I64, shape: vec![1], bytes: vec![7; 8] };
    scratch.edit_tensors("model", |tensors| _ = tensors.insert("odd.counter".into(), odd));
    scratch.json(&format!("quantize model -o packed --uniform {NEAREST}"));
    for layout in ["compressed-tensors", "modelopt", "bf16"] {
        scratch.json(&format!("convert packed --to {layout} -o {layout} --allow-lossy"));
        let (source, output) = (scratch.tensors("model"), scratch.tensors(layout));
        let carried: Vec<_> = source
            .iter()
            .filter(|(name, _)| ["mtp.", "model.visual.", "odd."].iter().any(|start| name.starts_with(start)))
            .collect();
        assert!(carried.len() > 10 && carried.iter().all(|(name, tensor)| output[*name] == **tensor));
        assert_eq!(scratch.read(&format!("{layout}/preprocessor_config.json")), b"{\"size\": 3}");
        let mut config = scratch.read_json(&format!("{layout}/config.json"));
        config.as_object_mut().unwrap().remove("quantization_config");
        assert_eq!(config, scratch.read_json("model/config.json"));
    }
}

#[test]
fn a_quantized_draft_head_keeps_a_scheme_of_its_own() {
    let scratch = with_dialect("modelopt-fp8-rows");
    scratch.edit_tensors("model", |tensors| {
        let draft = tensors
            .iter()
            .filter(|(name, _)| name.contains(".mlp."))
            .map(|(name, tensor)| (name.replace("model.", "mtp."), tensor.clone()));
        tensors.extend(draft.collect::<Vec<_>>());
    });
    scratch.json(&format!("quantize model -o narrow --uniform {NEAREST}"));
    scratch.json("convert narrow --to modelopt -o nvidia");
    let layers = &scratch.read_json("nvidia/hf_quant_config.json")["quantization"]["quantized_layers"];
    assert_eq!(layers["mtp.layers.0.mlp.up_proj"]["quant_algo"], "FP8_PER_CHANNEL_PER_TOKEN");
    assert_eq!(layers["model.layers.0.mlp.up_proj"]["quant_algo"], "W4A16_NVFP4");
    scratch.json("convert nvidia --to bf16 -o plain --allow-lossy");
    assert!(scratch.tensors("plain").values().all(|tensor| tensor.dtype == Dtype::BF16));
}

#[test]
fn a_quantized_checkpoint_of_an_unknown_family_converts() {
    let scratch = with_dialect("modelopt-nvfp4");
    scratch.edit_json("model/config.json", |config| config["model_type"] = "unheard_of".into());
    assert_eq!(scratch.json("convert model --to compressed-tensors -o ours")["lossless"], true);
    assert_decodes_like(&scratch, "ours", "modelopt-nvfp4");
    scratch.refuses("convert model --to gguf -o model.gguf", &["model_type", "unknown architecture"]);
}

#[test]
fn damage_and_bad_requests_are_refused() {
    const MODULE: &str = "model.layers.0.mlp.down_proj";
    let damaged = |edit: fn(&mut Tensor), suffix: &str, words: &[&str]| {
        let scratch = with_dialect("modelopt-nvfp4");
        scratch.edit_tensors("model", |tensors| edit(tensors.get_mut(&format!("{MODULE}.{suffix}")).unwrap()));
        scratch.refuses(
            "convert model --to compressed-tensors -o out",
            &[&[&*format!("`{MODULE}.{suffix}`")], words].concat(),
        );
    };
    damaged(|scales| scales.bytes[3] = 0x7f, "weight_scale", &["NaN"]);
    damaged(|global| global.bytes.fill(0), "weight_scale_2", &[]);
    damaged(|scales| scales.shape.reverse(), "weight_scale", &["no scales"]);

    let scratch = with_dialect("block-fp8");
    scratch
        .edit_json("model/config.json", |config| config["quantization_config"]["weight_block_size"] = json!([64, 64]));
    scratch.refuses("convert model --to bf16 -o out", &["weight_scale_inv", "block size"]);
    scratch
        .edit_json("model/config.json", |config| config["quantization_config"]["weight_block_size"] = json!([0, 128]));
    scratch.refuses("inspect model", &["config.json", "block size"]);

    let scratch = Scratch::with("qwen3");
    scratch.json(&format!("quantize model -o packed --uniform {NEAREST}"));
    scratch.refuses("convert packed --to bf16 --format mxfp4 -o out", &["--format", "quantize"]);
    scratch.refuses("convert packed --to gguf --shard-size 1MB -o out", &["--shard-size"]);
    scratch.refuses("convert packed --to modelopt -o model", &["not an output of latentq"]);
    scratch.refuses("convert packed --to modelopt -o packed --force", &["overlaps"]);
    // A changed code is a valid one, so only the source's own hash can tell.
    scratch
        .edit_tensors("packed", |tensors| tensors.get_mut(&format!("{MODULE}.weight_packed")).unwrap().bytes[0] ^= 1);
    for layout in ["modelopt", "gguf"] {
        scratch.refuses(&format!("convert packed --to {layout} -o out"), &[MODULE, "hash"]);
    }
    let rotation = json!({"config_groups": {"u": {"apply": [{"location": "input"}]}}});
    scratch.edit_json("packed/config.json", |config| config["quantization_config"]["transform_config"] = rotation);
    scratch.refuses("inspect packed", &["transform_config"]);
}
