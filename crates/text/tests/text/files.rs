//! The tokens that each form of file gives.

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::{EXPECTED, QWEN, STYLES, assert_fails, fixture, open, samples, seeded, tokens_at, tokens_of};

fn jsonl(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

fn samples_as_jsonl() -> String {
    jsonl(samples().iter().map(|text| json!({"id": 1, "text": text})))
}

fn unix(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

#[test]
fn a_long_file_gives_the_tokens_of_the_whole_text() {
    let mixed = samples().join("\n").repeat(200);
    let special_tokens_with_spaces = "<|end of turn|>".repeat(9_000);
    let no_word_ends = "灯塔".repeat(20_000);
    for tokenizer in STYLES.map(open) {
        for text in [&mixed, &special_tokens_with_spaces, &no_word_ends] {
            assert!(tokens_of(&tokenizer, "a.txt", text).unwrap() == tokenizer.encode(&unix(text)).unwrap());
        }
    }
}

#[test]
fn windows_line_ends_and_a_bom_change_nothing() {
    // An odd number of bytes, so that reads end at every place in it: inside the character and inside the CRLF.
    let clean = "a 灯\n".repeat(40_000);
    let expected = QWEN.encode(&clean).unwrap();
    for line_end in ["\r\n", "\r"] {
        assert!(tokens_of(&QWEN, "a.txt", format!("\u{feff}{}", clean.replace('\n', line_end))).unwrap() == expected);
    }
}

#[test]
fn text_records_are_separated_by_a_blank_line() {
    let records = jsonl([json!({"text": "one"}), json!({"text": ""}), json!({"text": null}), json!({"text": "two\n"})]);
    assert_eq!(QWEN.decode(&tokens_of(&QWEN, "a.jsonl", records).unwrap()).unwrap(), "one\n\ntwo\n\n");
}

#[test]
fn untidy_jsonl_equals_clean_jsonl() {
    let clean = samples_as_jsonl().repeat(100);
    let untidy = format!("\u{feff}\r\n{}", clean.trim_end().replace('\n', "\r\n \t\r\n"));
    assert!(tokens_of(&QWEN, "A.JSONL", untidy).unwrap() == tokens_of(&QWEN, "a.jsonl", clean).unwrap());
}

#[test]
fn parquet_equals_jsonl() {
    let expected = tokens_of(&QWEN, "a.jsonl", samples_as_jsonl()).unwrap();
    for name in ["text-snappy.parquet", "text-zstd.parquet"] {
        assert_eq!(tokens_of(&QWEN, "a.Parquet", std::fs::read(fixture(name)).unwrap()).unwrap(), expected);
    }
}

#[test]
fn conversations_go_through_the_template() {
    let chats = EXPECTED["chats"].as_array().unwrap();
    let encode = |chat: &Value| QWEN.encode(chat["rendered"].as_str().unwrap()).unwrap();
    let expected: Vec<u32> = chats.iter().flat_map(encode).collect();
    assert_eq!(tokens_of(&QWEN, "a.jsonl", jsonl(chats.clone())).unwrap(), expected);
    assert_eq!(tokens_at(&QWEN, fixture("chat.parquet")).unwrap(), expected);

    let turn = |from, index: usize| json!({"from": from, "value": chats[0]["messages"][index]["content"]});
    let share_gpt = json!({"conversations": [turn("human", 0), turn("gpt", 1)], "tools": "[]"});
    assert_eq!(tokens_of(&QWEN, "a.jsonl", jsonl([share_gpt])).unwrap(), encode(&chats[0]));
}

#[test]
fn other_encodings_are_named() {
    for name in ["a.txt", "a.jsonl"] {
        for utf16 in [b"\xff\xfeh\0", b"\xfe\xff\0h", b"h\0i\0", b"\0h\0i"] {
            assert_fails(tokens_of(&QWEN, name, utf16), &[name, "UTF-16", "save it as UTF-8"]);
        }
        let latin1 = ["\r\n".repeat(40_000).as_bytes(), b"caf\xe9 au lait"].concat();
        assert_fails(tokens_of(&QWEN, name, latin1), &[name, "line 40001", "not valid UTF-8"]);
        assert_fails(tokens_of(&QWEN, name, &"灯".as_bytes()[..2]), &["line 1", "not valid UTF-8"]);
    }
}

#[test]
fn a_bad_record_is_named_by_its_line() {
    for (line, cause) in [
        (r#"{"text": "cut"#, "not JSON"),
        (r#"["text"]"#, "one object"),
        (r#"{"body": "words"}"#, r#"["body"]"#),
        (r#"{"text": 1}"#, "must be a string"),
        (r#"{"messages": 1}"#, "must be a list"),
        (r#"{"messages": [{"role": "user"}]}"#, "message 1 needs"),
        (r#"{"messages": [{"role": "narrator", "content": ""}]}"#, "unknown role narrator"),
    ] {
        assert_fails(
            tokens_of(&QWEN, "a.jsonl", format!("{{\"text\": \"fine\"}}\n\n{line}")),
            &["a.jsonl", "line 3", cause],
        );
    }
}

#[test]
fn unusable_files_are_named() {
    assert_fails(tokens_at(&QWEN, fixture("missing.txt")), &["missing.txt"]);
    assert_fails(tokens_at(&QWEN, fixture("qwen")), &["is a folder"]);
    assert_fails(tokens_at(&QWEN, fixture("other-column.parquet")), &["other-column.parquet", r#"["body"]"#]);
    assert_fails(tokens_at(&QWEN, fixture("text-gzip.parquet")), &["text-gzip.parquet", "snappy, zstd"]);
    assert_fails(tokens_of(&QWEN, "a.parquet", "words"), &["not readable as Parquet"]);
    assert_fails(tokens_of(&QWEN, "a.jsonl.gz", "words"), &["unpack"]);
    assert_fails(tokens_of(&QWEN, "a.txt", ""), &["a.txt", "0 tokens"]);
}

fn any_record() -> impl Strategy<Value = Value> {
    let key = "text|messages|conversations|tools|role|content|from|value|tool_calls";
    let leaf = prop_oneof![Just(Value::Null), Just(json!(1)), "user|gpt|\\[\\]|".prop_map(Value::from)];
    leaf.prop_recursive(3, 24, 4, move |inner| {
        let list = prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from);
        prop_oneof![list, prop::collection::vec((key, inner), 0..4).prop_map(Value::from_iter)]
    })
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn cuts_never_change_the_tokens(
        style in prop::sample::select(&STYLES[..]),
        phrase in "(The|'s|a|1|e\u{301}|灯|，|\\.|,| | |\r|\n|\t|🙂|<\\|end of turn\\|>){30,60}",
    ) {
        let (tokenizer, text) = (open(style), phrase.repeat(100_000 / phrase.len()));
        prop_assert!(tokens_of(&tokenizer, "a.txt", &text).unwrap() == tokenizer.encode(&unix(&text)).unwrap());
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn any_record_is_read_or_named_by_its_line(record in any_record()) {
        let first = QWEN.encode("fine\n\n").unwrap();
        match tokens_of(&QWEN, "a.jsonl", jsonl([json!({"text": "fine"}), record])) {
            Ok(tokens) => prop_assert!(tokens.starts_with(&first)),
            refused => assert_fails(refused, &["a.jsonl", "line 2"]),
        }
    }

    #[test]
    fn damaged_parquet_is_read_or_named(place in any::<prop::sample::Index>(), byte: u8) {
        let mut bytes = include_bytes!("../fixtures/chat.parquet").to_vec();
        *place.get_mut(&mut bytes) = byte;
        match tokens_of(&QWEN, "a.parquet", bytes) {
            Ok(tokens) => prop_assert!(!tokens.is_empty()),
            refused => assert_fails(refused, &["a.parquet"]),
        }
    }
}
