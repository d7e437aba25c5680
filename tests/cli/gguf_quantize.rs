//! `quantize --target llama.cpp`.
