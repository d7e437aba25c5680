//! What a machine has of what a GPU needs.

use cudarc::driver::CudaContext;

use super::compile;

/// Something that a GPU needs.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Requirement {
    /// What it is.
    pub name: &'static str,
    /// Whether this machine has it.
    pub found: bool,
    /// How to get it.
    pub remedy: &'static str,
}

pub(super) const TOOLKIT: &str = "install CUDA 12 or 13, or the pip packages nvidia-cublas and nvidia-cuda-nvrtc, and put the \
    folders with their libraries on LD_LIBRARY_PATH";

/// The libraries that are loaded at run time.
pub fn gpu_requirements() -> [Requirement; 3] {
    // SAFETY: these only try to load libraries. cudarc would panic on a missing one.
    let (driver, blas) = unsafe { (cudarc::driver::sys::is_culib_present(), cudarc::cublas::sys::is_culib_present()) };
    [
        Requirement { name: "NVIDIA driver", found: driver, remedy: "install one, and give a container --gpus all" },
        Requirement { name: "cuBLAS", found: blas, remedy: TOOLKIT },
        Requirement { name: "NVRTC", found: compile::is_available(), remedy: TOOLKIT },
    ]
}

/// How many GPUs the driver shows.
pub fn gpu_count() -> usize {
    if gpu_requirements()[0].found { CudaContext::device_count().unwrap_or(0) as usize } else { 0 }
}
