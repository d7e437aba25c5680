//! How `run` and `bench` bring a model to its device.

use anyhow::Result;
use latentq_compute::{Device, Precision};
use latentq_pipeline::{DeviceOptions, Event, Events};
use latentq_runtime::{Runtime, open_checked};

use crate::console::Console;

#[derive(clap::Args, Clone, Copy)]
pub struct Chunk {
    /// Tokens of a prompt in one pass [default: 4096 on a GPU, 512 on a CPU]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    chunk: Option<u32>,
}

/// On a CPU, caches and snapshots are sized to stay within `--memory`.
pub fn open_device(options: &DeviceOptions, events: Events) -> Result<Device> {
    let device = options.open(Precision::Fast, events)?;
    Ok(device.limited(options.host.memory.filter(|_| !device.is_gpu()).map_or(u64::MAX, |cap| cap.0 / 2)))
}

/// Checks a model and brings it to the device.
pub fn load(model: &str, device: &Device, chunk: Chunk, console: &Console) -> Result<Runtime> {
    // Huge pages would round the runtime's few small buffers up by tens of megabytes.
    // SAFETY: this sets a flag of the process, and takes no pointer.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize);
    }
    let path = console.locate(model)?;
    console.hear(Event::Started { phase: "Checking and loading", steps: 1 });
    let (model, has_hashes) = open_checked(&path)?;
    if !has_hashes {
        console.say(&format!("{} was not written by latentq, so it has no hashes to check", path.display()));
    }
    let mut runtime = Runtime::new(model, device.clone())?;
    runtime.decoder.chunk = chunk.chunk.map_or(runtime.decoder.chunk, |tokens| tokens as usize);
    console.finish(true);
    Ok(runtime)
}
