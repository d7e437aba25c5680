//! The steps into which a run can be divided, for several GPUs or machines that share a disk.

use latentq_model::Unit;

/// A share of the work of `quantize`. Every step is given the same source, output and recipe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// All of it.
    Whole,
    /// Measure sensitivity, and fix the plan.
    Plan,
    /// Round some of the layers. Tasks depend on nothing but the plan.
    Solve {
        /// Which task this is, from 0.
        task: usize,
        /// How many there are.
        tasks: usize,
    },
    /// Check what the tasks left, and write, validate and score the output.
    Assemble {
        /// How many tasks there were.
        tasks: usize,
    },
}

impl Step {
    pub(crate) fn plans(self) -> bool {
        matches!(self, Self::Whole | Self::Plan)
    }

    pub(crate) fn task(self) -> Option<usize> {
        if let Self::Solve { task, .. } = self { Some(task) } else { None }
    }
}

/// The task of each unit. A task's units are neighbours, so it can stop its forward pass after the last of them.
pub(crate) fn assign(units: &[&Unit], tasks: usize) -> Vec<usize> {
    let weight = |units: &[&Unit]| units.iter().map(|unit| unit.size() as u128).sum::<u128>();
    let (total, mut before) = (weight(units), 0);
    let layers = units.chunk_by(|a, b| a.layer.is_some() && a.layer == b.layer).flat_map(|layer| {
        let middle = before + weight(layer) / 2;
        before += weight(layer);
        std::iter::repeat_n((middle * tasks as u128 / total) as usize, layer.len())
    });
    layers.collect()
}
