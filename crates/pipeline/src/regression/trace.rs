//! Follows a sample of the text through a model: the hidden state after each part, and where its tokens go.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Mutex;

use anyhow::Result;
use latentq_compute::Device;
use latentq_model::{Block, Model, Resident, Run, Tap};
use latentq_report::{Routing, mean};
use serde::{Deserialize, Serialize};

use super::exam::Exam;
use super::sketch::Sketch;
use crate::Events;
use crate::forward::pass::{batches, run_stage};

const TOKENS: usize = 2048;
const NUMBERS_PER_TOKEN: usize = 16;

/// The stages of each part of a model: the embedding, each layer, and the reading for the head.
pub fn parts(model: &Model) -> Vec<Range<usize>> {
    let stages: Vec<_> = (0..model.stages()).collect();
    let layer = |stage: &usize| model.sublayer(*stage).map(|sublayer| sublayer.layer);
    stages.chunk_by(|a, b| layer(a) == layer(b)).map(|run| run[0]..run[0] + run.len()).collect()
}

/// What one part did.
#[derive(Default, Serialize, Deserialize)]
pub struct Trace {
    hidden: Sketch,
    /// The experts of each token in turn.
    routes: Vec<u32>,
}

/// Counts a step for each stage.
pub fn follow(model: &Model, device: &Device, exam: &Exam, events: Events) -> Result<Vec<Trace>> {
    let (tokens, length) = exam.sample(TOKENS);
    let (mut streams, mut traces) = (batches(model, device, &tokens, length), Vec::new());
    for part in parts(model) {
        let routes = Mutex::new(Vec::new());
        let observer = |tap: Tap| {
            routes.lock().expect("no panic while locked").extend(tap.routes.iter().flat_map(|routes| &routes.experts));
            Ok(())
        };
        for stage in part {
            let resident = Resident::default();
            let run = Run { observer: Some(&observer), ..Run::new(model, device, &resident) };
            run_stage(run, stage, &mut streams)?;
            events.advance(1);
        }
        let mut trace = Trace { routes: routes.into_inner().expect("no panic while locked"), ..Trace::default() };
        streams.iter().try_for_each(|stream| trace.hidden.add_rows(device, stream.hidden(), NUMBERS_PER_TOKEN))?;
        traces.push(trace);
    }
    Ok(traces)
}

/// Token by token, since a few tokens with huge states would otherwise be all that counts.
pub fn hidden_error([before, after]: [&Trace; 2]) -> f64 {
    mean(before.hidden.errors(&after.hidden).map(|error| error * error)).sqrt()
}

/// Nothing, unless the block has routed experts.
pub fn routing(traces: [&Trace; 2], block: &Block) -> Option<Routing> {
    let Block::Moe(moe) = block else { return None };
    let [before, after] = traces.map(|trace| trace.routes.chunks(moe.selection.per_token));
    let kept = before.zip(after).map(|(before, after)| {
        let after: HashSet<_> = after.iter().collect();
        mean(before.iter().map(|expert| f64::from(u8::from(after.contains(expert)))))
    });
    let [source_load, candidate_load] = traces.map(|trace| {
        let mut load = vec![0; moe.experts.input.count];
        trace.routes.iter().for_each(|&expert| load[expert as usize] += 1);
        load
    });
    Some(Routing { agreement: mean(kept), source_load, candidate_load, unreached_experts: None })
}
