//! Checks, before a plan is carried out, that the memory and the disk will do.

use anyhow::Result;

use crate::bench::Bench;
use crate::calibrate::Spilling;
use crate::destination::Destination;
use crate::output::changed;
use crate::parts::Part;
use crate::plan::Plan;
use crate::staging::{allocated, require_space};
use crate::work::Work;
use crate::{Step, footprint, memory};

pub fn require(destination: &Destination, bench: Option<&Bench>, plan: &Plan, work: &Work, step: Step) -> Result<()> {
    let units: Vec<_> = changed(destination.inventory, &plan.formats).map(|(unit, _)| unit).collect();
    let (needed, spilled) = bench.map_or((footprint::nearest(units.iter().copied()), 0), |bench| {
        let (Bench { model, device, texts }, windows) = (bench, &bench.texts.calibration);
        let solving = footprint::calibration(model, device, windows.length, &units);
        let spilling = Spilling::choose(model, device, windows.tokens.len(), &units, solving);
        (solving.max(footprint::scoring(model, device, texts.held_out.length, 2)), spilling.bytes)
    });
    memory::require(needed, "quantizing this model")?;

    let (root, spill_folder) = (work.staging.root(), memory::spill_folder());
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
        false => require_space(root, kept).and(require_space(&spill_folder, spilled)),
    }
}
