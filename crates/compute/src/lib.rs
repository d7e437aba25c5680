//! The operations of the forward pass and the solver, on CPU and CUDA.
