//! Token ids against Python's tokenizers and tiktoken.

use latentq_text::Tokenizer;
use proptest::prelude::*;
use serde_json::json;

use crate::support::{EXPECTED, STYLES, assert_fails, folder_with, open, samples, seeded};

const RANKS: &str = include_str!("../fixtures/kimi/tiktoken.model");

fn open_with(files: &[(&str, &str)]) -> anyhow::Result<Tokenizer> {
    Tokenizer::open(folder_with(files).path())
}

#[test]
fn ids_and_decoded_text_equal_the_reference() {
    for style in STYLES {
        let tokenizer = open(style);
        for (index, text) in samples().into_iter().enumerate() {
            let ids = tokenizer.encode(text).unwrap();
            let found = json!({"ids": ids, "decoded": tokenizer.decode(&ids).unwrap()});
            assert_eq!(found, EXPECTED["encoded"][style][index], "{style}: {text:?}");
        }
    }
}

#[test]
fn streamed_text_is_the_decoded_text_and_never_half_a_character() {
    let text = "Say: naïve 鯨 🦀 done";
    for tokenizer in ["qwen", "kimi"].map(open) {
        let ids = tokenizer.encode(text).unwrap();
        let mut stream = tokenizer.text_stream(&ids[..1]);
        let rest: String = ids[1..].iter().map(|&id| stream.push(id).unwrap()).collect();
        assert_eq!(tokenizer.decode(&ids[..1]).unwrap() + &rest, text);
    }
}

#[test]
fn ids_beyond_the_vocabulary_decode_to_nothing() {
    for style in STYLES {
        assert_eq!(open(style).decode(&[50_000, u32::MAX]).unwrap(), "");
    }
}

#[test]
fn damaged_files_are_named() {
    assert_fails(open_with(&[]), &["neither tokenizer.json nor tiktoken.model"]);
    assert_fails(open_with(&[("tokenizer.json", "{")]), &["tokenizer.json", "copy it again"]);
    assert_fails(open_with(&[("tiktoken.model", "IQ== 0\n!! 1")]), &["tiktoken.model", "line 2"]);
    assert_fails(open_with(&[("tiktoken.model", "IQ== 0\nIg== 2")]), &["2 stands where 1 should"]);
    assert_fails(open_with(&[("tiktoken.model", "IQ== 0")]), &["byte 0x00"]);
    let with_config = |config| open_with(&[("tiktoken.model", RANKS), ("tokenizer_config.json", config)]);
    assert_fails(with_config("[]"), &["tokenizer_config.json", "not a JSON object"]);
    assert_fails(with_config(r#"{"added_tokens_decoder": {"x": {}}}"#), &["added_tokens_decoder.x"]);
    assert_fails(with_config(r#"{"added_tokens_decoder": {"5": {"content": "[BOS]"}}}"#), &["[BOS] the id 5"]);
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn a_changed_ranks_file_is_refused_or_still_round_trips(
        line in 0..700usize,
        token in "[A-Za-z0-9+/]{4}|[ -~]{0,6}",
        text in "\\PC{0,40}",
    ) {
        let mut lines: Vec<String> = RANKS.lines().map(String::from).collect();
        lines[line] = format!("{token} {line}");
        match open_with(&[("tiktoken.model", &lines.join("\r\n"))]) {
            Ok(tokenizer) => prop_assert_eq!(tokenizer.decode(&tokenizer.encode(&text).unwrap()).unwrap(), text),
            Err(error) => {
                let cause = error.root_cause().to_string();
                let faults = ["is not `BASE64 RANK`", "has no rank", "listed twice"];
                prop_assert!(faults.iter().any(|fault| cause.contains(fault)), "{cause}");
            }
        }
    }
}
