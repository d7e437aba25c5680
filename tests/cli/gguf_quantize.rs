//! `quantize --target llama.cpp`. `tests/engines` runs such files in llama.cpp.

use serde_json::json;

use crate::convert::drift;
use crate::support::{QUICK, Scratch};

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
