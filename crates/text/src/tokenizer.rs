//! A model's tokenizer, whichever file its vocabulary comes in.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use latentq_checkpoint::{gguf, read_text};
use serde_json::Value;
use tempfile::TempDir;
use tokenizers::{DecodeOptions, EncodeOptions};

use crate::chat_template::{ChatTemplate, render_without_template};
use crate::tiktoken;
use crate::tokenizer_config::TokenizerConfig;

/// Every file that a tokenizer or a chat template is read from.
pub const TOKENIZER_FILES: [&str; 6] = [
    "tokenizer.json",
    tiktoken::FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];

pub(crate) fn vocabulary_file(folder: &Path) -> Result<PathBuf> {
    TOKENIZER_FILES[..2].iter().map(|name| folder.join(name)).find(|path| path.is_file()).with_context(|| {
        format!(
            "{} has neither tokenizer.json nor tiktoken.model; copy the tokenizer files from the original model",
            folder.display()
        )
    })
}

/// Whether a folder or a GGUF file comes with a tokenizer that [`Tokenizer::open`] would find.
pub fn has_tokenizer(path: &Path) -> bool {
    path.is_file() || vocabulary_file(path).is_ok()
}

/// A temporary folder with the side files that a GGUF file carries.
pub fn unpack_side_files(file: &gguf::File) -> Result<TempDir> {
    let unpack = || {
        let folder = tempfile::tempdir()?;
        file.side_files().try_for_each(|(name, text)| std::fs::write(folder.path().join(name), text))?;
        std::io::Result::Ok(folder)
    };
    unpack()
        .with_context(|| format!("cannot write to {}; set TMPDIR to another folder", std::env::temp_dir().display()))
}

/// Turns text into a model's token ids and back, and lays conversations out as the model expects them.
pub struct Tokenizer {
    engine: tokenizers::Tokenizer,

    chat_template: Option<ChatTemplate>,
    end: Option<String>,
}

impl Tokenizer {
    /// Reads `tokenizer.json`, or else Kimi's `tiktoken.model`, and the chat template from a folder or a GGUF file.
    pub fn open(folder: &Path) -> Result<Self> {
        if folder.is_file() {
            let unpacked = unpack_side_files(&gguf::File::open(folder)?)?;
            return Self::open(unpacked.path())
                .with_context(|| format!("cannot read the tokenizer in {}", folder.display()));
        }
        let path = &vocabulary_file(folder)?;
        let config = TokenizerConfig::read(folder)?;
        let vocabulary = &read_text(path)?;
        let engine = if !path.ends_with(tiktoken::FILE) {
            tokenizers::from_str(vocabulary).map_err(|error| anyhow!(error))
        } else {
            tiktoken::load(vocabulary, &config.added_tokens()?)
        };
        Ok(Self {
            engine: engine.with_context(|| {
                format!("cannot load {}; if it is damaged, copy it again from the original model", path.display())
            })?,

            chat_template: ChatTemplate::find(folder, &config)?,
            end: config.named_tokens().find(|(name, _)| *name == "eos_token").map(|(_, spelling)| spelling.into()),
        })
    }

    /// The ids of `text`, never truncated or padded. Special tokens that it spells out are kept, and none is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::no_specials())
    }

    /// The same with the special tokens that the tokenizer adds to a text, such as one that begins it.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::default())
    }

    /// The token that the tokenizer's settings name as the end of a text.
    pub fn end_token(&self) -> Result<Option<u32>> {
        let ids = self.end.as_deref().map(|spelling| self.encode(spelling)).transpose()?;
        Ok(ids.filter(|ids| ids.len() == 1).map(|ids| ids[0]))
    }

    fn encode_with(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        let options = options.without_truncation().without_padding();
        let encodings =
            self.engine.encode(text, &options).wait().map_err(|error| anyhow!("cannot tokenize: {error}"))?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// The text of `ids`, special tokens included. Unknown ids are skipped, and a partial character becomes U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.engine.decode(ids, &DecodeOptions::keep_specials()).map_err(|error| anyhow!("cannot decode: {error}"))
    }

    /// Decodes ids one by one, as the continuation of `prompt`.
    pub fn text_stream(&self, prompt: &[u32]) -> TextStream {
        TextStream(self.engine.decode_stream(prompt.to_vec(), DecodeOptions::keep_specials()))
    }

    /// Whether the model came with a chat template.
    pub fn has_chat_template(&self) -> bool {
        self.chat_template.is_some()
    }

    /// Lays out a conversation as `apply_chat_template` of transformers does.
    ///
    /// A model without a template gets one `role: content` line for each message, after a `tools: JSON` line if there
    /// are tools. Tool calls follow their message's content as JSON, and the generation prompt is `assistant:`.
    pub fn render_chat(
        &self,
        messages: &[Value],
        tools: Option<&Value>,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let tools = tools.filter(|tools| !tools.is_null());
        match &self.chat_template {
            Some(template) => template.render(messages, tools, add_generation_prompt),
            None => render_without_template(messages, tools, add_generation_prompt),
        }
    }
}

/// Text as a model generates it.
pub struct TextStream(tokenizers::DecodeStream);

impl TextStream {
    /// The text that `id` adds. It is empty while a character is incomplete.
    pub fn push(&mut self, id: u32) -> Result<String> {
        Ok(self.0.step(&[id]).map_err(|error| anyhow!("cannot decode: {error}"))?.unwrap_or_default())
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}
