//! A byte-level BPE tokenizer as GGUF keys.

use anyhow::{Context, Result, ensure};
use indexmap::IndexSet;
use latentq_checkpoint::gguf::{Metadata, SIDE_FILE, Value};
use latentq_checkpoint::{ConfigFile, read_text};
use latentq_model::Model;
use latentq_text::{GPT2_PATTERN, KIMI_PATTERN, TOKENIZER_FILES, TokenKind, Vocabulary, unpack_side_files};

const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN3_5: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);

/// llama.cpp has its pre-tokenizers built in: a name, its patterns, and whether it looks whole words up before merging.
const PRE_TOKENIZERS: [(&str, &[&str], bool); 8] = [
    // Unlike `gpt-2`, this one leaves the spaces before punctuation alone when it decodes.
    ("exaone4", &[GPT2_PATTERN], false),
    ("smollm", &[r"\p{N}", GPT2_PATTERN], false),
    ("llama-bpe", &[LLAMA3], true),
    ("dbrx", &[LLAMA3], false),
    ("qwen2", &[QWEN2], false),
    ("qwen35", &[QWEN3_5], false),
    ("tekken", &[TEKKEN], true),
    ("kimi-k2", &[KIMI_PATTERN], false),
];

/// llama.cpp's numbers for the kinds of token.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

/// The keys that carry a model's tokenizer, chat template and config.
pub struct TokenizerKeys {
    /// The keys.
    pub keys: Metadata,
    /// Where llama.cpp's tokens may differ from the source's.
    pub caveats: Vec<String>,
}

impl TokenizerKeys {
    /// Reads the model's files. It fails if llama.cpp would split text otherwise than they say.
    pub fn read(model: &Model) -> Result<Self> {
        let checkpoint = &model.inventory.checkpoint;
        let unpacked = checkpoint.gguf().map(unpack_side_files).transpose()?;
        let folder = unpacked.as_ref().map_or(checkpoint.folder.as_path(), |unpacked| unpacked.path());
        let (vocabulary, size) = (Vocabulary::read(folder)?, model.vocabulary());
        let fitting = || PRE_TOKENIZERS.iter().filter(|(_, patterns, _)| vocabulary.patterns == *patterns);
        let found =
            fitting().find(|(.., looks_up)| *looks_up == vocabulary.looks_words_up).or_else(|| fitting().next());
        let (pre_tokenizer, ..) = found.with_context(|| {
            let known = PRE_TOKENIZERS.map(|(name, ..)| name).join(", ");
            format!("the tokenizer in {} splits text as none of these in llama.cpp does: {known}", folder.display())
        })?;
        if let Some((id, (token, _))) =
            vocabulary.tokens.range(size..).find(|(_, (_, kind))| *kind == TokenKind::Learned)
        {
            anyhow::bail!(
                "the tokenizer in {} gives `{token}` the id {id}, but the model has {size} tokens",
                folder.display()
            );
        }
        let token = |id| match vocabulary.tokens.get(&id) {
            Some((token, TokenKind::Learned)) => (token.clone(), NORMAL),
            Some((token, TokenKind::Special)) => (token.clone(), CONTROL),
            Some((token, TokenKind::Added)) => (token.clone(), USER_DEFINED),
            None => (format!("[PAD{id}]"), UNUSED),
        };
        let (tokens, kinds): (Vec<_>, Vec<_>) = (0..size).map(token).unzip();

        let mut keys = Metadata::new();
        let mut set = |key: &str, value: Value| keys.insert(format!("tokenizer.{key}"), value);
        set("ggml.model", "gpt2".into());
        set("ggml.pre", (*pre_tokenizer).into());
        set("ggml.tokens", Value::from_iter(tokens));
        set("ggml.token_type", Value::from_iter(kinds));
        set("ggml.merges", vocabulary.merges.iter().map(String::as_str).collect());
        // The tokenizer and the configs may name different ends. llama.cpp stops at any of three.
        let named = |name| {
            let configured = checkpoint.token_ids(name)?.into_iter().map(|id| id as usize);
            anyhow::Ok(IndexSet::<_>::from_iter(vocabulary.named(name).into_iter().chain(configured)))
        };
        let (ends, first) = (named("eos")?, |name| named(name).map(|ids| ids.first().copied()));
        // Left unset, the first token would default to id 11.
        let start = vocabulary.prefix.or(first("bos")?).or(ends.first().copied());
        let singles = [("bos", start), ("padding", first("pad")?), ("unknown", first("unk")?)];
        let ends = ["eos", "eot", "eom"].into_iter().zip(ends.into_iter().map(Some));
        for (name, id) in singles.into_iter().chain(ends) {
            id.filter(|&id| id < size).map(|id| set(&format!("ggml.{name}_token_id"), id.into()));
        }
        ensure!(
            vocabulary.prefix.is_none_or(|id| id < size),
            "the tokenizer in {} starts text with an id that the model lacks",
            folder.display()
        );
        set("ggml.add_bos_token", vocabulary.prefix.is_some().into());
        set("ggml.add_eos_token", false.into());
        for (name, template) in &vocabulary.chat_templates {
            let key = if name == "default" { "chat_template".into() } else { format!("chat_template.{name}") };
            set(&key, template.as_str().into());
        }

        // The keys above cannot be turned back into the source's files, which latentq needs to read this one.
        keys.insert(format!("{SIDE_FILE}{}", ConfigFile::NAME), checkpoint.config.with_quantization(None)?.into());
        for name in
            TOKENIZER_FILES.into_iter().chain([ConfigFile::GENERATION]).filter(|name| folder.join(name).is_file())
        {
            keys.insert(format!("{SIDE_FILE}{name}"), read_text(&folder.join(name))?.into());
        }
        let caveats = vocabulary
            .composes
            .then(|| "llama.cpp does not normalize text to NFC, as the source's tokenizer does".into());
        Ok(Self { keys, caveats: Vec::from_iter(caveats) })
    }
}
