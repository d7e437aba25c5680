//! What serving engines need: their rules on what loads, and the config that describes a packed folder.

pub mod compressed_tensors;
mod rules;

pub use rules::{LoadRules, Menu, Objection, Severity, Target};
