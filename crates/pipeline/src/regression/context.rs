//! Drift along one long sequence, in the predictions and in each recurrent state.

use std::ops::Range;
use std::sync::Mutex;

use anyhow::Result;
use latentq_compute::{Device, Divergence, Scan};
use latentq_model::{Model, Resident, Run, Stream};
use latentq_report::{LongContext, Span, StateDrift};
use serde::{Deserialize, Serialize};

use super::exam::hash;
use super::sketch::Sketch;
use crate::Events;
use crate::forward::compare::{mean_kl, top1};
use crate::forward::pass::run_stage;

/// The first span, and the runs that the gate pairs.
const STRETCH: usize = 128;
const SIDE: usize = 16;

/// One layer's state at the end of each span, with an item for each head.
#[derive(Serialize, Deserialize)]
pub struct States {
    layer: usize,
    at_ends: Vec<Sketch>,
}

fn spans(length: usize) -> impl Iterator<Item = Range<usize>> {
    let next = move |last: &Range<usize>| (last.end < length).then(|| last.end..length.min(2 * last.end));
    std::iter::successors(Some(0..STRETCH.min(length)), next)
}

/// Runs one sequence's recurrence again a span at a time, since a scan gives only its last state.
fn states_at_ends(device: &Device, whole: Scan) -> Result<Vec<Sketch>> {
    let mut states = device.zeros(whole.state_shape())?;
    let each = spans(whole.length).map(|span| {
        let [queries, keys, values, log_decay] =
            [whole.queries, whole.keys, whole.values, whole.log_decay].map(|operand| operand.matrices(span.clone()));
        let strength = whole.strength.map(|strength| strength.matrices(span.clone()));
        device.scan(Scan { queries, keys, values, log_decay, strength, length: span.len() }, &mut states)?;
        let mut sketch = Sketch::default();
        sketch.add_matrices(device, states.view(), SIDE).map(|()| sketch)
    });
    each.collect()
}

/// Takes the sequence through the model, and counts a step for each stage.
pub fn follow(model: &Model, device: &Device, tokens: &[u32], events: Events) -> Result<(Vec<States>, Stream)> {
    let (states, mut stream) = (Mutex::new(Vec::new()), Stream::new(tokens, tokens.len()));
    for stage in 0..model.stages() {
        let (layer, resident) = (model.sublayer(stage).map_or(0, |sublayer| sublayer.layer), Resident::default());
        let observer = |scan: Scan| {
            let at_ends = states_at_ends(device, scan)?;
            states.lock().expect("no panic while locked").push(States { layer, at_ends });
            Ok(())
        };
        run_stage(Run { scan_observer: Some(&observer), ..Run::new(model, device, &resident) }, stage, [&mut stream])?;
        events.advance(1);
    }
    Ok((states.into_inner().expect("no panic while locked"), stream))
}

pub fn compare(tokens: &[u32], positions: &[Divergence], states: Option<[&[States]; 2]>) -> LongContext {
    let span = |span: Range<usize>| {
        let within = &positions[span.clone()];
        Span { start: span.start, end: span.end, kl: mean_kl(within), top1: top1(within) }
    };
    let drift = |(before, after): (&States, &States)| StateDrift {
        layer: before.layer,
        errors: before.at_ends.iter().zip(&after.at_ends).map(|pair| Sketch::total_error([pair])).collect(),
    };
    LongContext {
        text_hash: hash(tokens),
        spans: spans(tokens.len()).map(span).collect(),
        states: states.into_iter().flat_map(|[before, after]| before.iter().zip(after)).map(drift).collect(),
        stretches: positions.chunks(STRETCH).map(mean_kl).collect(),
    }
}

#[cfg(test)]
mod tests {
    use latentq_compute::Precision;

    use super::*;

    #[test]
    fn a_state_is_carried_from_span_to_span() -> Result<()> {
        // With keys of one and no decay, a state is the sum of the values so far.
        let (device, length) = (Device::cpu(Precision::Exact), 300);
        let tensor =
            |value: fn(usize) -> f32| device.upload([length, 1, 1], &(0..length).map(value).collect::<Vec<_>>());
        let (ones, zeros, with_a_blip) =
            (tensor(|_| 1.0)?, tensor(|_| 0.0)?, tensor(|at| if at == 200 { 31.0 } else { 1.0 })?);
        let [before, after] = [&ones, &with_a_blip].map(|values| {
            let (keys, values, log_decay) = (ones.view(), values.view(), zeros.view());
            states_at_ends(&device, Scan { queries: keys, keys, values, log_decay, strength: None, length }).unwrap()
        });
        assert_eq!(spans(length).collect::<Vec<_>>(), [0..128, 128..256, 256..300]);
        for (at, expected) in [0.0, 30.0 / 256.0, 30.0 / 300.0].into_iter().enumerate() {
            assert!((Sketch::total_error([(&before[at], &after[at])]) - expected).abs() < 1e-6);
        }
        Ok(())
    }
}
