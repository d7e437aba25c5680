//! Calibrates, plans, solves, writes and evaluates.
