//! Rounds some of a plan's units: in one pass over the calibration text, or to nearest with none.

use std::sync::Mutex;

use anyhow::Result;
use latentq_checkpoint::manifest::UnitCoverage;
use latentq_codec::Format;
use latentq_model::{Resident, Run, Unit};
use rayon::prelude::*;

use super::work::Rounded;
use super::workbench::Workbench;
use super::writing::{Parcel, Sink};
use crate::forward::calibrate::{Calibration, Spilling};
use crate::forward::footprint;
use crate::forward::pass::end_stage;
use crate::output::{Destination, has_input_scale};
use crate::solver::{Piece, Solver, UnitFormat};
use crate::{Bytes, Events};

pub struct Rounding<'a> {
    pub destination: &'a Destination<'a>,
    pub sink: Sink<'a>,
    pub events: Events<'a>,
}

impl Rounding<'_> {
    fn deliver(&self, pieces: Vec<Piece>) -> Result<()> {
        let tensors: Vec<_> = pieces.into_par_iter().flat_map_iter(|piece| self.destination.tensors(piece)).collect();
        tensors.par_iter().for_each(|tensor| _ = tensor.digest());
        (self.sink)(Parcel::Tensors(tensors))
    }

    /// Solves and delivers a unit. With its largest input, it also delivers input scales.
    fn round_unit(&self, unit: &Unit, solver: &Solver, format: UnitFormat, amax: Option<f32>) -> Result<()> {
        let totals = Mutex::new((0, 0.0f32));
        solver.solve(solver.experts(), format, &|solved| {
            let mut guard = totals.lock().expect("no panic while locked");
            *guard = (guard.0 + solved.failures, guard.1.max(solved.inner_amax));
            drop(guard);
            self.deliver(solved.into_pieces(unit))
        })?;
        let (failed_factorizations, inner_amax) = totals.into_inner().expect("no panic while locked");
        // One scale for the whole layer: engines reduce them to one anyway, and it is safe for experts never reached.
        for (linear, amax) in unit.linears().into_iter().zip(amax.into_iter().flat_map(|amax| [amax, inner_amax])) {
            let divisor = Format::activation_divisor(amax);
            self.deliver(linear.parts().iter().map(|matrix| Piece::InputScale(matrix, divisor)).collect())?;
        }
        let loads = solver.loads().unwrap_or_default();
        let unreached_experts = (0..loads.len()).filter(|&expert| loads[expert] == 0).collect();
        let coverage = UnitCoverage { unreached_experts, failed_factorizations };
        // Now, and not hours later at the end.
        self.destination.inventory.checkpoint.check_unchanged()?;
        (self.sink)(Parcel::End(Rounded { unit: unit.name.clone(), format: format.to_string(), coverage }))
    }

    pub fn to_nearest(&self, units: &[(&Unit, UnitFormat)]) -> Result<()> {
        let inventory = self.destination.inventory;
        self.events.start("Rounding", units.len());
        for &(unit, format) in units {
            self.round_unit(unit, &Solver::nearest(unit, inventory.scalar()), format, None)?;
            inventory.checkpoint.release_pages();
            self.events.advance(1);
        }
        Ok(())
    }

    /// Every unit is solved from the source's own activations, so none depends on which others are solved.
    pub fn calibrated(&self, workbench: &Workbench, units: &[(&Unit, UnitFormat)]) -> Result<()> {
        let (Workbench { model, device, texts, spill_folder }, recipe) = (workbench, self.destination.recipe);
        let (windows, all) = (&texts.calibration, units.iter().map(|(unit, _)| *unit).collect::<Vec<_>>());
        let stages = all.last().map_or(0, |unit| unit.stage + 1);
        self.events.start("Calibrating and rounding", stages);
        let needed = footprint::calibration(model, device, windows.length, &all);
        let spilling = Spilling::choose(model, device, windows.tokens.len(), &all, needed, spill_folder);
        if spilling.bytes > 0 {
            self.events.note(format!("Activations: up to {} go to {}", Bytes(spilling.bytes), spill_folder.display()));
        }
        let mut calibration = Calibration::new(model, device, &windows.tokens, windows.length, spilling);
        calibration.measures_amax = recipe.rounds_activations();
        for stage in 0..stages {
            let here = || units.iter().filter(|(unit, _)| unit.stage == stage);
            let watched: Vec<_> = here().map(|(unit, _)| *unit).collect();
            let findings = calibration.advance(Run::new(model, device, &Resident::default()), stage, &watched)?;
            for &(unit, format) in here() {
                let evidence = findings.on(unit);
                let amax = evidence.and_then(|seen| seen.amax).filter(|_| has_input_scale(unit, format, recipe));
                self.round_unit(unit, &Solver::new(model, device, unit, evidence)?, format, amax)?;
            }
            drop(findings);
            end_stage(model, device);
            self.events.advance(1);
        }
        Ok(())
    }
}
