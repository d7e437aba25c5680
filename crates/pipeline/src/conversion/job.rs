//! Runs a conversion in steps of bounded size, while the steps before go to the disk.

use std::sync::Arc;
use std::thread;

use anyhow::{Result, ensure};
use latentq_checkpoint::{Matrix, Tensor};
use rayon::prelude::*;

use super::source::Source;
use super::{ConversionOptions, Layout, Loss};
use crate::Events;

/// The bytes that one step reads, unless a single job reads more.
const STEP_BYTES: u64 = 64 << 20;

type Work<'a, W> = Box<dyn Fn(&W) -> Result<Loss> + Sync + 'a>;

/// Turns some of the source's tensors into some of the output's, which it gives to a `W`.
pub struct Job<'a, W> {
    reads: Vec<&'a Arc<Tensor>>,
    bytes: u64,
    /// Such jobs go first, so that a refusal comes early.
    is_likely_lossy: bool,
    work: Work<'a, W>,
}

impl<'a, W> Job<'a, W> {
    pub fn on_matrices(
        matrices: &'a [Matrix],
        is_likely_lossy: bool,
        work: impl Fn(&W) -> Result<Loss> + Sync + 'a,
    ) -> Self {
        let (reads, bytes) =
            (matrices.iter().flat_map(Matrix::tensors).collect(), matrices.iter().map(Matrix::bytes).sum());
        Self { reads, bytes, is_likely_lossy, work: Box::new(work) }
    }

    pub fn on_tensor(tensor: &'a Arc<Tensor>, work: impl Fn(&W) -> Result<Loss> + Sync + 'a) -> Self {
        Self { reads: vec![tensor], bytes: tensor.spec.bytes(), is_likely_lossy: false, work: Box::new(work) }
    }
}

/// Fails on a loss that was not allowed. `checked` is the share of the source that has been seen.
fn permit(loss: &Loss, checked: f64, options: &ConversionOptions) -> Result<()> {
    let extent =
        if checked < 1.0 { format!(" in the first {:.0}% checked", (100.0 * checked).ceil()) } else { String::new() };
    ensure!(
        options.allow_lossy || loss.is_none(),
        "converting to {} is lossy{extent}: {loss}; pass --allow-lossy to accept that",
        options.to
    );
    Ok(())
}

/// Does all jobs and adds what they lose to `loss`.
pub fn run<W: Sync>(
    source: &Source,
    mut jobs: Vec<Job<W>>,
    (writer, sync): (&W, fn(&W) -> Result<()>),
    mut loss: Loss,
    options: &ConversionOptions,
    events: Events,
) -> Result<Loss> {
    let (inventory, total, mut done) = (source.inventory(), jobs.iter().map(|job| job.bytes).sum::<u64>(), 0);
    let is_hashed = source.manifest.is_some() || options.to != Layout::Gguf;
    jobs.sort_by_key(|job| !job.is_likely_lossy);
    events.start("Converting", total as usize);
    let mut rest = jobs.as_slice();
    thread::scope(|scope| {
        let mut syncing = scope.spawn(|| Ok(()));
        while !rest.is_empty() {
            let mut bytes = 0;
            let count =
                rest.iter().take_while(|job| (bytes < STEP_BYTES).then(|| bytes += job.bytes).is_some()).count();
            let step = rest.split_off(..count).expect("counted there");
            // Experts that share a stack would each start to scan it.
            let mut reads: Vec<_> = step.iter().flat_map(|job| job.reads.iter().copied()).collect();
            reads.dedup_by_key(|tensor| Arc::as_ptr(tensor));
            let audit = |tensor: &Arc<Tensor>| {
                is_hashed.then(|| tensor.digest());
                inventory.check_finite(tensor).err()
            };
            reads.into_par_iter().find_map_first(audit).map_or(Ok(()), Err)?;
            let losses: Vec<_> = step.par_iter().map(|job| (job.work)(writer)).collect();
            losses.into_iter().try_for_each(|lost| lost.map(|lost| loss.add(lost)))?;
            done += bytes;
            permit(&loss, done as f64 / total as f64, options)?;
            inventory.checkpoint.release_pages();
            events.advance(bytes as usize);
            if syncing.is_finished() {
                std::mem::replace(&mut syncing, scope.spawn(|| sync(writer)))
                    .join()
                    .expect("no panic while syncing")?;
            }
        }
        // Damage must never get fresh hashes.
        inventory.checkpoint.verify()?;
        syncing.join().expect("no panic while syncing")
    })?;
    Ok(loss)
}
