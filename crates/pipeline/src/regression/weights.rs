//! Sketches every matrix, so that a broken one stands out even where the text hardly uses it.

use anyhow::Result;
use latentq_compute::Device;
use latentq_model::{Model, Role, Unit};
use latentq_report::UnitDrift;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::sketch::Sketch;
use crate::Events;

/// With 8 × 8 numbers, one matrix's error is known to within about a tenth of itself.
const SIDE: usize = 8;

#[derive(Serialize, Deserialize)]
pub struct UnitSketch {
    name: String,
    /// For each of an expert's matrices, an item for each expert.
    matrices: Vec<Sketch>,
}

fn sketch_unit(unit: &Unit, device: &Device) -> Result<UnitSketch> {
    let mut matrices = Vec::new();
    for linear in unit.linears() {
        let (experts, parts): (Vec<_>, _) = ((0..linear.count).collect(), linear.parts_of(0..1));
        let at_once = (device.working_memory() as usize / 64 / (linear.size() / linear.count)).max(1);
        let mut sketches = vec![Sketch::default(); parts.len()];
        for experts in experts.chunks(at_once) {
            let (weights, mut end) = (linear.load(device, experts)?, 0);
            for (part, sketch) in parts.iter().zip(&mut sketches) {
                end += part.rows;
                sketch.add_matrices(device, weights.view().rows(end - part.rows..end), SIDE)?;
            }
        }
        matrices.extend(sketches);
    }
    Ok(UnitSketch { name: unit.name.clone(), matrices })
}

/// Counts a step for each unit.
pub fn sketch(model: &Model, device: &Device, events: Events) -> Result<Vec<UnitSketch>> {
    let each = model.inventory.units.iter().map(|unit| {
        let sketch = sketch_unit(unit, device)?;
        // While the pages are in memory, so that the fingerprint need not map the whole checkpoint at once.
        let tensors: Vec<_> = unit.matrices().flat_map(|matrix| matrix.tensors()).collect();
        tensors.chunk_by(|a, b| a.name() == b.name()).par_bridge().for_each(|same| _ = same[0].digest());
        model.inventory.checkpoint.release_pages();
        events.advance(1);
        Ok(sketch)
    });
    each.collect()
}

/// `unit` is the candidate's.
pub fn compare([before, after]: [&UnitSketch; 2], unit: &Unit) -> UnitDrift {
    let pairs = || before.matrices.iter().zip(&after.matrices);
    let errors = pairs().flat_map(|(before, after)| before.errors(after).enumerate());
    let (expert, worst_error) = errors.max_by(|(_, a), (_, b)| a.total_cmp(b)).unwrap_or_default();
    UnitDrift {
        unit: before.name.clone(),
        role: unit.role.to_string(),
        format: unit.first().format_name(),
        bytes: unit.bytes(),
        error: Sketch::total_error(pairs()),
        worst_error,
        worst_expert: (unit.role == Role::Experts && worst_error > 0.0).then_some(expert),
    }
}
