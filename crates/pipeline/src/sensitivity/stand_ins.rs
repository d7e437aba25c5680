//! Nearest roundings of whole units, with which streams are perturbed.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver};

use anyhow::Result;
use latentq_codec::{Format, Scalar};
use latentq_model::{Id, Unit};

use super::sweep::Swaps;
use crate::solver::Solver;

/// Its blocks are the shortest, so it fits wherever any format does.
pub const PROBE_FORMAT: Format = Format::Nvfp4;

type OfStage = HashMap<Id, Swaps>;

/// Rounds the next stage's units on the host while the device works on this one's.
pub struct StandIns {
    model: Scalar,
    current: RefCell<OfStage>,
    ahead: Receiver<Result<OfStage>>,
}

fn round(unit: &Unit, model: Scalar) -> Result<Swaps> {
    let solver = Solver::nearest(unit, model);
    solver.swaps(solver.experts(), PROBE_FORMAT)
}

impl StandIns {
    pub fn new(units: &[&Unit], model: Scalar) -> Self {
        let ((sender, ahead), units) = (mpsc::sync_channel(0), units.iter().copied().cloned().collect::<Vec<_>>());
        // The thread ends when the receiver is dropped.
        std::thread::spawn(move || {
            let round_stage = |stage: &[Unit]| stage.iter().map(|unit| Ok((unit.id(), round(unit, model)?))).collect();
            units.chunk_by(|a, b| a.stage == b.stage).try_for_each(|stage| sender.send(round_stage(stage)))
        });
        Self { model, current: RefCell::default(), ahead }
    }

    /// The first sweep must ask for every stage in turn. Later ones get their units rounded on demand.
    pub fn of(&self, unit: &Unit) -> Result<Swaps> {
        let mut current = self.current.borrow_mut();
        if !current.contains_key(&unit.id()) {
            *current = self.ahead.recv().unwrap_or_else(|_| Ok([(unit.id(), round(unit, self.model)?)].into()))?;
        }
        Ok(current[&unit.id()].clone())
    }
}
