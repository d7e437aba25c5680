//! Fixtures and scratch files.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::Result;
use latentq_text::{Source, Tokenizer, Windows};
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;
use tempfile::TempDir;

pub static EXPECTED: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../fixtures/expected.json")).unwrap());

pub static QWEN: LazyLock<Tokenizer> = LazyLock::new(|| open("qwen"));

pub const STYLES: [&str; 3] = ["qwen", "llama", "kimi"];

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn open(style: &str) -> Tokenizer {
    Tokenizer::open(&fixture(style)).unwrap()
}

pub fn samples() -> Vec<&'static str> {
    EXPECTED["samples"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect()
}

pub fn folder_with(files: &[(&str, impl AsRef<[u8]>)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, contents) in files {
        std::fs::write(folder.path().join(name), contents).unwrap();
    }
    folder
}

/// Every token that a file gives, as windows of one.
pub fn tokens_at(tokenizer: &Tokenizer, path: PathBuf) -> Result<Vec<u32>> {
    Ok(Windows::read(tokenizer, &[Source::File(path)], usize::MAX, 1, 0)?.tokens)
}

pub fn tokens_of(tokenizer: &Tokenizer, name: &str, contents: impl AsRef<[u8]>) -> Result<Vec<u32>> {
    tokens_at(tokenizer, folder_with(&[(name, contents)]).path().join(name))
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T>, parts: &[&str]) {
    let message = format!("{:#}", result.unwrap_err());
    assert!(parts.iter().all(|part| message.contains(part)), "expected {parts:?} in: {message}");
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}
