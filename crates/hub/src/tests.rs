//! Downloads from a mock Hub into scratch caches. Variables are passed in, so tests never change the environment.

mod mock_hub;

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;

use anyhow::Result;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use crate::model_id::ModelId;
use crate::settings::Settings;
use crate::{Download, Outline, outline, resolve, snapshot};
use mock_hub::MockHub;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const OFFLINE: (&str, &str) = ("HF_HUB_OFFLINE", "1");
const SMALL_MODEL: [(&str, &str); 2] = [("config.json", "{}"), ("model.safetensors", "abc")];
/// The SHA-256 of `abc`, from FIPS 180-4's examples.
const WEIGHTS_ETAG: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
const INDEX: (&str, &str) =
    ("model.safetensors.index.json", r#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}"#);
const SHARDED_MODEL: [(&str, &str); 4] =
    [("config.json", "{}"), INDEX, ("one.safetensors", "1"), ("two.safetensors", "2")];

struct Scene {
    hub: MockHub,
    home: TempDir,
    progress: Mutex<Vec<Download>>,
}

impl Scene {
    fn new(files: &[(&str, &str)]) -> Self {
        Self { hub: MockHub::start(COMMIT, files), home: TempDir::new().unwrap(), progress: Mutex::default() }
    }

    fn settings(&self, variables: &[(&str, &str)]) -> Result<Settings> {
        let defaults = [("HF_ENDPOINT", self.hub.endpoint.as_str()), ("HF_HOME", self.home.path().to_str().unwrap())];
        Settings::from_variables(|name| {
            variables.iter().chain(&defaults).find(|set| set.0 == name).map(|set| set.1.into())
        })
    }

    fn fetch(&self, model: &str, variables: &[(&str, &str)]) -> Result<PathBuf> {
        let on_progress = |download| self.progress.lock().unwrap().push(download);
        snapshot::fetch(&ModelId::parse(model)?, &self.settings(variables)?, &on_progress)
    }

    fn outline(&self, variables: &[(&str, &str)]) -> Result<Outline> {
        outline::fetch(&ModelId::parse("owner/model")?, &self.settings(variables)?, crate::selection::configs)
    }

    fn repository(&self) -> PathBuf {
        self.home.path().join("hub/models--owner--model")
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.hub.state().requests)
    }
}

fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    names.into_iter().map(|name| name.into_string().unwrap()).collect()
}

#[track_caller]
fn assert_fails(result: Result<PathBuf>, expected: &str) -> String {
    let message = format!("{:#}", result.unwrap_err());
    assert!(message.contains(expected), "{message}");
    message
}

#[test]
fn the_cache_has_the_layout_that_python_reads() {
    let scene = Scene::new(&SMALL_MODEL);
    let snapshot = scene.fetch("owner/model", &[]).unwrap();
    assert_eq!(snapshot, scene.repository().join("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(scene.repository().join("refs/main")).unwrap(), COMMIT);
    assert_eq!(fs::read_to_string(snapshot.join("model.safetensors")).unwrap(), "abc");
    #[cfg(unix)]
    assert_eq!(snapshot.join("model.safetensors").read_link().unwrap(), Path::new("../../blobs").join(WEIGHTS_ETAG));
    let last = scene.progress.lock().unwrap().pop();
    assert_eq!(last, Some(Download { file: "model.safetensors".into(), done: 3, total: 3 }));
}

#[test]
fn only_indexed_weights_and_side_files_are_taken() {
    let wanted = ["LICENSE", "chat_template.jinja", "modeling.py", "tiktoken.model"];
    let unwanted = [
        "../escape.json",
        ".gitattributes",
        "extra.safetensors",
        "model.gguf",
        "model.onnx",
        "onnx/config.json",
        "original/model.safetensors",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "training_args.pt",
    ];
    let others = wanted.iter().chain(&unwanted).map(|name| (*name, *name));
    let scene = Scene::new(&others.chain(SHARDED_MODEL).collect::<Vec<_>>());
    let mut expected = [wanted, SHARDED_MODEL.map(|(name, _)| name)].concat();
    expected.sort_unstable();
    assert_eq!(names_in(&scene.fetch("owner/model", &[]).unwrap()), expected);
}

#[test]
fn a_second_copy_of_unsharded_weights_is_left() {
    let scene = Scene::new(&[SMALL_MODEL[0], SMALL_MODEL[1], ("consolidated.safetensors", "copy")]);
    assert_eq!(names_in(&scene.fetch("owner/model", &[]).unwrap()), ["config.json", "model.safetensors"]);
}

#[test]
fn repositories_without_their_weights_are_refused() {
    let pickled = Scene::new(&[("config.json", "{}"), ("pytorch_model.bin", "")]);
    assert_fails(pickled.fetch("owner/model", &[]), "no top-level safetensors");
    assert_fails(Scene::new(&SHARDED_MODEL[..3]).fetch("owner/model", &[]), "names two.safetensors");
}

#[test]
fn cached_files_are_not_downloaded_again() {
    let scene = Scene::new(&SMALL_MODEL);
    let first = scene.fetch("owner/model", &[]).unwrap();
    scene.take_requests();
    assert_eq!(scene.fetch("owner/model", &[]).unwrap(), first);
    assert_eq!(scene.take_requests(), ["GET /api/models/owner/model/revision/main"]);

    scene.hub.state().commit = COMMIT.replace('0', "f");
    assert_ne!(scene.fetch("owner/model", &[]).unwrap(), first);
    assert!(scene.take_requests()[1..].iter().all(|request| request.starts_with("HEAD")));
}

#[test]
fn a_deleted_blob_is_replaced() {
    let scene = Scene::new(&SMALL_MODEL);
    scene.fetch("owner/model", &[]).unwrap();
    fs::remove_file(scene.repository().join("blobs").join(WEIGHTS_ETAG)).unwrap();
    assert_eq!(fs::read(scene.fetch("owner/model", &[]).unwrap().join("model.safetensors")).unwrap(), b"abc");
}

#[test]
fn a_broken_transfer_resumes_or_starts_over() {
    for ignore_ranges in [false, true] {
        let scene = Scene::new(&[("model.safetensors", "0123456789")]);
        scene.hub.state().cut_once = true;
        scene.hub.state().ignore_ranges = ignore_ranges;
        assert_eq!(
            fs::read(scene.fetch("owner/model", &[]).unwrap().join("model.safetensors")).unwrap(),
            b"0123456789"
        );
        assert_eq!(scene.take_requests().last().unwrap(), "GET /storage/model.safetensors from 5");
    }
}

#[test]
fn a_download_that_the_disk_cannot_hold_never_starts() {
    let scene = Scene::new(&SMALL_MODEL);
    scene.hub.state().claimed_size = Some(1 << 60);
    assert_fails(scene.fetch("owner/model", &[]), "GB are free");
    assert_eq!(scene.hub.state().weight_bytes_sent, 0);
}

#[test]
fn a_revision_is_asked_for_by_name_and_remembered_for_offline_use() {
    let scene = Scene::new(&SMALL_MODEL);
    let snapshot = scene.fetch("owner/model@refs/pr/7", &[]).unwrap();
    assert_eq!(scene.take_requests()[0], "GET /api/models/owner/model/revision/refs%2Fpr%2F7");
    for revision in ["refs/pr/7", COMMIT] {
        assert_eq!(scene.fetch(&format!("owner/model@{revision}"), &[OFFLINE]).unwrap(), snapshot);
    }
    assert_fails(scene.fetch("owner/model", &[OFFLINE]), "HF_HUB_OFFLINE");
}

#[test]
fn an_outline_has_headers_and_no_weights() {
    const HEADER: &str = "\x02\0\0\0\0\0\0\0{}";
    let weights = HEADER.to_owned() + &"w".repeat(1000);
    for ignore_ranges in [false, true] {
        let shards = [("one.safetensors", weights.as_str()), ("two.safetensors", "cut")];
        let scene = Scene::new(&[SMALL_MODEL[0], INDEX, shards[0], shards[1], ("tokenizer.json", "{}")]);
        scene.hub.state().ignore_ranges = ignore_ranges;
        let outline = scene.outline(&[]).unwrap();
        assert_eq!(names_in(outline.path()), ["config.json", INDEX.0, shards[0].0, shards[1].0]);
        assert_eq!(fs::read_to_string(outline.path().join(shards[0].0)).unwrap(), weights.replace('w', "\0"));
        assert!(ignore_ranges || scene.hub.state().weight_bytes_sent == 8 + HEADER.len() + 3);
        assert!(!scene.repository().exists() && scene.outline(&[OFFLINE]).is_err());

        let snapshot = scene.fetch("owner/model", &[]).unwrap();
        assert!([&[][..], &[OFFLINE]].iter().all(|variables| scene.outline(variables).unwrap().path() == snapshot));
    }
}

#[test]
fn corrupt_weights_never_enter_the_cache() {
    let scene = Scene::new(&SMALL_MODEL[1..]);
    scene.hub.state().corrupt_weights = true;
    assert_fails(scene.fetch("owner/model", &[]), "checksum");
    assert!(names_in(&scene.repository().join("blobs")).is_empty());
}

#[test]
fn simultaneous_runs_download_each_file_once() {
    let scene = Scene::new(&SMALL_MODEL);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| scene.fetch("owner/model", &[]).unwrap());
        }
    });
    assert_eq!(scene.take_requests().iter().filter(|request| request.starts_with("GET /storage")).count(), 1);
}

#[test]
fn offline_uses_a_complete_cache_and_makes_no_request() {
    let scene = Scene::new(&SHARDED_MODEL);
    assert_fails(scene.fetch("owner/model", &[OFFLINE]), "unset HF_HUB_OFFLINE");
    let snapshot = scene.fetch("owner/model@refs/pr/1", &[]).unwrap();
    assert_eq!(scene.take_requests()[0], "GET /api/models/owner/model/revision/refs%2Fpr%2F1");

    assert_eq!(scene.fetch("owner/model@refs/pr/1", &[OFFLINE]).unwrap(), snapshot);
    assert_eq!(scene.fetch(&format!("owner/model@{COMMIT}"), &[OFFLINE]).unwrap(), snapshot);
    fs::remove_file(snapshot.join("two.safetensors")).unwrap();
    assert_fails(scene.fetch("owner/model@refs/pr/1", &[OFFLINE]), "two.safetensors");
    assert!(scene.take_requests().is_empty());
}

#[test]
fn the_cache_stands_in_for_a_hub_that_is_down() {
    let scene = Scene::new(&SMALL_MODEL);
    let snapshot = scene.fetch("owner/model", &[]).unwrap();
    scene.hub.state().failure = Some(503);
    assert_eq!(scene.fetch("owner/model", &[]).unwrap(), snapshot);
    assert_fails(scene.fetch("owner/model@v2", &[]), "check the network");
}

#[test]
fn the_token_is_sent_and_never_shown() {
    let scene = Scene::new(&SMALL_MODEL);
    scene.hub.state().required_token = Some("right-secret".into());
    for token in ["", "wrong-secret", "broken\nsecret"] {
        assert!(!assert_fails(scene.fetch("owner/model", &[("HF_TOKEN", token)]), "HF_TOKEN").contains("secret"));
    }
    scene.fetch("owner/model", &[("HF_TOKEN", "right-secret")]).unwrap();
    fs::write(scene.home.path().join("token"), "right-secret\n").unwrap();
    scene.fetch("owner/model", &[]).unwrap();
}

#[test]
fn hub_cache_overrides_home() {
    let (scene, cache) = (Scene::new(&SMALL_MODEL), TempDir::new().unwrap());
    let snapshot = scene.fetch("owner/model", &[("HF_HUB_CACHE", cache.path().to_str().unwrap())]).unwrap();
    assert!(snapshot.starts_with(cache.path().join("models--owner--model")));
}

#[test]
fn a_folder_is_returned_as_it_is() {
    assert_eq!(resolve("src", &|_| ()).unwrap(), Path::new("src"));
}

#[test]
fn paths_are_refused_without_a_request() {
    let scene = Scene::new(&SMALL_MODEL);
    assert_fails(scene.fetch("Cargo.toml", &[]), "is a file");
    for path in
        ["", "model", "./model", "../missing", "/no/model", "~/model", "a/b/c", "a/b/", "a/b@", "a/b@..", r"C:\m"]
    {
        assert_fails(scene.fetch(path, &[]), "not a Hub id");
    }
    for path in ["src/missing", "missing/model.safetensors"] {
        assert_fails(scene.fetch(path, &[]), "check the path");
    }
    assert!(scene.take_requests().is_empty());
    assert_fails(scene.fetch("src/missing@main", &[]), "the Hub answered 404");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn an_accepted_id_stays_inside_the_cache(model in "[a.é]{0,3}/[b./]{0,3}(@[c./+@]{0,5})?") {
        if let Ok(id) = ModelId::parse(&model) {
            let path = Path::new(&id.repository).join(&id.revision);
            prop_assert!(path.components().all(|part| matches!(part, Component::Normal(_))));
            prop_assert_eq!(id.to_string(), model);
        }
    }
}
