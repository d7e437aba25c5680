//! End-to-end tests of the `latentq` program.

mod bad_input;
mod budgets;
mod formats;
mod quantize;
mod recipes;
mod stored;
mod support;
