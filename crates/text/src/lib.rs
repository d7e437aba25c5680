//! Tokenizers, chat templates and the windows that a model is run on.
//!
//! ```no_run
//! use latentq_text::{Source, Tokenizer, Windows};
//!
//! let tokenizer = Tokenizer::open("my-model".as_ref())?;
//! let windows = Windows::read(&tokenizer, &[Source::File("notes.jsonl".into())], 128, 2048, 0)?;
//! for (tokens, origin) in windows.tokens.chunks(windows.length).zip(&windows.origins) {
//!     println!("{} tokens from {}", tokens.len(), origin.text);
//! }
//! # anyhow::Ok(())
//! ```

mod chat_template;
mod jsonl;
mod parquet_rows;
mod passage;
mod plain_text;
mod python_json;
mod source;
mod text_blocks;
mod tiktoken;
mod token_run;
mod tokenizer;
mod tokenizer_config;
mod vocabulary;
mod windows;

pub use source::Source;
pub use tiktoken::SPLIT_PATTERN as KIMI_PATTERN;
pub use tokenizer::{TOKENIZER_FILES, TextStream, Tokenizer, has_tokenizer, unpack_side_files};
pub use vocabulary::{GPT2_PATTERN, TokenKind, Vocabulary};
pub use windows::{Origin, Windows};
