//! The published schemas are those of the code. `LATENTQ_UPDATE_SCHEMAS=1` writes them anew.

use latentq::Sensitivity;
use latentq_checkpoint::manifest::Manifest;
use latentq_report::{Policy, Report};
use schemars::schema_for;

use crate::support::root;

#[test]
fn the_schemas_are_current() {
    for (name, schema) in [
        ("manifest", schema_for!(Manifest)),
        ("sensitivity", schema_for!(Sensitivity)),
        ("report", schema_for!(Report)),
        ("policy", schema_for!(Policy)),
    ] {
        let (path, text) = (root().join(format!("formats/{name}.schema.json")), format!("{:#}\n", schema.as_value()));
        if std::env::var_os("LATENTQ_UPDATE_SCHEMAS").is_some() {
            std::fs::write(&path, &text).unwrap();
        }
        assert_eq!(std::fs::read_to_string(&path).unwrap(), text, "{name}");
    }
}
