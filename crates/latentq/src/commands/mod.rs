//! One file for each command: its arguments, the call, and what it prints. Private modules are shared by several.

pub mod analyze;
pub mod bench;
pub mod completions;
pub mod convert;
pub mod doctor;
pub mod eval;
mod figures;
pub mod gate;
pub mod inspect;
mod loading;
pub mod logits;
pub mod quantize;
pub mod run;
mod text;
pub mod validate;

use anyhow::Result;
use latentq_report::significant as kl;
use serde::Serialize;

use self::text::{engine_lines, ranges, table, tables};

/// A command's result, in both forms.
pub struct Printout {
    pub json: serde_json::Value,
    pub text: String,
    /// False makes the exit code 1.
    pub passed: bool,
}

impl Printout {
    fn new(result: &impl Serialize, text: String) -> Result<Self> {
        Ok(Self { json: serde_json::to_value(result)?, text, passed: true })
    }
}
