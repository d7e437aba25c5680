//! Checks that the built-in text is complete, well formed, large enough and free of repetition.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use latentq_calibration::{CORPUS, Document, EVALUATION, Form};
use serde_json::Value;

const DOMAINS: [&str; 5] = ["prose", "code", "maths", "chat", "multilingual"];

/// The length in bytes from which a passage may occur only once: about a dozen English words.
const PASSAGE: usize = 80;

fn documents() -> impl Iterator<Item = &'static Document> {
    CORPUS.iter().chain(EVALUATION)
}

fn files_under(path: &Path) -> BTreeSet<PathBuf> {
    if path.is_dir() {
        fs::read_dir(path).unwrap().flat_map(|entry| files_under(&entry.unwrap().path())).collect()
    } else {
        BTreeSet::from([path.to_owned()])
    }
}

/// The conversations of a chat document, each with its `name:line` for failure messages.
fn conversations(doc: &Document) -> impl Iterator<Item = (String, Value)> {
    doc.text.lines().zip(1..).map(|(line, number)| {
        let place = format!("{}:{number}", doc.name);
        let conversation = serde_json::from_str(line).unwrap_or_else(|error| panic!("{place}: {error}"));
        (place, conversation)
    })
}

/// The elements of an optional JSON array.
fn items(value: &Value) -> &[Value] {
    if value.is_null() { &[] } else { value.as_array().expect("an array") }
}

/// The text without the JSON around chat messages, and with each run of whitespace as one space.
fn wording(doc: &Document) -> String {
    let mut text = String::new();
    match doc.form {
        Form::Plain => text += doc.text,
        Form::Chat => {
            for (_, conversation) in conversations(doc) {
                text.extend(
                    items(&conversation["messages"]).iter().flat_map(|m| [m["content"].as_str().unwrap(), " "]),
                );
            }
        }
    }
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn names_are_unique() {
    let mut names = BTreeSet::new();
    for doc in documents() {
        assert!(names.insert(doc.name), "{} is listed twice", doc.name);
    }
}

#[test]
fn every_file_on_disk_is_listed() {
    for (folder, set) in [("corpus", CORPUS), ("evaluation", EVALUATION)] {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
        let mut unlisted = files_under(&root);
        for doc in set {
            assert!(DOMAINS.contains(&doc.domain), "{} has the unknown domain {}", doc.name, doc.domain);
            let extension = if doc.form == Form::Chat { "jsonl" } else { "txt" };
            let path = root.join(doc.domain).join(doc.name).with_extension(extension);
            assert!(unlisted.remove(&path), "{} is not under {folder}", doc.name);
        }
        assert!(unlisted.is_empty(), "not listed in lib.rs: {unlisted:?}");
    }
}

/// Many chat templates reject turns that are out of order, and some reject two tool calls in one message.
#[test]
fn chat_lines_are_well_formed_conversations() {
    for (place, conversation) in documents().filter(|doc| doc.form == Form::Chat).flat_map(conversations) {
        let mut previous = "start";
        for message in items(&conversation["messages"]) {
            let content = message["content"].as_str().unwrap_or_else(|| panic!("{place}: content is not a string"));
            let turn = match (message["role"].as_str(), items(&message["tool_calls"])) {
                (Some(role), []) if !content.is_empty() => role,
                (Some("assistant"), [call]) => {
                    let function = &call["function"];
                    let declared = |tool: &Value| tool["function"]["name"] == function["name"];
                    assert!(items(&conversation["tools"]).iter().any(declared), "{place}: undeclared tool in {call}");
                    assert!(call["type"] == "function" && function["arguments"].is_object(), "{place}: {call}");
                    "call"
                }
                _ => panic!("{place}: malformed message {message}"),
            };
            let in_order = matches!(
                (previous, turn),
                ("start", "system")
                    | ("start" | "system" | "assistant", "user")
                    | ("user" | "tool", "assistant" | "call")
                    | ("call", "tool")
            );
            assert!(in_order, "{place}: {turn} follows {previous}");
            previous = turn;
        }
        assert_eq!(previous, "assistant", "{place} does not end with an answer");
    }
}

#[test]
fn no_long_passage_occurs_twice() {
    let texts: Vec<_> = documents().map(|doc| (doc.name, wording(doc))).collect();
    let mut seen = HashMap::new();
    for (name, text) in &texts {
        for passage in text.as_bytes().windows(PASSAGE) {
            if let Some(first) = seen.insert(passage, name) {
                panic!("{name} repeats {first}: {:?}", String::from_utf8_lossy(passage));
            }
        }
    }
}

#[test]
fn both_sets_are_large_enough() {
    for (label, set, in_total, per_domain) in
        [("CORPUS", CORPUS, 290_000, 35_000), ("EVALUATION", EVALUATION, 40_000, 7_000)]
    {
        let sizes = DOMAINS.map(|domain| set.iter().filter(|doc| doc.domain == domain).map(|doc| doc.text.len()).sum());
        assert!(sizes.iter().all(|&bytes| bytes >= per_domain), "{label}: {DOMAINS:?} have {sizes:?} bytes");
        assert!(sizes.iter().sum::<usize>() >= in_total, "{label}: {sizes:?} is under {in_total} bytes in total");
    }
}
