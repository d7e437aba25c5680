//! A mixture of experts.

use anyhow::Result;
use latentq_compute::{Function, Routing, Selection, Tensor, Update, View};

use super::{Bank, Norm};
use crate::{Linear, Run, Vector};

/// The narrower space in which routed experts work.
pub struct Latent {
    /// Into it.
    pub down: Linear,
    /// On the experts' weighted sum.
    pub norm: Option<Norm>,
    /// Out of it.
    pub up: Linear,
}

/// An MLP that every token goes through.
pub struct SharedExperts {
    /// The MLP.
    pub mlp: Bank,
    /// The logit of a gate on its result.
    pub gate: Option<Linear>,
}

/// Routed experts, and shared ones beside them.
pub struct Moe {
    /// A logit for each expert.
    pub router: Linear,
    /// Added to scores for the choice only.
    pub choice_bias: Option<Vector>,
    /// How experts are chosen and weighed.
    pub selection: Selection,
    /// The routed experts.
    pub experts: Bank,
    /// Their space, unless it is the residual stream's.
    pub latent: Option<Latent>,
    /// The shared experts.
    pub shared: Option<SharedExperts>,
}

impl Moe {
    pub(crate) fn forward(&self, run: &Run, x: View) -> Result<(Tensor, Routing)> {
        let (device, bias) = (run.device, self.choice_bias.as_ref().map(|bias| run.vector(bias, 1)).transpose()?);
        let logits = run.project_precisely(&self.router, x)?;
        let routing = device.route(logits.view(), bias.as_deref().map(Tensor::view), self.selection)?;
        let mut total = match &self.latent {
            Some(Latent { down, norm, up }) => {
                let sum = self.experts.forward_routed(run, run.project(down, x)?.view(), &routing)?;
                let normalized = norm.as_ref().map(|norm| norm.apply(run, sum.view())).transpose()?;
                run.project(up, normalized.unwrap_or(sum).view())?
            }
            None => self.experts.forward_routed(run, x, &routing)?,
        };
        if let Some(SharedExperts { mlp, gate }) = &self.shared {
            let mut shared = mlp.forward(run, x)?;
            if let Some(gate) = gate {
                device.update(
                    shared.view_mut(),
                    Update::Multiply,
                    Function::Sigmoid(1.0),
                    run.project(gate, x)?.view(),
                )?;
            }
            device.add(total.view_mut(), 1.0, shared.view())?;
        }
        Ok((total, routing))
    }
}
