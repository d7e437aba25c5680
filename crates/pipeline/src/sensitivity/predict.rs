//! Predicts every unit's cost in every format from one perturbed stream for each stage.
//!
//! The stream gives the stage's KL for each unit of output error. A unit's own error comes from rerunning only its
//! stage, the solver's gain from solving a few experts, and the ratios between formats from a sample of rows.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;
use latentq_codec::{Format, Scalar};
use latentq_model::{Id, Linear, Role, Unit};

use super::stand_ins::{PROBE_FORMAT, StandIns};
use super::sweep::{Stage, Swaps, Sweep, Trial};
use super::{Response, Sensitivity, UnitCosts, fitting};
use crate::Method;
use crate::solver::Solver;
use crate::solver::nearest::relative_error;

/// The error of each format on some of the unit's rows, over that of the probe's format.
fn format_ratios(unit: &Unit, formats: &[Format], model: Scalar) -> Result<Vec<(Format, f64)>> {
    const WEIGHTS: usize = 1 << 16;
    let mut samples = Vec::new();
    for linear in unit.linears() {
        let (parts, columns) = (linear.parts(), linear.inputs());
        let row = |at: usize| {
            let (part, row) = (&parts[at * 7 % parts.len()], at * 7919);
            Ok(part.weights()?.stored().rows(row % part.rows..row % part.rows + 1, columns).to_vec())
        };
        samples.push(((0..WEIGHTS.div_ceil(columns)).map(row).collect::<Result<Vec<_>>>()?.concat(), columns));
    }
    let error = |format: Format| -> f64 {
        let errors = samples
            .iter()
            .filter_map(|(values, columns)| Some(relative_error(values, *columns, format.for_rows(*columns)?, model)));
        errors.sum()
    };
    let probe = error(PROBE_FORMAT).max(f64::MIN_POSITIVE);
    Ok(fitting(unit, formats).map(|format| (format, error(format) / probe)).collect())
}

/// The solver's error over that of nearest rounding, on a few experts.
fn solver_gain(stage: &Stage, unit: &Unit, solver: &Solver, model: Scalar) -> Result<f64> {
    let loads = solver.loads().unwrap_or_default();
    // In a quarter of the text, the busiest experts see about what a typical one sees in all of it.
    let (mut experts, sinks) = (solver.experts(), stage.sink_experts(unit));
    experts.retain(|expert| !sinks.contains(expert) || sinks.len() == loads.len());
    experts.sort_by_key(|&expert| std::cmp::Reverse(loads[expert]));
    experts.truncate((loads.len() / 16).clamp(2, 16));
    let plain = stage.error_once(&Solver::nearest(unit, model).swaps(experts.clone(), PROBE_FORMAT)?)?;
    Ok(if plain > 0.0 { stage.error_once(&solver.swaps(experts, PROBE_FORMAT)?)? / plain } else { 1.0 })
}

/// Nearest rounding harms the experts behind attention's sinks out of all proportion, and the solver does not.
fn with_sinks_solved(stage: &Stage, unit: &Unit, solver: &Solver, nearest: Swaps) -> Result<Swaps> {
    let sinks = stage.sink_experts(unit);
    if sinks.is_empty() {
        return Ok(nearest);
    }
    let solved = solver.swaps(sinks.clone(), PROBE_FORMAT)?;
    let merge = |((id, nearest), (_, solved)): ((Id, Linear), (Id, Linear))| {
        let pick =
            |expert: usize| if sinks.contains(&expert) { &solved } else { &nearest }.parts_of(expert..expert + 1);
        (id, Linear::new(nearest.count, (0..nearest.count).flat_map(pick).cloned().collect()))
    };
    Ok(nearest.into_iter().zip(solved).map(merge).collect())
}

/// The last of two projections' share of the errors that each causes alone.
fn last_share(stage: &Stage, swaps: &Swaps) -> Result<f64> {
    let (first, last) = (stage.error(&swaps[..1])?, stage.error(&swaps[1..])?);
    Ok(last / (first + last).max(f64::MIN_POSITIVE))
}

pub fn predict(sweep: &Sweep, formats: &[Format]) -> Result<Sensitivity> {
    let Sweep { model, sample, units, method, .. } = *sweep;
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

    // A single matrix or MLP is cheap to solve, and its errors then have the right shape as well as the right size.
    let learns = |unit: &Unit| method == Method::Calibrated && unit.learns_from_text();
    let is_solved = |unit: &Unit| learns(unit) && unit.linears()[0].count == 1;
    let nearest = StandIns::new(&units.iter().copied().filter(|unit| !is_solved(unit)).collect::<Vec<_>>(), scalar);
    let solved = RefCell::new(HashMap::<Id, Swaps>::new());
    let gains = RefCell::new(HashMap::<Id, f64>::new());
    let stand_in = |stage: &Stage, unit: &Unit| {
        let known = solved.borrow().get(&unit.id()).cloned();
        match known {
            Some(swaps) => Ok(swaps),
            None if is_solved(unit) => stage.solver(unit)?.swaps(vec![0], PROBE_FORMAT),
            None => {
                let needs_gain = learns(unit) && !gains.borrow().contains_key(&unit.id());
                if !needs_gain && stage.sink_experts(unit).is_empty() {
                    return nearest.of(unit);
                }
                let solver = stage.solver(unit)?;
                if needs_gain {
                    gains.borrow_mut().insert(unit.id(), solver_gain(stage, unit, &solver, scalar)?);
                }
                with_sinks_solved(stage, unit, &solver, nearest.of(unit)?)
            }
        }
    };
    let mut round = |stage: &Stage, unit: &Unit, _| {
        let swaps = stand_in(stage, unit)?;
        solved.borrow_mut().retain(|id, _| units.iter().any(|other| other.id() == *id && other.stage == unit.stage));
        solved.borrow_mut().insert(unit.id(), swaps.clone());
        Ok(swaps)
    };
    // Each unit's error as a share of the error in its stage's stream.
    let (mut shares, may_mix) = (HashMap::new(), formats.iter().any(|format| Format::GGUF.contains(format)));
    let mut visit = |stage: &Stage| {
        let Some(trial) = trials[1..].iter().find(|trial| trial[0].0.stage == stage.index) else { return Ok(()) };
        let probe = trial.iter().map(|(unit, _)| stand_in(stage, unit)).collect::<Result<Vec<_>>>()?.concat();
        let here: Vec<_> = units.iter().filter(|unit| unit.stage == stage.index).collect();
        let probe_error = if here.len() > 1 { stage.error(&probe)?.max(f64::MIN_POSITIVE) } else { 1.0 };
        for unit in here {
            let is_probe = trial.len() == 1 && trial[0].0.id() == unit.id();
            let share = if is_probe { 1.0 } else { stage.error(&stand_in(stage, unit)?)? / probe_error };
            let gain = gains.borrow().get(&unit.id()).copied().unwrap_or(1.0);
            let last = (may_mix && unit.linears().len() > 1).then(|| last_share(stage, &stand_in(stage, unit)?));
            shares.insert(unit.id(), (share * gain, last.transpose()?, format_ratios(unit, formats, scalar)?));
        }
        Ok(())
    };
    let kls = sweep.run(&trials, &mut round, &mut visit)?;

    let singles = || trials.iter().zip(&kls).skip(1);
    let response =
        Response::fit(&singles().filter(|(trial, _)| is_bulk(trial)).map(|(_, kl)| *kl).collect::<Vec<_>>(), kls[0]);
    let stage_damage: HashMap<_, _> = singles().map(|(trial, kl)| (trial[0].0.stage, response.damage(*kl))).collect();
    let costs = units.iter().map(|unit| {
        let (share, last_share, ratios) = &shares[&unit.id()];
        let kls =
            ratios.iter().map(|&(format, ratio)| (format, response.kl(stage_damage[&unit.stage] * share * ratio)));
        UnitCosts { last_share: *last_share, ..UnitCosts::new(&model.inventory, unit, kls) }
    });
    Ok(Sensitivity::new(method, sample, response, costs.collect()))
}
