//! Regression reports, their renderers and the gate.
//!
//! A [`Report`] is plain data, which the pipeline measures. Nothing here runs a model, so the gate needs no weights.

mod blame;
mod gate;
mod render;
mod report;
mod statistics;

pub use blame::suspects;
pub use gate::{Check, Limits, Policy, Regression, Verdict, gate};
pub use render::{Form, Table, significant, summary};
pub use report::*;
pub use statistics::{mean, mean_interval, quantile};
