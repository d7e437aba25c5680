//! Estimates of the host memory that each kind of work takes, whatever the amount of text.

use latentq_compute::Device;
use latentq_model::{Body, Model, Role, Unit};

use super::pass::{batch_tokens, logit_step};

const F32: u64 = size_of::<f32>() as u64;
/// Results on their way from a GPU, and the rounded weights that wait for the disk.
const IN_TRANSIT: u64 = 256 << 20;

fn experts(unit: &Unit) -> u64 {
    unit.linears()[0].count as u64
}

fn stages(model: &Model) -> impl Iterator<Item = &[Unit]> {
    model.inventory.units.chunk_by(|a, b| a.stage == b.stage).filter(|stage| stage[0].layer.is_some())
}

/// Whether the forward pass takes a unit's experts a run at a time, since they do not fit together.
pub fn goes_by_runs(unit: &Unit, device: &Device) -> bool {
    matches!(&unit.body, Body::Bank(bank) if bank.goes_by_runs(device))
}

/// One stage's weights and one batch in flight.
fn forward(model: &Model, device: &Device, stage: &[Unit], length: usize) -> u64 {
    let loaded = |unit: &Unit| match goes_by_runs(unit, device) {
        true => (device.working_memory() / 64).max(unit.size() as u64 / experts(unit)),
        false => unit.size() as u64,
    };
    let in_flight = (batch_tokens(model, device, length) * model.widest_activation()) as u64 / 2;
    (stage.iter().map(loaded).sum::<u64>() + in_flight) * F32
}

/// Running `models` models side by side on sequences of `length` tokens, as far as their logits.
pub fn scoring(model: &Model, device: &Device, length: usize, models: u64) -> u64 {
    if device.is_gpu() {
        return IN_TRANSIT;
    }
    let logits = logit_step(model, device).min(batch_tokens(model, device, length)) * model.vocabulary();
    let heads = models * (model.network.head.size() + logits) as u64 * F32;
    stages(model).map(|stage| forward(model, device, stage, length)).fold(heads, u64::max)
}

/// Rounding to nearest: a fused group's codes, as bands and joined.
pub fn nearest<'a>(units: impl IntoIterator<Item = &'a Unit>) -> u64 {
    units.into_iter().map(|unit| 3 * unit.size() as u64 / experts(unit)).max().unwrap_or(0)
}

/// Solving one expert of a unit, or all of any other unit.
pub fn solving(unit: &Unit) -> u64 {
    let squares: usize = unit.linears().iter().map(|linear| linear.inputs().pow(2)).sum();
    (3 * squares as u64 + 5 * unit.size() as u64 / experts(unit)) * F32
}

/// Taking windows of `length` tokens through the model and solving `units`, with the activations on the disk.
pub fn calibration(model: &Model, device: &Device, length: usize, units: &[&Unit]) -> u64 {
    let (solved, plain): (Vec<&Unit>, _) = units.iter().partition(|unit| unit.learns_from_text());
    if device.is_gpu() {
        return IN_TRANSIT + nearest(plain);
    }
    let of_stage = |stage: &[Unit]| {
        let here = || solved.iter().filter(|unit| unit.stage == stage[0].stage);
        let hessian = |unit: &&Unit| if let Body::Linear(linear) = &unit.body { linear.inputs().pow(2) } else { 0 };
        let busiest = here().map(|unit| solving(unit)).fold(forward(model, device, stage, length), u64::max);
        busiest + here().map(hessian).sum::<usize>() as u64 * F32
    };
    stages(model).map(of_stage).fold(nearest(plain), u64::max)
}

/// What measuring `units` takes beyond calibrating for them: two stages' stand-ins, and one's on the device.
pub fn stand_ins(device: &Device, units: &[&Unit]) -> u64 {
    let of_unit = |unit: &&Unit| {
        let is_loaded = !device.is_gpu() && !goes_by_runs(unit, device) && unit.role != Role::Embedding;
        unit.size() as u64 * 9 / 8 + if is_loaded { unit.size() as u64 * F32 / 2 } else { 0 }
    };
    units.chunk_by(|a, b| a.stage == b.stage).map(|stage| stage.iter().map(of_unit).sum()).max().unwrap_or(0)
}

/// What grows with the text: the streams at their widest, and the inputs that the solver needs of one stage.
pub fn activations(model: &Model, tokens: usize, units: &[&Unit]) -> [u64; 2] {
    let kept = |unit: &&Unit| if let Body::Bank(bank) = &unit.body { bank.width() } else { 0 };
    let inputs = units.chunk_by(|a, b| a.stage == b.stage).map(|stage| stage.iter().map(kept).sum()).max();
    [crate::forward::pass::stream_width(model), inputs.unwrap_or(0)].map(|width: usize| (tokens * width) as u64 * F32)
}
