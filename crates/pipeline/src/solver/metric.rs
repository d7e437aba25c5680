//! Feedback across outputs: where a shared projection stretches some directions more than others, errors hide in the rest.

use std::ops::Range;

use anyhow::Result;
use latentq_compute::{Cholesky, Device, Product, Tensor};
use latentq_model::blocks::Latent;

/// More groups gain under a percent, and each is a further round of kernel calls.
const GROUPS: usize = 8;
const DAMPING: f32 = 0.05;

/// How the errors of outputs that are already rounded pass on to each earlier group of outputs.
pub struct OutputMetric {
    size: usize,
    step: usize,
    /// For each group, `[1, later outputs, its outputs]`.
    shares: Vec<Option<Tensor>>,
}

impl OutputMetric {
    /// The size of an error once it has left the latent space. There is none if the projection is degenerate.
    pub fn of_latent(device: &Device, latent: &Latent) -> Result<Option<Self>> {
        let mut up = latent.up.load(device, &[0])?;
        if let Some(norm) = &latent.norm {
            device.scale(up.view_mut(), device.upload([1, 1, latent.up.inputs()], &norm.gains()?)?.view())?;
        }
        let mut gram = device.product(up.view().transposed(), up.view(), Product::ASSIGN.exact())?;
        let size = gram.width();
        let mean = device.download(gram.view().diagonal())?.iter().sum::<f32>() / size as f32;
        device.add(gram.view_mut().diagonal(), DAMPING, device.upload([1; 3], &[mean])?.view())?;
        let step = size.div_ceil(GROUPS).next_multiple_of(8);
        let lower = Cholesky::new(device, gram.view())?;
        if lower.failures(device)?[0] {
            return Ok(None);
        }
        // With gram = L · Lᵀ, a group's shares are the part of L below it, times the inverse of its diagonal block.
        let shares = (0..size).step_by(step).map(|start| {
            let (group, lower) = (start..size.min(start + step), lower.lower.view());
            if group.end == size {
                return Ok(None);
            }
            let corner = lower.rows(group.clone()).columns(group.clone());
            let corner =
                Cholesky::new(device, device.product(corner, corner.transposed(), Product::ASSIGN.exact())?.view())?;
            let mut identity = device.zeros([1, step, step])?;
            device.assign(identity.view_mut().diagonal(), device.upload([1; 3], &[1.0])?.view())?;
            let inverse = corner.solve(device, identity.view())?;
            device
                .product(lower.rows(group.end..size).columns(group), inverse.view(), Product::ASSIGN.exact())
                .map(Some)
        });
        Ok(Some(Self { size, step, shares: shares.collect::<Result<_>>()? }))
    }

    /// The groups, in the order in which they are rounded.
    pub fn groups(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.size).step_by(self.step).rev().map(|start| start..self.size.min(start + self.step))
    }

    /// Adds what the later outputs left to the carry of `group`.
    pub fn pass_on(&self, device: &Device, carry: &mut Tensor, group: Range<usize>) -> Result<()> {
        let Some(shares) = &self.shares[group.start / self.step] else { return Ok(()) };
        let passed = device.product(carry.view().columns(group.end..self.size), shares.view(), Product::ASSIGN)?;
        device.add(carry.view_mut().columns(group), 1.0, passed.view())
    }
}
