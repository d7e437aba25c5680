//! Maps, decodes and writes safetensors checkpoints.
