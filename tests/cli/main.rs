//! End-to-end tests of the `latentq` program.

mod bad_input;
mod budgets;
mod convert;
mod docs;
mod engines;
mod formats;
mod gate;
mod gguf;
mod gguf_quantize;
mod hostile;
mod hub;
mod quantize;
mod recipes;
mod report;
mod resume;
mod run;
mod stored;
mod support;
