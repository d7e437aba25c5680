//! TOML recipes.

use crate::quantize::formats_of;
use crate::support::Scratch;

const PLAN: &str = "quantize model --dry-run --method nearest --recipe recipe.toml";

#[test]
fn rules_override_the_policy_and_the_command_line_overrides_the_recipe() {
    let scratch = Scratch::with("qwen3-moe");
    scratch.write(
        "recipe.toml",
        "format = 'mxfp4'\nedge_layers = 0\ntarget = 'native'\n[[rule]]\ntensors = '*.mlp.gate'\nformat = 'int8'\n",
    );
    let outcome = scratch.json(PLAN);
    assert_eq!(
        [formats_of(&outcome, "experts"), formats_of(&outcome, "router"), formats_of(&outcome, "mlp")],
        [["mxfp4"], ["int8"], ["bf16"]]
    );
    assert_eq!(formats_of(&scratch.json(&format!("{PLAN} --format int4")), "experts"), ["int4-g32"]);
}

#[test]
fn the_last_matching_rule_wins() {
    let scratch = Scratch::with("k3-nano");
    scratch.write(
        "recipe.toml",
        "[[rule]]\nrole = 'Experts'\nformat = 'int4-g64'\n[[rule]]\nlayers = [-1]\nformat = 'source'\n",
    );
    assert_eq!(formats_of(&scratch.json(PLAN), "experts"), ["int4-g64", "int4-g64", "int4-g64", "bf16"]);
}

#[test]
fn a_recipe_saved_on_windows_gives_the_same_plan() {
    let scratch = Scratch::with("k3-nano");
    scratch.write("recipe.toml", "size = 4000000\nformat = 'mxfp4'\n");
    let clean = scratch.json(PLAN);
    scratch.write("recipe.toml", "\u{feff}\r\nFormat = 'MXFP4'\r\n\r\nsize = '4 MB'\r\n");
    assert_eq!(scratch.json(PLAN), clean);
}

#[test]
fn mistakes_are_errors_that_name_them() {
    let scratch = Scratch::with("k3-nano");
    let rule = |keys: &str| format!("[[rule]]\nformat = 'int8'\n{keys}");
    let cases = [
        ("formats = 'mxfp4'".to_owned(), "formats"),
        ("windows = 'many'".to_owned(), "windows"),
        ("uniform = true\nsize = 5".to_owned(), "--uniform"),
        (rule("tensor = 'x'"), "tensor"),
        (rule("tensors = '*.self_atn.*'"), "matches nothing"),
        (rule("layers = [9]"), "layer 9"),
        (rule("tensors = '*.q_proj'"), "k_proj"),
        (rule("role = 'router'"), "names it"),
        (rule("tensors = '*.gate'"), "routers unquantized"),
    ];
    for (recipe, word) in cases {
        scratch.write("recipe.toml", recipe);
        scratch.refuses(PLAN, &[word]);
    }
}

#[test]
fn every_stock_recipe_runs() {
    let scratch = Scratch::with("k3-nano");
    for (name, _) in latentq_calibration::RECIPES {
        assert_eq!(
            scratch.json(&format!("quantize model -o {name} --recipe {name} --windows 2 --length 64"))["written"],
            true
        );
    }
}

#[test]
fn an_unknown_family_is_rounded_where_a_recipe_names_tensors() {
    let scratch = Scratch::with("llama");
    scratch.json("quantize model -o known --method nearest --uniform");
    scratch.edit_json("model/config.json", |config| config["model_type"] = "mystery".into());
    scratch.write("recipe.toml", "[[rule]]\ntensors = '*.mlp.*'\nformat = 'nvfp4'\n");
    scratch.json("quantize model -o unknown --method nearest --recipe recipe.toml");
    assert_eq!(scratch.tensors("unknown"), scratch.tensors("known"));
    assert_eq!(scratch.json("validate unknown")["ok"], true);
}
