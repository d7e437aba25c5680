//! Swaps each unit in each format and reruns the model: the check on predictions.

use anyhow::Result;
use latentq_codec::Format;

use super::sweep::{Sweep, Trial};
use super::{Response, Sensitivity, UnitCosts, fitting};

pub fn swap_and_rerun(sweep: &Sweep, formats: &[Format]) -> Result<Sensitivity> {
    let Sweep { model, sample, units, method, .. } = *sweep;
    let mut trials: Vec<Trial> =
        units.iter().flat_map(|&unit| fitting(unit, formats).map(move |format| vec![(unit, format)])).collect();
    let in_first_format = |trial: &Trial| {
        trial[0].0.role == model.inventory.bulk_role() && fitting(trial[0].0, formats).next() == Some(trial[0].1)
    };
    trials.push(trials.iter().filter(|trial| in_first_format(trial)).flatten().copied().collect());
    let mut kls = sweep.run(
        &trials,
        &mut |stage, unit, format| stage.solver(unit).and_then(|solver| solver.swaps(solver.experts(), format)),
        &mut |_| Ok(()),
    )?;
    let whole = kls.pop().unwrap_or_default();
    let parts: Vec<_> =
        trials.iter().zip(&kls).filter(|(trial, _)| in_first_format(trial)).map(|(_, kl)| *kl).collect();
    let mut kls = kls.into_iter();
    let costs =
        units.iter().map(|unit| UnitCosts::new(&model.inventory, unit, fitting(unit, formats).zip(&mut kls))).collect();
    Ok(Sensitivity { exact: true, ..Sensitivity::new(method, sample, Response::fit(&parts, whole), costs) })
}
