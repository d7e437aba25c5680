//! Keeps rayon's threads from sleeping between operations that are shorter than waking one takes.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// Ends the others' waiting, even on a panic.
struct Done<'a>(&'a AtomicBool);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Release);
    }
}

pub fn with_threads_awake<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let (work, arrived, done) = (Mutex::new(Some(work)), AtomicUsize::new(0), AtomicBool::new(false));
    let results = rayon::broadcast(|context| {
        // The last to arrive leads. If an earlier one did, a late thread could start to wait while it held a task.
        if arrived.fetch_add(1, Ordering::AcqRel) + 1 == context.num_threads() {
            let (_done, work) = (Done(&done), work.lock().expect("locked once").take());
            return work.map(|work| work());
        }
        while !done.load(Ordering::Acquire) {
            if rayon::yield_now() != Some(rayon::Yield::Executed) {
                std::thread::yield_now();
            }
        }
        None
    });
    results.into_iter().flatten().next().expect("one thread led")
}
