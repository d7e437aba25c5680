//! Predicts every unit's cost in every format from one perturbed stream for each stage.
//!
//! The stream gives the stage's KL for each unit of output error. A unit's own error comes from rerunning only its
//! stage, the solver's gain from solving a few experts, and the ratios between formats from a sample of rows.

use std::collections::HashMap;

use anyhow::Result;
use latentq_codec::{Format, Scalar};
use latentq_compute::Device;
use latentq_model::{Model, Role, Unit};

use super::stand_ins::{PROBE_FORMAT, StandIns};
use super::sweep::{Stage, Swaps, Sweep, Trial};
use super::{Response, Sensitivity, UnitCosts, fitting};
use crate::nearest::relative_error;
use crate::solver::Solver;
use crate::text::Sample;
use crate::{Events, Method};

/// The error of each format on some of the unit's rows, over that of the probe's format.
fn format_ratios(unit: &Unit, formats: &[Format], model: Scalar) -> Result<Vec<(Format, f64)>> {
    const WEIGHTS: usize = 1 << 16;
    let mut samples = Vec::new();
    for linear in unit.linears() {
        let (parts, columns) = (linear.parts(), linear.inputs());
        let row = |at: usize| {
            let (part, row) = (&parts[at * 7 % parts.len()], at * 7919);
            Ok(part.stored()?.rows(row % part.rows..row % part.rows + 1, columns).to_vec())
        };
        samples.push(((0..WEIGHTS.div_ceil(columns)).map(row).collect::<Result<Vec<_>>>()?.concat(), columns));
    }
    let error =
        |format| samples.iter().map(|(values, columns)| relative_error(values, *columns, format, model)).sum::<f64>();
    let probe = error(PROBE_FORMAT).max(f64::MIN_POSITIVE);
    Ok(fitting(unit, formats).map(|format| (format, error(format) / probe)).collect())
}

/// The solver's error over that of nearest rounding, on a few experts.
fn solver_gain(stage: &Stage, unit: &Unit, solver: &Solver, loads: &[usize], model: Scalar) -> Result<f64> {
    // In a quarter of the text, the busiest experts see about what a typical one sees in all of it.
    let mut experts = solver.experts();
    experts.sort_by_key(|&expert| std::cmp::Reverse(loads[expert]));
    experts.truncate((loads.len() / 16).clamp(2, 16));
    let plain = stage.error_once(&Solver::nearest(unit, model).swaps(experts.clone(), PROBE_FORMAT)?)?;
    Ok(if plain > 0.0 { stage.error_once(&solver.swaps(experts, PROBE_FORMAT)?)? / plain } else { 1.0 })
}

pub fn predict(
    model: &Model,
    device: &Device,
    sample: &Sample,
    method: Method,
    units: &[&Unit],
    formats: &[Format],
    events: Events,
) -> Result<Sensitivity> {
    let scalar = model.inventory.scalar();
    // Routed experts get their stage's stream to themselves: a router's flips would drown them out.
    let probed = |stage: &[&'_ Unit], unit: &Unit| {
        unit.role == Role::Experts || stage.iter().all(|other| other.role != Role::Experts)
    };
    let by_stage = units.chunk_by(|a, b| a.stage == b.stage);
    let mut trials: Vec<Trial> = by_stage
        .map(|stage| stage.iter().filter(|unit| probed(stage, unit)).map(|&unit| (unit, PROBE_FORMAT)).collect())
        .collect();
    let is_bulk = |trial: &Trial| {
        trial[0].0.role == model.inventory.bulk_role()
            || units.iter().all(|unit| unit.role != model.inventory.bulk_role())
    };
    trials.insert(0, trials.iter().filter(|trial| is_bulk(trial)).flatten().copied().collect());

    let stand_ins = StandIns::new(units, scalar);
    let nearest = |unit: &Unit| stand_ins.of(unit);
    // Each unit's error as a share of the error in its stage's stream.
    let mut shares = HashMap::new();
    let mut visit = |stage: &Stage| {
        let Some(trial) = trials[1..].iter().find(|trial| trial[0].0.stage == stage.index) else { return Ok(()) };
        let probe_error =
            stage.error(&trial.iter().map(|(unit, _)| nearest(unit)).collect::<Result<Vec<_>>>()?.concat())?;
        for unit in units.iter().filter(|unit| unit.stage == stage.index) {
            let is_alone = trial.len() == 1 && trial[0].0.id() == unit.id();
            let share = |swaps: &Swaps| anyhow::Ok(stage.error(swaps)? / probe_error.max(f64::MIN_POSITIVE));
            let rounded = || if is_alone { Ok(1.0) } else { share(&nearest(unit)?) };
            let solver = stage.solver(unit)?;
            let share = match solver.loads().filter(|loads| loads.len() > 1) {
                _ if method == Method::Nearest || !Solver::learns_from_text(unit) => rounded()?,
                Some(loads) => rounded()? * solver_gain(stage, unit, &solver, &loads, scalar)?,
                None => share(&solver.swaps(vec![0], PROBE_FORMAT)?)?,
            };
            shares.insert(unit.id(), (share, format_ratios(unit, formats, scalar)?));
        }
        Ok(())
    };
    let sweep = Sweep { model, device, sample, watched: units, calibrates: method == Method::Calibrated, events };
    let kls = sweep.run(&trials, &mut |_, unit, _| nearest(unit), &mut visit)?;

    let singles = || trials.iter().zip(&kls).skip(1);
    let response =
        Response::fit(&singles().filter(|(trial, _)| is_bulk(trial)).map(|(_, kl)| *kl).collect::<Vec<_>>(), kls[0]);
    let stage_damage: HashMap<_, _> = singles().map(|(trial, kl)| (trial[0].0.stage, response.damage(*kl))).collect();
    let costs = units.iter().map(|unit| {
        let (share, ratios) = &shares[&unit.id()];
        UnitCosts::new(
            &model.inventory,
            unit,
            ratios.iter().map(|&(format, ratio)| (format, response.kl(stage_damage[&unit.stage] * share * ratio))),
        )
    });
    Ok(Sensitivity::new(method, sample, response, costs.collect()))
}
