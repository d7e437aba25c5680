//! Takes text through models within a bound on memory, to calibrate and to compare them.

pub mod calibrate;
pub mod canary;
pub mod compare;
pub mod footprint;
pub mod logits;
pub mod pass;
pub mod spill;
pub mod streams;
pub mod text;
