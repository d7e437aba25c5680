//! What users stored with an earlier version still opens. Never regenerate these fixtures: add new ones.

use serde_json::Value;

use crate::support::{Scratch, number, root};

#[test]
fn version_1_folders_recipes_and_sensitivity_files_open() {
    let (scratch, stored) = (Scratch::with("granitemoe"), root().join("tests/fixtures/stored/v1"));
    scratch.copy(&stored.join("packed"), "packed");
    scratch.copy(&stored.join("inputs"), "inputs");
    assert!(scratch.json("validate packed")["checked"].as_array().unwrap().contains(&"canary".into()));
    let plan = |options: &str| scratch.json(&format!("quantize model --dry-run --recipe inputs/recipe.toml {options}"));
    assert!(number(&plan("")["bytes"]) <= 260_000.0);
    // Headers may be laid out otherwise, so the same choices can need a few more bytes than the recipe allows.
    let formats =
        |outcome: Value| Vec::from_iter(outcome["plan"].as_array().unwrap().iter().map(|unit| unit["format"].clone()));
    assert_eq!(formats(plan("--size 260400")), formats(scratch.read_json("packed/latentq.json")));
}
