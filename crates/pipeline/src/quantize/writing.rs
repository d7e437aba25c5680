//! Fills an output while its units are being solved.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use latentq_checkpoint::Tensor;
use latentq_checkpoint::manifest::Hashes;

use super::work::{Receipt, Rounded, Work};
use crate::host::memory;
use crate::output::Container;

/// What an output is sent. One unit's tensors all come before its end, and before any of the next unit's.
pub enum Parcel {
    Tensors(Vec<Tensor>),
    End(Rounded),
}

/// Takes parcels, from any thread.
pub type Sink<'a> = &'a (dyn Fn(Parcel) -> Result<()> + Sync);

/// Writes what arrives, and leaves a receipt for each unit.
fn drain(container: &dyn Container, work: &Work, parcels: Receiver<Parcel>) -> Result<()> {
    let mut stored = Vec::new();
    for parcel in parcels {
        match parcel {
            Parcel::Tensors(tensors) => {
                tensors.iter().try_for_each(|tensor| container.write(tensor))?;
                stored.extend(tensors.iter().map(|tensor| (tensor.name().to_owned(), tensor.bytes.len())));
            }
            Parcel::End(rounded) => {
                let mut receipt = Receipt { rounded, tensors: std::mem::take(&mut stored), hash: String::new() };
                receipt.hash = container.places().hash_of(&receipt.names()).expect("they were just written");
                work.record_written(&receipt)?;
            }
        }
    }
    Ok(())
}

/// Fills an output. Copying, writing and syncing each have a thread, so that they overlap with `solve` and `verify`.
pub fn write<T>(
    container: &dyn Container,
    work: &Work,
    solve: impl FnOnce(Sink) -> Result<()>,
    verify: impl FnOnce(Hashes) -> Result<T>,
) -> Result<T> {
    // A parcel takes up to about a tenth of a GiB.
    let (stop, waiting) = (&AtomicBool::new(false), (memory::cap() >> 30).min(16) as usize);
    let stopping = |result: Result<()>| result.inspect_err(|_| stop.store(true, Ordering::Relaxed));
    thread::scope(|scope| {
        let ((sender, parcels), (working, ticks)) = (mpsc::sync_channel(waiting), mpsc::channel::<()>());
        let copier = scope.spawn(|| stopping(container.copy_and_audit(stop)));
        let drain = scope.spawn(move || stopping(drain(container, work, parcels)));
        let syncer = scope.spawn(move || {
            while ticks.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
                stopping(container.sync())?;
            }
            container.sync()
        });
        let solved = solve(&|parcel| {
            sender.send(parcel).ok().filter(|()| !stop.load(Ordering::Relaxed)).ok_or_else(|| anyhow!("stopped"))
        });
        stop.fetch_or(solved.is_err(), Ordering::Relaxed);
        drop(sender);
        let finish = |thread: thread::ScopedJoinHandle<Result<()>>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        let closed = finish(copier).and(finish(drain)).and(solved).and_then(|()| container.close());
        drop(working);
        let verified = closed.and_then(verify);
        finish(syncer).and(verified)
    })
}
