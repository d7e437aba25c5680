//! Rounds the units of a plan: in one pass over the calibration text, or to nearest with none.

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::Result;
use latentq_checkpoint::digest;
use latentq_checkpoint::manifest::{Coverage, UnitCoverage};
use latentq_codec::Format;
use latentq_compute::Device;
use latentq_model::{Inventory, Model, Resident, Run, Unit};
use latentq_text::Windows;

use crate::calibrate::Calibration;
use crate::output::{Sink, changed, has_input_scale};
use crate::plan::UnitFormat;
use crate::solver::{Piece, Solver};
use crate::{Events, Recipe};

/// Solves and delivers a unit. With its largest input, it also delivers input scales.
fn round_unit(unit: &Unit, solver: &Solver, format: UnitFormat, amax: Option<f32>, sink: Sink) -> Result<UnitCoverage> {
    let totals = Mutex::new((0, 0.0f32));
    solver.solve(solver.experts(), format, &|solved| {
        let mut guard = totals.lock().expect("no panic while locked");
        *guard = (guard.0 + solved.failures, guard.1.max(solved.inner_amax));
        drop(guard);
        sink(solved.into_pieces(unit))
    })?;
    let (failed_factorizations, inner_amax) = totals.into_inner().expect("no panic while locked");
    // One scale for the whole layer: engines reduce them to one anyway, and it is safe for experts never reached.
    for (linear, amax) in unit.linears().into_iter().zip(amax.into_iter().flat_map(|amax| [amax, inner_amax])) {
        sink(
            linear.parts().iter().map(|matrix| Piece::InputScale(matrix, Format::activation_divisor(amax))).collect(),
        )?;
    }
    let loads = solver.loads().unwrap_or_default();
    Ok(UnitCoverage {
        unreached_experts: (0..loads.len()).filter(|&expert| loads[expert] == 0).collect(),
        failed_factorizations,
    })
}

pub fn to_nearest(inventory: &Inventory, formats: &[Option<UnitFormat>], sink: Sink, events: Events) -> Result<()> {
    events.start("Rounding", changed(inventory, formats).count());
    for (unit, format) in changed(inventory, formats) {
        round_unit(unit, &Solver::nearest(unit, inventory.scalar()), format, None, sink)?;
        inventory.checkpoint.release_pages();
        events.advance(1);
    }
    Ok(())
}

/// Every unit is solved from the source's own activations, so none depends on another's rounding.
pub fn calibrated(
    model: &Model,
    device: &Device,
    windows: &Windows,
    formats: &[Option<UnitFormat>],
    recipe: &Recipe,
    sink: Sink,
    events: Events,
) -> Result<Coverage> {
    let planned: Vec<_> = changed(&model.inventory, formats).collect();
    let stages = planned.last().map_or(0, |(unit, _)| unit.stage + 1);
    events.start("Calibrating and rounding", stages);
    let (mut calibration, mut units) =
        (Calibration::new(model, device, &windows.tokens, windows.length), BTreeMap::new());
    calibration.measures_amax = recipe.rounds_activations();
    for stage in 0..stages {
        let here = || planned.iter().filter(|(unit, _)| unit.stage == stage);
        let watched: Vec<_> = here().map(|(unit, _)| *unit).collect();
        let findings = calibration.advance(Run::new(model, device, &Resident::default()), stage, &watched)?;
        for &(unit, format) in here() {
            let amax =
                findings.on(unit).and_then(|evidence| evidence.amax).filter(|_| has_input_scale(unit, format, recipe));
            let solver = Solver::new(model, device, unit, findings.on(unit))?;
            units.insert(unit.name.clone(), round_unit(unit, &solver, format, amax, sink)?);
        }
        model.inventory.checkpoint.release_pages();
        events.advance(1);
    }
    Ok(Coverage {
        windows: windows.count(),
        length: windows.length,
        tokens_hash: digest(bytemuck::cast_slice(&windows.tokens)),
        units,
    })
}
