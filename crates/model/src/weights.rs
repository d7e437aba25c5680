//! Handles on weights that have not been loaded.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use latentq_checkpoint::{self as checkpoint, Matrix};
use latentq_codec::Stored;
use latentq_compute::{Device, Lender, Tensor, Weights};
use rayon::prelude::*;

/// Tells weights apart within this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(pub(crate) u64);

impl Id {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// Matrices that read one input and run as one product, for each of a stack of experts.
#[derive(Clone, Debug)]
pub struct Linear {
    /// Its identity.
    pub id: Id,
    /// Experts in the stack. Anything else is a stack of one.
    pub count: usize,
    parts: Arc<[Matrix]>,
}

impl Linear {
    /// `parts` holds each expert's matrices in turn.
    pub fn new(count: usize, parts: Vec<Matrix>) -> Self {
        assert!(!parts.is_empty() && parts.len().is_multiple_of(count));
        Self { id: Id::new(), count, parts: parts.into() }
    }

    /// All of its matrices.
    pub fn parts(&self) -> &[Matrix] {
        &self.parts
    }

    /// The matrices of some experts.
    pub fn parts_of(&self, experts: Range<usize>) -> &[Matrix] {
        let each = self.parts.len() / self.count;
        &self.parts[experts.start * each..experts.end * each]
    }

    /// The width of its input.
    pub fn inputs(&self) -> usize {
        self.parts[0].columns
    }

    /// The width of one expert's output.
    pub fn outputs(&self) -> usize {
        self.parts_of(0..1).iter().map(|part| part.rows).sum()
    }

    /// The number of weights in all experts.
    pub fn size(&self) -> usize {
        self.count * self.outputs() * self.inputs()
    }

    fn weights(&self, experts: &[usize]) -> Result<Vec<checkpoint::Weights>> {
        let parts = experts.par_iter().flat_map_iter(|&expert| self.parts_of(expert..expert + 1));
        parts.map(Matrix::weights).collect::<Vec<_>>().into_iter().collect()
    }

    /// The weights of some experts, as `[experts, outputs, inputs]`.
    pub fn load(&self, device: &Device, experts: &[usize]) -> Result<Tensor> {
        let weights = self.weights(experts)?;
        let pieces: Vec<_> = weights.iter().map(|weights| weights.stored()).collect();
        device.load([experts.len(), self.outputs(), self.inputs()], &pieces)
    }

    /// The same, ready to multiply as they are stored.
    pub(crate) fn hold(&self, device: &Device, experts: Range<usize>) -> Result<Weights> {
        let (shape, weights) =
            ([experts.len(), self.outputs(), self.inputs()], self.weights(&Vec::from_iter(experts))?);
        device.hold(shape, weights.into_iter().map(|weights| Box::new(Lent(weights)) as _).collect())
    }
}

struct Lent(checkpoint::Weights);

impl Lender for Lent {
    fn stored(&self) -> Stored<'_> {
        self.0.stored()
    }
}

/// A small tensor that is never quantized.
#[derive(Clone, Debug)]
pub struct Vector {
    /// Its identity.
    pub id: Id,
    /// Where it is stored.
    pub tensor: Arc<checkpoint::Tensor>,
}

impl Vector {
    /// Its values.
    pub fn values(&self) -> Result<Vec<f32>> {
        self.tensor.values()
    }
}
