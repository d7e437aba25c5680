//! Feedback across outputs: where later layers read some directions more than others, errors hide in the rest.

use std::ops::Range;

use anyhow::Result;
use latentq_compute::{Cholesky, Device, Product, Tensor};

use super::knob;

/// How the errors of outputs that are already rounded pass on to each earlier group of outputs.
pub struct OutputMetric {
    size: usize,
    step: usize,
    /// For each group, `[1, later outputs, its outputs]`.
    shares: Vec<Option<Tensor>>,
}

impl OutputMetric {
    /// For a loss of `errorᵀ · gram · error`. There is none if `gram` cannot be factored.
    pub fn new(device: &Device, mut gram: Tensor) -> Result<Option<Self>> {
        let size = gram.width();
        let mean = device.download(gram.view().diagonal())?.iter().sum::<f32>() / size as f32;
        device.add(gram.view_mut().diagonal(), knob("MDAMP", 0.01), device.upload([1; 3], &[mean])?.view())?;
        let step = size.div_ceil(knob("GROUPS", 8.0) as usize).next_multiple_of(knob("GMIN", 16.0) as usize);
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
