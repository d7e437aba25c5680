//! End-to-end tests of the `latentq` program.

mod bad_input;
mod budgets;
mod formats;
mod gate;
mod quantize;
mod recipes;
mod report;
mod stored;
mod support;
