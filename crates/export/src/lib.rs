//! What serving engines need: their rules on what loads, each dialect's config, and GGUF's names and keys.

pub mod compressed_tensors;
mod declaration;
mod engines;
mod findings;
pub mod gguf;
pub mod modelopt;
mod rules;
mod scheme;

pub use declaration::{Declaration, disagreements};
pub use engines::{Engine, Status, Verdict};
pub use rules::{LoadRules, Menu, Objection, Severity, stacks_plain_experts};
pub use scheme::{Inputs, Scheme};
