//! GGUF files: written, read back, and refused. `tests/engines` runs them in llama.cpp.

use latentq_checkpoint::gguf::File;
use latentq_codec::ggml::BlockType;
use latentq_export::gguf::{Blueprint, Output, TokenizerKeys};
use latentq_model::Model;
use serde_json::json;

use crate::convert::{NEAREST, drift, with_dialect};
use crate::support::{QUICK, Scratch, Tensors, number, read_tensors, root};

/// Gives the tensors whose names end so a smaller shape, and as many of their first values.
fn shrink(tensors: &mut Tensors, ending: &str, shape: &[usize]) {
    for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.ends_with(ending) && !name.starts_with("mtp.")) {
        tensor.bytes.truncate(shape.iter().product::<usize>() * tensor.dtype.bitsize() / 8);
        tensor.shape = shape.to_vec();
    }
}

/// A fixture, without those of its oddities that llama.cpp's graphs do not have.
pub fn for_llama_cpp(name: &str) -> Scratch {
    let scratch = Scratch::with(name);
    let (changes, shapes): (_, &[(&str, &[usize])]) = match name {
        "qwen3-5" | "qwen3-5-moe" | "qwen3-next" => (
            json!({"linear_key_head_dim": 12}),
            &[("in_proj_qkv.weight", &[120, 96]), ("in_proj_qkvz.weight", &[192, 96]), ("conv1d.weight", &[120, 1, 4])],
        ),
        "kimi-linear" => (
            json!({"num_attention_heads": 3}),
            &[
                ("1.self_attn.q_proj.weight", &[54, 96]),
                ("kv_b_proj.weight", &[60, 20]),
                ("1.self_attn.o_proj.weight", &[96, 24]),
            ],
        ),
        "kimi-k3" => (
            json!({"num_attention_heads": 3}),
            &[
                ("q_b_proj.weight", &[54, 28]),
                ("kv_b_proj.weight", &[60, 20]),
                ("3.self_attn.o_proj.weight", &[96, 24]),
                ("4.self_attn.o_proj.weight", &[96, 24]),
                ("3.self_attn.g_proj.weight", &[24, 96]),
                ("4.self_attn.g_proj.weight", &[24, 96]),
            ],
        ),
        _ => return scratch,
    };
    scratch.edit_json("model/config.json", |config| {
        let text = if config["text_config"].is_object() { &mut config["text_config"] } else { config };
        text.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    });
    scratch.edit_tensors("model", |tensors| shapes.iter().for_each(|(ending, shape)| shrink(tensors, ending, shape)));
    scratch
}

#[test]
fn every_block_type_decodes_as_gguf_py_does() {
    for kind in BlockType::ALL.into_iter().filter(|kind| kind.scalar().is_none()) {
        let vector = read_tensors(&root().join(format!("formats/vectors/gguf-{kind}.safetensors")));
        let packed = kind.unpack(&vector["blocks"].bytes, vector["decoded"].shape[1], None);
        assert_eq!(packed.stored().to_vec(), vector["decoded"].floats(), "{kind}");
        assert_eq!(kind.pack(packed.stored()), (vector["blocks"].bytes.as_slice().into(), true), "{kind}");
    }
}

#[test]
fn every_family_reads_back_with_its_logits_and_its_tensors() {
    let families = ["llama", "llama-rope-llama3", "granitemoe", "qwen3", "qwen3-next", "qwen3-5", "qwen3-5-moe"];
    for name in families.into_iter().chain(["nemotron-h", "nemotron-3-super", "kimi-linear", "kimi-k3"]) {
        let scratch = for_llama_cpp(name);
        let done = scratch.json("convert model --to gguf -o model.gguf --allow-lossy");
        assert_eq!(done["loss"]["changed_weights"], 0, "{name}");
        assert!(drift(&scratch, ["model", "model.gguf"]) < 1e-5, "{name}");
        assert_eq!(scratch.json("validate model.gguf --engine llama.cpp")["ok"], true);

        scratch.json("convert model.gguf --to compressed-tensors -o back");
        assert!(drift(&scratch, ["model", "back"]) < 1e-5, "{name}");
        assert_eq!(scratch.read("back/tokenizer.json"), scratch.read("model/tokenizer.json"));
        let (source, back) = (scratch.tensors("model"), scratch.tensors("back"));
        let mixers: Vec<_> = source
            .iter()
            .filter(|(name, _)| name.contains("model.layers.") || name.contains("backbone."))
            .filter(|(name, _)| name.contains("_attn.") && name.contains("proj"))
            .collect();
        assert!(mixers.iter().all(|(name, tensor)| back[*name] == **tensor), "{name}");
    }
}

#[test]
fn codes_are_repacked_and_come_back() {
    for (format, kind) in [("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("int4-g64", "q4_0"), ("int8", "q8_0")] {
        let scratch = with_dialect("modelopt-fp8");
        scratch.json("convert model --to bf16 -o plain --allow-lossy");
        scratch.write("recipe.toml", format!("[[rule]]\ntensors = '*.self_attn.*'\nformat = '{format}'\n"));
        scratch.json(&format!("quantize plain -o packed --recipe recipe.toml {NEAREST}"));
        assert_eq!(scratch.json("convert packed --to gguf -o packed.gguf")["lossless"], true);
        let roles = scratch.json("inspect packed.gguf")["roles"].clone();
        assert!(
            roles.as_array().unwrap().iter().any(|share| share["role"] == "mixer" && share["format"] == kind),
            "{roles}"
        );
        assert!(drift(&scratch, ["packed", "packed.gguf"]) < 1e-5, "{format}");

        assert_eq!(scratch.json("convert packed.gguf --to compressed-tensors -o back")["lossless"], true);
        let codes = "model.layers.0.self_attn.q_proj.weight_packed";
        assert_eq!(scratch.tensors("back")[codes], scratch.tensors("packed")[codes]);
        assert!(drift(&scratch, ["packed", "back"]) < 1e-5, "{format}");
    }
}

#[test]
fn eval_reads_a_file_on_either_side_and_validate_replays_its_canary() {
    let scratch = Scratch::with("granitemoe");
    scratch.json(&format!("quantize model -o packed --uniform --format int4 {QUICK}"));
    scratch.json("convert packed --to gguf -o packed.gguf");
    assert!(scratch.json("validate packed.gguf")["checked"].as_array().unwrap().contains(&json!("canary")));
    let kl = |pair: &str| number(&scratch.json(&format!("eval {pair} --windows 2 --length 64"))["kl"]);
    assert!((kl("model packed.gguf") / kl("model packed") - 1.0).abs() < 1e-3);
    assert!(kl("packed.gguf packed") < 1e-9);
}

#[test]
fn what_no_type_holds_is_widened_and_what_has_no_place_needs_consent() {
    let scratch = for_llama_cpp("qwen3-5-moe");
    scratch.json(&format!("quantize model -o packed --uniform {NEAREST}"));
    scratch.refuses("convert packed --to gguf -o out.gguf", &["left out", "model.visual.", "mtp.", "--allow-lossy"]);

    // Rows of 96 are not whole NVFP4 blocks of 64.
    let scratch = Scratch::with("granitemoe");
    scratch.json(&format!("quantize model -o packed --uniform {NEAREST}"));
    let done = scratch.json("convert packed --to gguf -o out.gguf");
    assert!(done["lossless"] == true && done["notes"][0].as_str().unwrap().contains("from nvfp4 to f32"), "{done}");
    assert!(drift(&scratch, ["packed", "out.gguf"]) < 1e-6);
}

#[test]
fn integer_scales_that_f16_cannot_hold_are_a_loss_unless_their_weights_are_dead() {
    let scratch = Scratch::with("qwen3");
    scratch.json(&format!("quantize model -o packed --uniform --format int4 {NEAREST}"));
    std::fs::remove_file(scratch.path("packed/latentq.json")).unwrap();
    let set_scale = |scale: f32| {
        scratch.edit_tensors("packed", |tensors| {
            let scales = tensors.get_mut("model.layers.0.mlp.up_proj.weight_scale").unwrap();
            scales.bytes[..2].copy_from_slice(&scale.to_le_bytes()[2..]);
        });
    };
    set_scale(1e-6);
    scratch.refuses("convert packed --to gguf -o out.gguf", &["up_proj", "--allow-lossy"]);
    set_scale(1e-25);
    let done = scratch.json("convert packed --to gguf -o out.gguf");
    assert!(done["lossless"] == true && (1.0..=32.0).contains(&number(&done["loss"]["vanished_weights"])), "{done}");
    set_scale(1e6);
    scratch.refuses("convert packed --to gguf -o huge.gguf --allow-lossy", &["up_proj", "overflows"]);
}

#[test]
fn a_model_that_llama_cpp_would_run_otherwise_is_refused() {
    for (name, reason) in [
        ("qwen3-moe", "renormalizes"),
        ("qwen3-next", "equally wide"),
        ("kimi-linear", "head_count"),
        ("nemotron-3-nano", "time_step_limit"),
        ("qwen3-mobe", "shared bases"),
        ("value-residual", "value residuals"),
        ("layer-scale", "learned scale"),
    ] {
        Scratch::with(name)
            .refuses("convert model --to gguf -o out.gguf --allow-lossy", &["llama.cpp cannot run", reason]);
    }
    let scratch = Scratch::with("qwen3");
    let split = json!({"type": "Split", "pattern": {"Regex": "x+"}, "behavior": "Isolated", "invert": false});
    scratch.edit_json("model/tokenizer.json", |file| {
        file["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [split, file["pre_tokenizer"]]});
    });
    scratch.refuses("convert model --to gguf -o out.gguf", &["tokenizer", "splits text"]);
}

#[test]
fn published_tokenizers_get_their_pre_tokenizer_and_their_template() {
    for (fixture, name) in [("qwen", "qwen2"), ("kimi", "kimi-k2")] {
        let scratch = Scratch::with("k3-nano");
        std::fs::remove_file(scratch.path("model/tokenizer.json")).unwrap();
        scratch.copy(&root().join("crates/text/tests/fixtures").join(fixture), "model");
        let model = Model::open(&scratch.path("model")).unwrap();
        assert_eq!(TokenizerKeys::read(&model).unwrap().keys["tokenizer.ggml.pre"], name.into());
    }
    let scratch = Scratch::with("qwen3");
    scratch.write("model/chat_template.jinja", "{{ messages[0].content }}");
    scratch.json("convert model --to gguf -o out.gguf");
    assert_eq!(
        File::open(&scratch.path("out.gguf")).unwrap().text("tokenizer.chat_template"),
        Some("{{ messages[0].content }}")
    );
}

#[test]
fn matrices_may_arrive_in_any_order_but_must_all_arrive() {
    let scratch = Scratch::with("granitemoe");
    let model = Model::open(&scratch.path("model")).unwrap();
    let blueprint = Blueprint::new(&model).unwrap();
    let matrices: Vec<_> = blueprint.slots.iter().flat_map(|slot| &slot.matrices).collect();
    let write = |name: &str, order: &mut dyn Iterator<Item = usize>| {
        let (kinds, keys) = (vec![BlockType::F32; blueprint.slots.len()], TokenizerKeys::read(&model)?.keys);
        let output = Output::create(&scratch.path(name), &blueprint, &kinds, keys)?;
        for matrix in order.map(|at| matrices[at]) {
            output.write(matrix, bytemuck::cast_slice(&matrix.stored()?.to_vec()), None)?;
        }
        output.finish()
    };
    write("forward", &mut (0..matrices.len())).unwrap();
    write("backward", &mut (0..matrices.len()).rev()).unwrap();
    assert!(scratch.read("forward") == scratch.read("backward"));
    assert_eq!(drift(&scratch, ["model", "backward"]), 0.0);
    assert!(write("partial", &mut (1..matrices.len())).unwrap_err().to_string().contains("token_embd.weight"));
}

#[test]
fn a_damaged_file_is_never_run_or_passed() {
    let scratch = Scratch::with("granitemoe");
    scratch.json("convert model --to gguf -o model.gguf");
    scratch.refuses("convert model --to gguf -o model.gguf", &["--force"]);
    scratch.refuses("convert model --to gguf -o model/config.json --force", &["config.json"]);
    scratch.refuses("quantize model.gguf -o packed --method nearest --uniform", &["GGUF", "convert"]);
    let file = scratch.read("model.gguf");
    let problem = |bytes: &[u8]| {
        scratch.write("bad.gguf", bytes);
        scratch.json_with(1, "validate bad.gguf")["problems"][0].as_str().unwrap().to_owned()
    };
    let flipped = |at: usize| [&file[..at], &[file[at] ^ 1], &file[at + 1..]].concat();
    assert!(problem(&flipped(file.len() - 64)).contains("blk.1.ffn_down_exps.weight"));
    scratch.refuses("convert bad.gguf --to bf16 -o out", &["hash"]);
    let key = file.windows(11).position(|bytes| bytes == b"block_count").unwrap();
    assert!(problem(&flipped(key + 15)).contains("checksum"));
    scratch.refuses("eval model bad.gguf", &["bad.gguf", "checksum"]);
    for length in [0, 3, 20, 500, file.len() / 2, file.len() - 1] {
        assert!(problem(&file[..length]).contains("bad.gguf"), "{length}");
    }
}

#[test]
fn llama_cpp_is_told_of_the_ends_that_only_the_generation_config_names() {
    let scratch = for_llama_cpp("qwen3");
    scratch.edit_json("model/config.json", |config| config["eos_token_id"] = 7.into());
    scratch.write("model/generation_config.json", r#"{"eos_token_id": [7, 9]}"#);
    let keys = TokenizerKeys::read(&Model::open(&scratch.path("model")).unwrap()).unwrap().keys;
    assert_eq!(
        ["eos", "eot"].map(|name| keys[&format!("tokenizer.ggml.{name}_token_id")].clone()),
        [7u32.into(), 9u32.into()]
    );
}

#[test]
fn the_tokenizer_in_a_file_is_held_to_the_sources() {
    let scratch = for_llama_cpp("qwen3");
    scratch.json("convert model --to gguf -o out.gguf");
    let fingerprints = || {
        let report = scratch.json("eval model out.gguf --windows 1 --length 32 --context 32 --no-probes");
        ["source", "candidate"].map(|side| report[side]["tokenizer"].as_str().unwrap().to_owned())
    };
    let [source, candidate] = fingerprints();
    assert_eq!(source, candidate);
    scratch.edit_json("model/tokenizer.json", |file| {
        let vocabulary = &mut file["model"]["vocab"];
        (vocabulary["a"], vocabulary["b"]) = (vocabulary["b"].clone(), vocabulary["a"].clone());
    });
    assert!(matches!(fingerprints(), [changed, same] if changed != source && same == candidate));
}
