//! Norms, and how a sublayer reads the residual stream.

use anyhow::Result;
use latentq_compute::{Tensor, View};

use crate::{Run, Stream, Vector};

/// `(offset + weight) ⊙ x / rms(x)`.
#[derive(Clone, Debug)]
pub struct Norm {
    /// The stored weights.
    pub weight: Vector,
    /// What is added to the mean square.
    pub epsilon: f32,
    /// What is added to the weights.
    pub offset: f32,
}

impl Norm {
    /// The factor on each channel.
    pub fn gains(&self) -> Result<Vec<f32>> {
        Ok(self.weight.values()?.into_iter().map(|weight| weight + self.offset).collect())
    }

    /// Normalizes each row. Weights that are longer than a row cover each matrix's rows in turn.
    pub(crate) fn apply(&self, run: &Run, x: View) -> Result<Tensor> {
        let gains = run.constant(self.weight.id, self.weight.tensor.spec.shape[0] / x.width(), || self.gains())?;
        run.device.normalize(x, gains.view(), self.epsilon)
    }
}

/// A norm of the stream or, under attention residuals, of a learned mix of its blocks.
pub struct Reader {
    /// The norm.
    pub norm: Norm,
    /// The norm and the projection that score each block.
    pub depth_query: Option<(Norm, Vector)>,
}

impl From<Norm> for Reader {
    fn from(norm: Norm) -> Self {
        Self { norm, depth_query: None }
    }
}

impl Reader {
    pub(crate) fn read(&self, run: &Run, stream: &Stream) -> Result<Tensor> {
        let Some((norm, projection)) = self.depth_query.as_ref().filter(|_| !stream.frozen.is_empty()) else {
            return self.norm.apply(run, stream.hidden());
        };
        let query = run.constant(projection.id, 1, || {
            Ok(norm.gains()?.iter().zip(projection.values()?).map(|(a, b)| a * b).collect())
        })?;
        let sources: Vec<_> = stream.frozen.iter().map(|block| block.view()).chain([stream.hidden()]).collect();
        self.norm.apply(run, run.device.mix_depths(&sources, query.view(), norm.epsilon)?.view())
    }
}
