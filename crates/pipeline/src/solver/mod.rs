//! The solver: from a unit's weights and what calibration saw of its inputs, to packed matrices.

mod experts;
mod feedback;
mod metric;
pub mod nearest;
mod piece;
mod recast;
mod unit_format;

use std::sync::Mutex;

use anyhow::Result;
use latentq_codec::{Format, Packed, Scalar};
use latentq_compute::{Device, Tensor};
use latentq_model::{Body, Id, Linear, Model, Unit};
use rayon::prelude::*;

use self::experts::{BankSolver, INPUT_DOUBT};
use self::feedback::Problem;
use self::metric::OutputMetric;
pub use self::piece::Piece;
pub use self::recast::is_recast;
use self::recast::recast;
pub use self::unit_format::UnitFormat;
use crate::forward::calibrate::{Evidence, Seen};
use crate::forward::footprint;
use crate::host::memory;

/// The rounded weights of some of a unit's experts. A unit without experts has just expert 0.
#[derive(Default)]
pub struct Solved {
    pub experts: Vec<usize>,
    /// For each of the unit's projections, the matrices of those experts.
    pub linears: Vec<Vec<Packed>>,
    /// Matrices that fell back to a plain scale search.
    pub failures: usize,
    /// The largest input of a bank's down matrices, if that was asked for.
    pub inner_amax: f32,
}

impl Solved {
    fn new(experts: &[usize]) -> Self {
        Self { experts: experts.to_vec(), ..Self::default() }
    }

    /// Each of its matrices, beside the unit's own.
    pub fn into_pieces(self, unit: &Unit) -> Vec<Piece<'_>> {
        let experts = &self.experts;
        let linears = unit.linears().into_iter();
        let matrices =
            linears.flat_map(|linear| experts.iter().flat_map(|&expert| linear.parts_of(expert..expert + 1)));
        matrices
            .zip(self.linears.into_iter().flatten())
            .map(|(matrix, weights)| Piece::Weights(matrix, weights))
            .collect()
    }

    /// The unit's projections with these experts replaced.
    pub fn into_swaps(batches: Vec<Self>, unit: &Unit) -> Result<Vec<(Id, Linear)>> {
        let linears = unit.linears();
        let mut parts: Vec<_> = linears.iter().map(|linear| linear.parts().to_vec()).collect();
        for batch in batches {
            for (parts, packed) in parts.iter_mut().zip(batch.linears) {
                let each = packed.len() / batch.experts.len();
                for (at, packed) in
                    batch.experts.iter().flat_map(|expert| expert * each..(expert + 1) * each).zip(packed)
                {
                    parts[at] = parts[at].replaced(packed)?;
                }
            }
        }
        Ok(linears
            .into_iter()
            .zip(parts)
            .map(|(linear, parts)| (linear.id, Linear::new(linear.count, parts)))
            .collect())
    }
}

enum Kind<'a> {
    Nearest,
    /// With its Hessian, and the tokens in that.
    Linear(&'a Device, &'a Tensor, usize),
    Bank(&'a Device, Box<BankSolver<'a>>),
}

/// Rounds one unit, to any format.
pub struct Solver<'a> {
    unit: &'a Unit,
    model: Scalar,
    kind: Kind<'a>,
}

impl<'a> Solver<'a> {
    pub fn nearest(unit: &'a Unit, model: Scalar) -> Self {
        Self { unit, model, kind: Kind::Nearest }
    }

    /// Without evidence, it rounds to nearest.
    pub fn new(model: &Model, device: &'a Device, unit: &'a Unit, evidence: Option<&'a Evidence>) -> Result<Self> {
        let kind = match (&unit.body, evidence) {
            (_, Some(Evidence { seen: Seen::Hessian(hessian), tokens, .. })) => Kind::Linear(device, hessian, *tokens),
            (Body::Bank(bank), Some(evidence @ Evidence { seen: Seen::Inputs(inputs), .. })) => {
                let metric = OutputMetric::of(model, device, unit, &evidence.typical_tokens)?;
                let mut solver =
                    BankSolver::new(device, bank, inputs, evidence.routes.as_ref(), &evidence.importance, metric)?;
                solver.measures_amax = evidence.amax.is_some();
                Kind::Bank(device, Box::new(solver))
            }
            _ => Kind::Nearest,
        };
        Ok(Self { unit, model: model.inventory.scalar(), kind })
    }

    /// The number of tokens that each expert was sent, where that is known.
    pub fn loads(&self) -> Option<Vec<usize>> {
        if let Kind::Bank(_, solver) = &self.kind { Some(solver.loads()) } else { None }
    }

    /// All of the unit's experts.
    pub fn experts(&self) -> Vec<usize> {
        (0..self.unit.linears()[0].count).collect()
    }

    /// Solves `experts`, and hands over the results as they come, from any thread.
    pub fn solve(
        &self,
        experts: Vec<usize>,
        format: UnitFormat,
        deliver: &(dyn Fn(Solved) -> Result<()> + Sync),
    ) -> Result<()> {
        if !is_recast(self.unit, format) {
            return self.round(experts, format, deliver);
        }
        let deliver = |solved: Solved| deliver(Solved { linears: recast(self.unit, &solved.experts)?, ..solved });
        match &self.kind {
            // Only solving runs the experts, and so finds the largest input of their down matrices.
            Kind::Bank(_, solver) if solver.measures_amax => self.round(experts, format, &deliver),
            _ => experts.par_iter().try_for_each(|&expert| deliver(Solved::new(&[expert]))),
        }
    }

    fn round(
        &self,
        mut experts: Vec<usize>,
        format: UnitFormat,
        deliver: &(dyn Fn(Solved) -> Result<()> + Sync),
    ) -> Result<()> {
        let weights = self.unit.size() / self.unit.linears()[0].count;
        match &self.kind {
            Kind::Nearest => experts.chunks(((1 << 26) / weights).max(1)).try_for_each(|experts| {
                let linears = format
                    .of(self.unit)
                    .map(|(linear, format)| nearest::round_experts(linear, experts, format, self.model));
                deliver(Solved { linears: linears.collect::<Result<_>>()?, ..Solved::new(experts) })
            }),
            Kind::Linear(device, hessian, tokens) => {
                let (linear, hessian) = (self.unit.linears()[0], device.copy(hessian.view())?);
                let doubts = vec![INPUT_DOUBT.after(*tokens as f32, linear.inputs())];
                let weights = linear.load(device, &[0])?;
                let solution = feedback::solve(
                    device,
                    Problem { weights: weights.view(), hessian, doubts, pull: None, metric: None },
                    format.first,
                    self.model,
                )?;
                let linears = vec![solution.pack(device, linear.parts().iter().map(|part| part.rows))?];
                deliver(Solved { linears, failures: solution.failures, ..Solved::new(&[0]) })
            }
            Kind::Bank(device, solver) => {
                // Experts of like load share a batch, so that little of it is padding.
                let loads = solver.loads();
                experts.sort_by_key(|&expert| std::cmp::Reverse(loads[expert]));
                let solve = |experts: &[usize]| deliver(solver.solve(experts, format, self.model)?);
                let fitting = |bytes: u64| (bytes / footprint::solving(self.unit)).max(1) as usize;
                let batch = if device.is_gpu() { fitting(device.working_memory() / 16) } else { 1 };
                let batches = Mutex::new(experts.chunks(experts.len().div_ceil(experts.len().div_ceil(batch))));
                let next = || batches.lock().expect("no panic while locked").next();
                let work = || std::iter::from_fn(next).try_for_each(solve);
                if !device.is_gpu() {
                    let workers = fitting(memory::spare_after(0)).min(rayon::current_num_threads());
                    return (0..workers).into_par_iter().try_for_each(|_| work());
                }
                // A second batch keeps the GPU busy while the first is on the host. It gets a plain thread, since one of
                // rayon's could steal the other batch while it holds the GPU's staging buffers.
                std::thread::scope(|scope| {
                    let other = scope.spawn(work);
                    work().and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                })
            }
        }
    }

    /// Rounds `experts`, even where they could be recast, and gives the projections to run in the unit's place.
    pub fn swaps(&self, experts: Vec<usize>, format: Format) -> Result<Vec<(Id, Linear)>> {
        let batches = Mutex::new(Vec::new());
        self.round(experts, UnitFormat::fitting(self.unit, format).unwrap_or(format.into()), &|solved| {
            batches.lock().expect("no panic while locked").push(solved);
            Ok(())
        })?;
        Solved::into_swaps(batches.into_inner().expect("no panic while locked"), self.unit)
    }
}
