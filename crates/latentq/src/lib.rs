//! Quantization and checkpoint conversion for hybrid language models.
