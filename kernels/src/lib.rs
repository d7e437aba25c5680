//! The CUDA sources of latentq.
