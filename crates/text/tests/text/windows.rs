//! Which windows are taken, and in what order.

use std::collections::BTreeSet;

use anyhow::Result;
use latentq_calibration::{CORPUS, Document, EVALUATION, Form};
use latentq_text::{Origin, Source, Windows};

use crate::support::{QWEN, assert_fails, folder_with, open};

/// Text with one token for each byte, in which no two windows are alike: this tokenizer never merges digits.
fn digits(count: usize) -> String {
    (0..count / 5).map(|number| format!("{number:05}")).collect()
}

fn read(files: &[(&str, impl AsRef<[u8]>)], count: usize, length: usize, seed: u64) -> Result<Windows> {
    let folder = folder_with(files);
    let sources: Vec<_> = files.iter().map(|(name, _)| Source::File(folder.path().join(name))).collect();
    Windows::read(&QWEN, &sources, count, length, seed)
}

fn built_in(documents: &[(&'static str, &'static str, usize)]) -> [Source; 1] {
    let document = |&(name, domain, size)| Document { name, domain, form: Form::Plain, text: digits(size).leak() };
    [Source::BuiltIn(documents.iter().map(document).collect::<Vec<_>>().leak())]
}

fn domains(windows: &Windows) -> String {
    windows.origins.iter().map(|origin| origin.domain.as_str()).collect::<Vec<_>>().join(" ")
}

#[test]
fn seed_zero_gives_consecutive_windows_from_the_start() {
    let windows = read(&[("notes.txt", digits(1000))], 3, 10, 0).unwrap();
    assert_eq!(QWEN.decode(&windows.tokens).unwrap(), digits(30));
    assert_eq!(windows.origins, vec![Origin { text: "notes.txt".into(), domain: "notes".into() }; 3]);
}

#[test]
fn other_seeds_draw_other_windows_of_the_same_grid() {
    let draw = |count, seed| read(&[("a.txt", digits(1000))], count, 10, seed).unwrap().tokens;
    let subset = |count, seed| draw(count, seed).chunks(10).map(Vec::from).collect::<BTreeSet<_>>();
    let subsets: BTreeSet<_> = (0..5).map(|seed| subset(8, seed)).collect();
    assert_eq!(subsets.len(), 5);
    assert!(subsets.iter().all(|drawn| drawn.len() == 8 && drawn.is_subset(&subset(100, 0))));
    assert_eq!(draw(8, 7), draw(8, 7));
}

#[test]
fn short_text_gives_what_there_is() {
    let files = [("a.txt", digits(25))];
    assert_eq!(read(&files, 100, 10, 0).unwrap().count(), 2);
    assert_fails(read(&files, 1, 26, 0), &["a.txt", "25 tokens", "window of 26"]);
    assert_fails(read(&files, usize::MAX, usize::MAX, 1), &["25 tokens"]);
    assert_fails(read(&files, 0, 10, 0), &["at least 1"]);
    assert_fails(read(&files, 1, 0, 0), &["at least 1"]);
}

#[test]
fn the_rest_of_a_large_file_is_never_read() {
    for (name, line) in [("a.txt", "Some words.\n"), ("a.jsonl", "{\"text\": \"Some words.\"}\n")] {
        let broken_at_the_end = [line.repeat(20_000).as_bytes(), b"\xff"].concat();
        for seed in [0, 1] {
            assert_eq!(read(&[(name, &broken_at_the_end)], 8, 64, seed).unwrap().count(), 8);
        }
    }
}

#[test]
fn sources_take_turns_until_they_run_out() {
    let files = [("a.txt", digits(1000)), ("b.txt", digits(20)), ("c.txt", digits(1000))];
    assert_eq!(domains(&read(&files, 10, 10, 0).unwrap()), "a b c a b c a c a c");

    let files = [("short.txt", digits(1000)), ("long.txt", "Some words. ".repeat(100_000))];
    assert_eq!(read(&files, 200, 1000, 0).unwrap().count(), 200);
}

#[test]
fn built_in_domains_appear_in_proportion() {
    let sources = built_in(&[("first", "big", 1000), ("second", "big", 1000), ("third", "small", 1000)]);
    let windows = Windows::read(&QWEN, &sources, 6, 100, 0).unwrap();
    assert_eq!(domains(&windows), "big small big big small big");
    assert_eq!(windows.origins.iter().map(|origin| &origin.text).collect::<BTreeSet<_>>().len(), 3);
}

#[test]
fn long_windows_join_documents_and_then_remainders() {
    let sources = built_in(&[("first", "a", 800), ("second", "a", 800), ("third", "b", 600)]);
    assert_eq!(domains(&Windows::read(&QWEN, &sources, 9, 1000, 0).unwrap()), "a mixed");
}

#[test]
fn the_built_in_text_is_readable_and_starts_with_every_domain() {
    for documents in [CORPUS, EVALUATION] {
        let all: BTreeSet<_> = documents.iter().map(|document| document.domain).collect();
        let windows = Windows::read(&open("kimi"), &[Source::BuiltIn(documents)], all.len(), 128, 0).unwrap();
        assert_eq!(windows.origins.iter().map(|origin| origin.domain.as_str()).collect::<BTreeSet<_>>(), all);
    }
}
