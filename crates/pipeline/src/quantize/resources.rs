//! Checks, before a plan is carried out, that the memory and the disk will do.

use anyhow::Result;

use super::parts::Part;
use super::work::Work;
use super::workbench::Workbench;
use crate::Step;
use crate::forward::calibrate::Spilling;
use crate::forward::footprint;
use crate::host::files::{allocated, require_space};
use crate::host::memory;
use crate::output::{Destination, changed};
use crate::plan::Plan;

pub fn require(
    destination: &Destination,
    workbench: Option<&Workbench>,
    plan: &Plan,
    work: &Work,
    step: Step,
) -> Result<()> {
    let units: Vec<_> = changed(destination.inventory, &plan.formats).map(|(unit, _)| unit).collect();
    let (needed, spilled) = workbench.map_or((footprint::nearest(units.iter().copied()), 0), |workbench| {
        let (Workbench { model, device, texts, spill_folder }, windows) = (workbench, &workbench.texts.calibration);
        let solving = footprint::calibration(model, device, windows.length, &units);
        let spilling = Spilling::choose(model, device, windows.tokens.len(), &units, solving, spill_folder);
        (solving.max(footprint::scoring(model, device, texts.held_out.length, 2)), spilling.bytes)
    });
    memory::require(needed, "quantizing this model")?;

    let root = work.staging.root();
    let spill_folder = workbench.map_or(root, |workbench| &workbench.spill_folder);
    let output = plan.bytes.saturating_sub(allocated(&work.staging.folder()));
    let kept = match step {
        // Tasks store every rounded unit, and assembling stores it again.
        Step::Plan => {
            let rounded = plan.choices.iter().filter(|choice| !choice.copied).map(|choice| choice.bytes);
            output + rounded.sum::<u64>().saturating_sub(Part::bytes_in(work))
        }
        Step::Solve { .. } => 0,
        Step::Assemble { .. } => return require_space(root, output),
        Step::Whole => output,
    };
    match spill_folder == root {
        true => require_space(root, kept + spilled),
        false => require_space(root, kept).and(require_space(spill_folder, spilled)),
    }
}
