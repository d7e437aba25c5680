//! What serving engines need from a checkpoint.
