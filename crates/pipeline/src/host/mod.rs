//! The machine that a job runs on: its memory, its disk, and how outputs survive a kill.

pub mod files;
pub mod memory;
pub mod staging;
pub mod supervisor;
