//! Models that are named by a Hub id, on a Hub of our own.

#[path = "../../crates/hub/src/tests/mock_hub.rs"]
mod mock_hub;

use serde_json::Value;

use self::mock_hub::MockHub;
use crate::support::Scratch;

#[test]
fn weights_are_downloaded_only_for_a_request_that_needs_them_and_can_be_met() {
    let (scratch, hub) = (Scratch::with("k3-nano"), MockHub::start("c0ffee", &[]));
    hub.state()
        .files
        .extend(scratch.list("model").into_iter().map(|name| (name.clone(), scratch.read(&format!("model/{name}")))));
    let run = |options: &str| {
        let mut command = scratch.command(&format!("quantize owner/model --method nearest --json {options}"));
        let output = command
            .env_remove("HF_HUB_OFFLINE")
            .env_remove("HF_HUB_CACHE")
            .env("HF_ENDPOINT", &hub.endpoint)
            .output()
            .unwrap();
        let sent = std::mem::take(&mut hub.state().weight_bytes_sent);
        (serde_json::from_slice::<Value>(&output.stdout).ok(), String::from_utf8(output.stderr).unwrap(), sent)
    };
    let size = scratch.read("model/model.safetensors").len();

    let (result, message, sent) = run("-o out --size 1000");
    assert!(result.is_none() && message.contains("too few") && message.contains("not downloaded"), "{message}");
    assert!(sent < size / 10);

    let (planned, _, sent) = run("--dry-run");
    assert!(sent < size / 10);

    let (written, _, sent) = run("-o out");
    assert!(sent >= size);
    assert_eq!(planned.unwrap()["bytes"], written.unwrap()["bytes"]);
    assert_eq!(run("-o again").2, 0);
}
