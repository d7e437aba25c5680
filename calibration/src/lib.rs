//! The built-in calibration and evaluation text of latentq.
//!
//! [`CORPUS`] is what a model reads while it is being quantized, and [`EVALUATION`] is held-out text for measuring
//! the result. Both are compiled into the library, so neither needs a download.
//!
//! ```
//! use latentq_calibration::CORPUS;
//!
//! let prose: Vec<&str> = CORPUS.iter().filter(|doc| doc.domain == "prose").map(|doc| doc.text).collect();
//! assert!(!prose.is_empty());
//! ```

/// How the text of a [`Document`] is laid out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    /// Running text, to be tokenized as it is.
    Plain,
    /// JSON Lines, to be rendered with the model's chat template.
    ///
    /// Each line is one conversation, `{"messages": [...], "tools": [...]}`, where `tools` is optional. A message has
    /// a `role` (`system`, `user`, `assistant` or `tool`) and a string `content`. An assistant message may also have
    /// `"tool_calls": [{"type": "function", "function": {"name": "...", "arguments": {...}}}]`.
    Chat,
}

/// One built-in file of text.
#[derive(Clone, Copy, Debug)]
pub struct Document {
    /// The file name without its extension, unique across [`CORPUS`] and [`EVALUATION`].
    pub name: &'static str,
    /// One of `"prose"`, `"code"`, `"maths"`, `"chat"` and `"multilingual"`.
    pub domain: &'static str,
    /// How [`text`](Self::text) is laid out.
    pub form: Form,
    /// The contents of the file.
    pub text: &'static str,
}

/// Embeds `<set>/<domain>/<name>.txt`, or `<set>/chat/<name>.jsonl`.
macro_rules! document {
    ($set:literal, "chat", $name:literal) => {
        document!($set, "chat", $name, Form::Chat, "jsonl")
    };
    ($set:literal, $domain:literal, $name:literal) => {
        document!($set, $domain, $name, Form::Plain, "txt")
    };
    ($set:literal, $domain:literal, $name:literal, $form:expr, $extension:literal) => {
        Document {
            name: $name,
            domain: $domain,
            form: $form,
            text: include_str!(concat!("../", $set, "/", $domain, "/", $name, ".", $extension)),
        }
    };
}

/// The calibration text. Documents are grouped by domain, so a prefix of the list is not a fair sample.
pub const CORPUS: &[Document] = &[
    document!("corpus", "prose", "andes-geography"),
    document!("corpus", "prose", "essay-on-testimony"),
    document!("corpus", "prose", "forum-threads"),
    document!("corpus", "prose", "heat-pump-manual"),
    document!("corpus", "prose", "history-of-canals"),
    document!("corpus", "prose", "history-of-writing-and-print"),
    document!("corpus", "prose", "how-networks-deliver-data"),
    document!("corpus", "prose", "immune-system"),
    document!("corpus", "prose", "lives-of-stars"),
    document!("corpus", "prose", "money-and-banking"),
    document!("corpus", "prose", "music-and-painting-reviews"),
    document!("corpus", "prose", "regional-news"),
    document!("corpus", "prose", "services-agreement"),
    document!("corpus", "prose", "story-relay-station"),
    document!("corpus", "prose", "story-the-piano-tuner"),
    document!("corpus", "code", "c-serial-frames"),
    document!("corpus", "code", "docs-cache-library"),
    document!("corpus", "code", "python-booking-service"),
    document!("corpus", "code", "python-demand-forecast"),
    document!("corpus", "code", "python-puzzle-solvers"),
    document!("corpus", "code", "python-scheduler"),
    document!("corpus", "code", "python-spreadsheet-formulas"),
    document!("corpus", "code", "rust-append-log"),
    document!("corpus", "code", "shell-release-and-config"),
    document!("corpus", "code", "sql-shop-reports"),
    document!("corpus", "code", "typescript-recipe-search"),
    document!("corpus", "maths", "algorithms-and-mechanics"),
    document!("corpus", "maths", "arithmetic-and-measurement"),
    document!("corpus", "maths", "calculus-and-analysis"),
    document!("corpus", "maths", "linear-algebra-and-geometry"),
    document!("corpus", "maths", "number-theory-and-algebra"),
    document!("corpus", "maths", "probability-and-counting"),
    document!("corpus", "maths", "word-problems"),
    document!("corpus", "chat", "everyday-help"),
    document!("corpus", "chat", "programming-help"),
    document!("corpus", "chat", "reasoning-and-limits"),
    document!("corpus", "chat", "tool-use"),
    document!("corpus", "chat", "writing-and-editing"),
    document!("corpus", "multilingual", "arabic-and-persian"),
    document!("corpus", "multilingual", "chinese-technical"),
    document!("corpus", "multilingual", "chinese"),
    document!("corpus", "multilingual", "european-science-and-advice"),
    document!("corpus", "multilingual", "french-and-german"),
    document!("corpus", "multilingual", "hindi-and-bengali"),
    document!("corpus", "multilingual", "japanese"),
    document!("corpus", "multilingual", "korean"),
    document!("corpus", "multilingual", "more-languages"),
    document!("corpus", "multilingual", "russian-and-ukrainian"),
    document!("corpus", "multilingual", "spanish-and-portuguese"),
];

/// Held-out text in the same five domains, on other topics than [`CORPUS`].
pub const EVALUATION: &[Document] = &[
    document!("evaluation", "prose", "bees-and-a-letter"),
    document!("evaluation", "prose", "glass-and-the-night-baker"),
    document!("evaluation", "code", "lua-inventory"),
    document!("evaluation", "code", "subtitles-limiter-and-life"),
    document!("evaluation", "maths", "games-fractions-and-curves"),
    document!("evaluation", "maths", "voting-and-a-tethered-goat"),
    document!("evaluation", "chat", "held-out-conversations"),
    document!("evaluation", "multilingual", "ten-short-pieces"),
];

/// The stock recipes: each one's name and its TOML.
pub const RECIPES: &[(&str, &str)] = &[
    ("careful", include_str!("../recipes/careful.toml")),
    ("compact", include_str!("../recipes/compact.toml")),
    ("mxfp4", include_str!("../recipes/mxfp4.toml")),
    ("w4a4", include_str!("../recipes/w4a4.toml")),
];

/// The policy of `gate` when none is given, as TOML.
pub const DEFAULT_POLICY: &str = include_str!("../policies/default.toml");

/// The built-in probes: each file's TOML.
pub const PROBES: &[&str] = &[
    include_str!("../probes/needles.toml"),
    include_str!("../probes/copying.toml"),
    include_str!("../probes/symbols.toml"),
    include_str!("../probes/tool-calls.toml"),
    include_str!("../probes/missing-answers.toml"),
    include_str!("../probes/refusals.toml"),
];

/// The ways in which a refusal begins, one on each line.
pub const REFUSAL_OPENINGS: &str = include_str!("../probes/refusal-openings.txt");
