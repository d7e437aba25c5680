//! What users stored with an earlier version still opens. Never regenerate these fixtures: add new ones.

use crate::support::{Scratch, number, root};

#[test]
fn version_1_folders_recipes_and_sensitivity_files_open() {
    let (scratch, stored) = (Scratch::with("granitemoe"), root().join("tests/fixtures/stored/v1"));
    scratch.copy(&stored.join("packed"), "packed");
    scratch.copy(&stored.join("inputs"), "inputs");
    assert!(scratch.json("validate packed")["checked"].as_array().unwrap().contains(&"canary".into()));
    let planned = scratch.json("quantize model --dry-run --recipe inputs/recipe.toml");
    assert_eq!(number(&planned["bytes"]), scratch.read("packed/model.safetensors").len() as f64);
}
