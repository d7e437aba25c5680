//! Plain text, JSONL with its conversations, tiktoken's ranks, and the parts of a `tokenizer.json` that GGUF takes.

#![no_main]

use std::sync::LazyLock;

use latentq_fuzz::{repository, write};
use latentq_text::{Source, Tokenizer, Vocabulary, Windows};

static TOKENIZERS: LazyLock<[Tokenizer; 2]> = LazyLock::new(|| {
    ["qwen", "kimi"].map(|name| Tokenizer::open(&repository("crates/text/tests/fixtures").join(name)).unwrap())
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((kind, contents)) = input.split_first() else { return };
    let name = ["a.txt", "a.jsonl", "ranks/tiktoken.model", "json/tokenizer.json"][usize::from(kind % 4)];
    let path = write(name, contents);
    if name.contains('/') {
        let _ = Vocabulary::read(path.parent().unwrap());
        return;
    }
    for tokenizer in &*TOKENIZERS {
        let _ = Windows::read(tokenizer, &[Source::File(path.clone())], 1000, 3, u64::from(kind / 128));
    }
});
