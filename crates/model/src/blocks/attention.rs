//! Grouped-query attention.

use std::sync::Arc;

use anyhow::Result;
use latentq_compute::{Function, Tensor, Update, View};

use super::rope::Rotations;
use super::{Norm, Rope};
use crate::cache::{Sequences, attend_to_pasts};
use crate::{Linear, Run, Vector};

/// What attention layers hand on to later ones within a pass.
#[derive(Clone, Default)]
pub(crate) struct Carried {
    /// Under value residuals, the first layer's values.
    pub first_values: Option<Arc<Tensor>>,
    rotations: Option<Rotations>,
}

/// An attention layer's part in value residuals.
pub enum ValueResidual {
    /// Its values are kept for later layers.
    First,
    /// It mixes the first layer's values and its own, with these two weights.
    Later(Vector),
}

/// Causal attention in which runs of query heads share a key head.
pub struct Attention {
    /// Queries, keys and values.
    pub input: Linear,
    /// The output projection.
    pub output: Linear,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub key_heads: usize,
    /// The width of every head.
    pub head_width: usize,
    /// Whether each query is followed by a sigmoid gate on its head's result.
    pub gated: bool,
    /// Norms on each query and each key.
    pub head_norms: Option<[Norm; 2]>,
    /// The position embedding.
    pub rope: Option<Rope>,
    /// The factor on scores.
    pub scale: f32,
    /// Its part in value residuals.
    pub value_residual: Option<ValueResidual>,
}

impl Attention {
    pub(crate) fn forward(
        &self,
        run: &Run,
        x: View,
        sequences: &mut Sequences,
        carried: &mut Carried,
    ) -> Result<Tensor> {
        let (device, width, projected) = (run.device, self.head_width, run.project(&self.input, x)?);
        let query_width = if self.gated { 2 * width } else { width };
        let [queries, keys, values] =
            projected.view().split([self.heads * query_width, self.key_heads * width, self.key_heads * width]);
        let queries = queries.heads(query_width);
        let mut positioned = |side: usize, x: View| {
            let mut x = self.head_norms.as_ref().map_or_else(|| device.copy(x), |norms| norms[side].apply(run, x))?;
            self.rope.iter().try_for_each(|rope| rope.apply(run, &mut x, sequences, &mut carried.rotations))?;
            anyhow::Ok(x)
        };
        let (rotated, keys) = (positioned(0, queries.columns(0..width))?, positioned(1, keys.heads(width))?);
        let mixed = match &self.value_residual {
            Some(ValueResidual::First) => Some(carried.first_values.insert(Arc::new(device.copy(values)?)).clone()),
            Some(ValueResidual::Later(shares)) => {
                let (shares, first) =
                    (shares.values()?, carried.first_values.as_ref().expect("the first layer has run"));
                let mut mixed = device.apply(Function::Times(shares[1]), values)?;
                device.add(mixed.view_mut(), shares[0], first.view())?;
                Some(Arc::new(mixed))
            }
            None => None,
        };
        let values = mixed.as_deref().map_or(values, Tensor::view);
        let mut attended = if sequences.pasts.is_empty() {
            device.attend(rotated.view(), keys.view(), values.heads(width), sequences.length, self.scale)?
        } else {
            let rows = sequences.remember(device, [keys.view().joined(), values])?.into_iter();
            let pasts: Vec<_> =
                rows.map(|rows| rows.split([values.width(); 2]).map(|side| side.heads(width))).collect();
            attend_to_pasts(device, rotated.view(), &pasts, self.scale)?
        };
        if self.gated {
            device.update(
                attended.view_mut(),
                Update::Multiply,
                Function::Sigmoid(1.0),
                queries.columns(width..query_width),
            )?;
        }
        run.project(&self.output, attended.view().joined())
    }
}
