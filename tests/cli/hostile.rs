//! Files made to do harm, or badly damaged.

use std::fs::File;

use serde_json::{Value, json};

use crate::support::{QUICK, Scratch};

const WEIGHTS: &str = "model/model.safetensors";

/// Every way into a checkpoint must refuse it.
#[track_caller]
fn refused(scratch: &Scratch, words: &[&str]) {
    for command in ["inspect model", "quantize model -o out", "convert model -o out --to bf16"] {
        scratch.refuses(command, words);
    }
}

fn safetensors(header: &str, data: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data]].concat()
}

/// A file that takes no room on the disk.
fn write_huge(scratch: &Scratch, name: &str, start: &[u8]) {
    scratch.write(name, start);
    File::options().write(true).open(scratch.path(name)).unwrap().set_len(1 << 30).unwrap();
}

#[test]
fn a_header_may_not_claim_more_than_there_is_or_than_the_limit() {
    let scratch = Scratch::with("llama");
    for (length, word) in [(u64::MAX, "limit"), (100_000_001, "limit"), (99_999_999, "damaged"), (0, "damaged")] {
        write_huge(&scratch, WEIGHTS, &length.to_le_bytes());
        refused(&scratch, &[WEIGHTS, word]);
    }
    scratch.write(WEIGHTS, "version https://git-lfs.github.com/spec/v1\n");
    refused(&scratch, &["git lfs pull"]);
}

#[test]
fn the_tensor_that_does_not_fit_its_file_is_named() {
    let scratch = Scratch::with("llama");
    let entry =
        |shape: Value, [start, end]: [u64; 2]| json!({"dtype": "F32", "shape": shape, "data_offsets": [start, end]});
    let cases = [
        ("b", entry(json!([2]), [4, 12]), "overlaps"),
        ("b", entry(json!([2]), [0, 8]), "overlaps"),
        ("b", entry(json!([1]), [12, 16]), "gap"),
        ("b", entry(json!([2]), [16, 8]), "16..8"),
        ("b", entry(json!([3]), [8, 16]), "[3]"),
        ("b", entry(json!([1u64 << 32, 1u64 << 32]), [8, 8]), "4294967296"),
        ("b", entry(json!([1u64 << 63, 2, 0]), [8, 8]), "9223372036854775808"),
        ("b", entry(json!([1u64 << 40]), [8, 8 + (4 << 40)]), "ends within"),
        ("b", entry(json!([-2]), [8, 16]), "-2"),
        ("b", entry(json!(vec![1; 1 << 20]), [8, 12]), "no more than 8"),
        ("b", json!({"dtype": "F7", "shape": [2], "data_offsets": [8, 16]}), "F7"),
        ("a", entry(json!([2]), [8, 16]), "twice"),
        ("a", json!({"dtype": "I32", "shape": [2], "data_offsets": [0, 8]}), "twice"),
    ];
    for (name, second, word) in cases {
        scratch
            .write(WEIGHTS, safetensors(&format!(r#"{{"a": {}, "{name}": {second}}}"#, entry(json!([2]), [0, 8])), 16));
        refused(&scratch, &[WEIGHTS, &format!("`{name}`"), word]);
    }
    scratch.write(WEIGHTS, safetensors("{}", 16));
    refused(&scratch, &["16 bytes follow"]);
}

#[test]
fn a_tensor_may_be_in_only_one_shard() {
    let scratch = Scratch::with("llama");
    std::fs::rename(scratch.path(WEIGHTS), scratch.path("model/a.safetensors")).unwrap();
    scratch.write("model/b.safetensors", scratch.read("model/a.safetensors"));
    refused(&scratch, &["a.safetensors", "b.safetensors", "is also in"]);
}

#[test]
fn an_index_or_a_manifest_may_not_leave_its_folder() {
    let scratch = Scratch::with("llama-rope-llama3");
    scratch.json("quantize model -o packed --method nearest");
    scratch.write("other.safetensors", safetensors("{}", 0));
    let absolute = scratch.path("other.safetensors").display().to_string();
    for name in ["../other.safetensors", "inside/../../other.safetensors", &absolute] {
        scratch.edit_json("model/model.safetensors.index.json", |index| index["weight_map"]["x"] = name.into());
        refused(&scratch, &[name, "outside"]);
        scratch.edit_manifest("packed", |manifest| manifest["hashes"]["files"] = json!({name: ""}));
        assert!(scratch.json_with(1, "validate packed")["problems"].to_string().contains("outside"));
    }
}

#[test]
fn absurd_sizes_in_a_config_are_refused_before_anything_is_made_for_them() {
    let cases = [
        ("llama", "num_hidden_layers", json!(2_000_000), "missing"),
        ("llama", "vocab_size", json!(1u64 << 40), "vocab_size"),
        ("llama", "vocab_size", json!(0), "vocab_size"),
        ("llama", "hidden_size", json!(-96), "hidden_size"),
        ("llama", "hidden_size", json!("96"), "hidden_size"),
        ("llama", "head_dim", json!(2_097_152), "shape"),
        ("llama", "rms_norm_eps", json!(-1.0), "rms_norm_eps"),
        ("qwen3-next", "num_experts", json!(2_097_152), "config.json"),
        ("granitemoe", "num_local_experts", json!(2_097_152), "config.json"),
        ("nemotron-h", "hybrid_override_pattern", json!("M".repeat(3_000_000)), "config.json"),
    ];
    for (family, key, value, word) in cases {
        let scratch = Scratch::with(family);
        scratch.edit_json("model/config.json", |config| config[key] = value);
        refused(&scratch, &[word]);
    }
}

#[test]
fn documents_have_limits_on_size_and_depth() {
    let scratch = Scratch::with("llama");
    write_huge(&scratch, "huge", b"");
    scratch.refuses("quantize model -o out --recipe huge", &["huge", "2 MiB"]);
    scratch.refuses("gate huge --policy huge", &["huge", "2 MiB"]);
    scratch.refuses("gate huge", &["huge", "512 MiB"]);
    scratch.write("deep.toml", format!("text = {}", "[".repeat(100_000)));
    scratch.refuses("quantize model -o out --recipe deep.toml", &["deep.toml"]);

    write_huge(&scratch, "model/tokenizer.json", b"{");
    scratch.refuses("quantize model -o out", &["tokenizer.json", "512 MiB"]);
    write_huge(&scratch, "model/model.safetensors.index.json", b"{");
    refused(&scratch, &["index.json", "512 MiB"]);
    write_huge(&scratch, "model/config.json", b"{");
    refused(&scratch, &["config.json", "64 MiB"]);
    scratch.write("model/config.json", format!(r#"{{"a": [{}0]}}"#, "0,".repeat(3_000_000)));
    refused(&scratch, &["config.json", "2000000 values"]);
    scratch.write("model/config.json", r#"{"a":"#.repeat(100_000));
    refused(&scratch, &["config.json", "recursion limit"]);
}

#[test]
fn text_that_never_ends_a_line_or_a_word_is_refused() {
    let scratch = Scratch::with("llama");
    for name in ["endless.jsonl", "endless.txt"] {
        scratch.write(name, "a".repeat(17 << 20));
        scratch.refuses(&format!("quantize model -o out --calibration {name}"), &[name, "16 MiB"]);
    }
    std::fs::remove_file(scratch.path("model/tokenizer.json")).unwrap();
    scratch.write("model/tiktoken.model", format!("{} 0", "YWFh".repeat(1 << 20)));
    scratch.refuses("quantize model -o out", &["tiktoken.model", "1024 bytes"]);
}

#[test]
fn a_template_that_loops_is_stopped() {
    let scratch = Scratch::with("llama");
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    scratch.write("model/chat_template.jinja", endless);
    scratch.refuses(&format!("quantize model -o out {QUICK}"), &["chat_template.jinja", "did not finish"]);
}

#[test]
fn a_template_that_fills_the_memory_is_stopped() {
    let scratch = Scratch::with("llama");
    let doubling = "{% set n = namespace(s='x') %}{% for a in range(32) %}{% set n.s = n.s ~ n.s %}{% endfor %}";
    scratch.write("model/chat_template.jinja", doubling);
    scratch.refuses(&format!("quantize model -o out --memory 200MB {QUICK}"), &["outgrew 200.0 MB"]);
}

#[cfg(unix)]
mod links {
    use std::os::unix::fs::symlink;
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn the_hub_caches_links_are_followed_and_others_are_not() {
        let scratch = Scratch::with("llama-rope-llama3");
        scratch.json("quantize model -o plain --method nearest");
        let snapshot = scratch.path("cache/snapshots/commit");
        std::fs::create_dir_all(&snapshot).and(std::fs::create_dir(scratch.path("cache/blobs"))).unwrap();
        for (number, name) in scratch.list("model").iter().enumerate() {
            scratch.write(&format!("cache/blobs/{number}"), scratch.read(&format!("model/{name}")));
            symlink(format!("../../blobs/{number}"), snapshot.join(name)).unwrap();
        }
        scratch.write("private", "a secret");
        symlink(scratch.path("private"), snapshot.join("notes.txt")).unwrap();
        symlink(".", snapshot.join("loop")).unwrap();

        let ran = scratch.run("quantize cache/snapshots/commit -o out --method nearest");
        assert!(ran.code == 0 && ran.stderr.contains("loop/, notes.txt"), "{}", ran.stderr);
        assert_eq!(scratch.read("out/latentq.json"), scratch.read("plain/latentq.json"));
    }

    #[test]
    fn only_regular_files_are_read() {
        for name in ["config.json", "model.safetensors", "tokenizer_config.json", "latentq.json"] {
            let (scratch, path) = (Scratch::with("llama"), format!("model/{name}"));
            let _ = std::fs::remove_file(scratch.path(&path));
            let _special = UnixListener::bind(scratch.path(&path)).unwrap();
            refused(&scratch, &[name, "not a regular file"]);
        }
    }
}
