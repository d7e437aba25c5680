//! Runs that are interrupted, bounded in memory, or split into tasks.
