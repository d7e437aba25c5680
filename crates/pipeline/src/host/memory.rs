//! The host memory that this process may use. There is one cap, since all jobs of a process share its memory.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, OnceLock};

use anyhow::{Result, ensure};
use latentq_checkpoint::release_all_pages;
use sysinfo::{MemoryRefreshKind, Process, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::Bytes;

/// Zero unless a cap was given.
static GIVEN: AtomicU64 = AtomicU64::new(0);
/// Makes the program's allocator give freed memory back.
pub static TRIM: OnceLock<fn()> = OnceLock::new();
static SYSTEM: LazyLock<Mutex<Option<System>>> = LazyLock::new(|| Mutex::new(System::new().ok()));

/// The memory that was available when the process started, and all there is, each within its cgroup's limit.
static MACHINE: LazyLock<[u64; 2]> = LazyLock::new(|| {
    let cgroup = of_this_process(Process::cgroup_limits).flatten().map_or(u64::MAX, |limits| limits.total_memory);
    let machine = SYSTEM.lock().expect("no panic while locked").as_mut().map(|system| {
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        // Some systems count much as taken that they would give back.
        [system.available_memory().max(system.total_memory() / 2), system.total_memory()]
    });
    machine.filter(|&[_, total]| total > 0).unwrap_or([u64::MAX; 2]).map(|bytes| bytes.min(cgroup))
});

fn of_this_process<T>(read: impl FnOnce(&Process) -> T) -> Option<T> {
    let (mut system, id) = (SYSTEM.lock().expect("no panic while locked"), sysinfo::get_current_pid().ok()?);
    let (system, memory) = (system.as_mut()?, ProcessRefreshKind::nothing().without_tasks().with_memory());
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, memory);
    system.process(id).map(read)
}

/// The cap on host memory.
#[derive(clap::Args, Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct MemoryOption {
    /// The most host memory to use, mapped files included, such as 4GiB [default: what the machine or its cgroup has]
    #[arg(long, value_name = "BYTES", help_heading = "Computing")]
    pub memory: Option<Bytes>,
}

impl MemoryOption {
    /// Makes it the cap of this process, if it was given.
    pub fn apply(self) {
        self.memory.inspect(|cap| GIVEN.store(cap.0.max(1), Ordering::Relaxed));
    }

    /// One of `count` equal shares of the cap.
    pub fn share(self, count: usize) -> Self {
        Self { memory: Some(Bytes(self.memory.map_or(MACHINE[0], |cap| cap.0) / count as u64)) }
    }
}

/// The cap, if the user chose one.
pub fn given() -> Option<u64> {
    Some(GIVEN.load(Ordering::Relaxed)).filter(|&cap| cap > 0)
}

/// What jobs plan for.
pub fn cap() -> u64 {
    given().unwrap_or_else(|| MACHINE[0])
}

/// What the process must never pass.
pub fn ceiling() -> u64 {
    given().unwrap_or_else(|| MACHINE[1])
}

/// The resident size, mapped pages included.
pub fn in_use() -> u64 {
    of_this_process(Process::memory).unwrap_or(0)
}

/// Gives back what is resident and not needed: mapped pages, and memory that was freed.
pub fn release() {
    release_all_pages();
    TRIM.get().inspect(|trim| trim());
}

/// The same, with what each of the pool's threads has kept for itself. It waits until they are idle.
pub fn release_everywhere() {
    TRIM.get().inspect(|trim| drop(rayon::broadcast(|_| trim())));
    release();
}

/// What is left under the cap once a job has taken `needed` more. A quarter is kept for mapped pages and for slack.
pub fn spare_after(needed: u64) -> u64 {
    (cap() / 4 * 3).saturating_sub(in_use() + needed)
}

/// Fails unless `needed` more fits under the cap.
pub fn require(needed: u64, purpose: &str) -> Result<()> {
    let total = in_use() + needed;
    let remedy = if given().is_some() { "--memory allows" } else { "use a larger machine or cgroup: this one has" };
    ensure!(total <= ceiling(), "{purpose} needs about {} of memory; {remedy} {}", Bytes(total), Bytes(ceiling()));
    Ok(())
}
