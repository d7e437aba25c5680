//! A thread that keeps the process under its memory cap, and that notices when the process has to end.
//!
//! Jobs survive being killed at any moment, so none has to be asked to stop.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fmt, thread};

use signal_hook::consts::{SIGINT, SIGTERM};

use super::{memory, staging};
use crate::Bytes;

/// Faster than many threads map pages, in bytes a second.
const FASTEST_GROWTH: f64 = 5e10;
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(50)];

/// Why the process has to end.
#[derive(Clone, Copy, Debug)]
pub enum Halt {
    /// Ctrl-C, or a request to terminate, with the number of its signal.
    Signal(i32),
    /// It holds more than this limit with no page mapped.
    Memory(Bytes),
}

impl Halt {
    /// Ends the process at once, since other threads are still at work. A shell sees the signal, and stops its loop.
    pub fn end_process(self) -> ! {
        if let Self::Signal(number) = self {
            let _ = signal_hook::low_level::emulate_default_handler(number);
        }
        signal_hook::low_level::exit(2)
    }
}

impl fmt::Display for Halt {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Signal(_) => formatter.write_str("interrupted"),
            Self::Memory(limit) => {
                write!(formatter, "the job outgrew {limit} of memory; check its input, or raise --memory")
            }
        }
    }
}

/// Reading a mapped file that has shrunk raises a signal, from which there is no way back.
#[cfg(unix)]
fn explain_bus_errors() -> std::io::Result<()> {
    const MESSAGE: &str = "error: a mapped file changed or became unreadable; run again once it is complete\n";
    let explain = || {
        // SAFETY: the pointer and the length are those of a constant.
        unsafe { libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len()) };
        signal_hook::low_level::exit(2)
    };
    // SAFETY: `write` and `_exit` may be called in a signal handler.
    unsafe { signal_hook::low_level::register(libc::SIGBUS, explain) }.map(drop)
}

fn watch(signal: &AtomicUsize) -> Halt {
    let mut least = 0;
    loop {
        let (cap, mut used) = (memory::cap(), memory::in_use());
        // Where most of the memory is not mapped, releasing again and again would gain nothing.
        if used > memory::ceiling().min((cap / 4 * 3).max(least + cap / 32)) {
            memory::release();
            // Other threads go on mapping pages, so one reading proves nothing.
            if used > memory::ceiling() && least > memory::ceiling() {
                return Halt::Memory(Bytes(memory::ceiling()));
            }
            used = memory::in_use();
            least = used;
        }
        least = least.min(used);
        if let number @ 1.. = signal.load(Ordering::Relaxed) {
            return Halt::Signal(number as i32);
        }
        let until_full = Duration::from_secs_f64((cap / 4 * 3).saturating_sub(used) as f64 / FASTEST_GROWTH);
        thread::sleep(until_full.clamp(PAUSES[0], PAUSES[1]));
    }
}

/// Starts the thread. When the process has to end, unfinished outputs are removed unless a rerun can use them, and
/// `end` is told why, and of the work folders that were kept. It must end the process.
///
/// `trim` makes the program's allocator give freed memory back to the system.
pub fn supervise(trim: fn(), end: impl FnOnce(Halt, &[PathBuf]) + Send + 'static) -> std::io::Result<()> {
    memory::TRIM.get_or_init(|| trim);
    let signal = Arc::new(AtomicUsize::new(0));
    for number in [SIGINT, SIGTERM] {
        signal_hook::flag::register_usize(number, signal.clone(), number as usize)?;
    }
    #[cfg(unix)]
    explain_bus_errors()?;
    let supervisor = move || {
        let halt = watch(&signal);
        staging::abandon_all(|kept| end(halt, kept));
    };
    thread::Builder::new().spawn(supervisor).map(drop)
}
