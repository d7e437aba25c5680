//! Feedback across outputs: where what follows stretches some directions more than others, errors hide in the rest.

use std::ops::Range;

use anyhow::Result;
use latentq_compute::{Cholesky, Device, Product, Tensor};
use latentq_model::blocks::Norm;
use latentq_model::{Block, Model, Role, Unit};

/// More groups gain under a percent, and each is a further round of kernel calls.
const GROUPS: usize = 8;
const DAMPING: f32 = 0.05;
/// The weight of tokens that a sample of the text lacks, whose rows may point anywhere.
const UNSEEN_TOKENS: f32 = 0.2;

/// How the errors of outputs that are already rounded pass on to each earlier group of outputs.
pub struct OutputMetric {
    size: usize,
    step: usize,
    /// For each group, `[1, later outputs, its outputs]`.
    shares: Vec<Option<Tensor>>,
}

/// Weights as they act on the input of the norm before them.
fn behind(device: &Device, mut weights: Tensor, norm: Option<&Norm>) -> Result<Tensor> {
    if let Some(norm) = norm {
        let gains = device.upload([1, 1, weights.width()], &norm.gains()?)?;
        device.scale(weights.view_mut(), gains.view())?;
    }
    Ok(weights)
}

/// The covariance of the head's rows over typical tokens: a shift that moves all their logits alike costs nothing.
fn head_gram(model: &Model, device: &Device, tokens: &[u32]) -> Result<Tensor> {
    let (head, width, count) = (model.network.head.parts()[0].stored()?, model.width(), tokens.len());
    let pieces: Vec<_> = tokens.iter().map(|&token| head.rows(token as usize..token as usize + 1, width)).collect();
    let mut rows = behind(device, device.load([1, count, width], &pieces)?, Some(&model.network.output.norm))?;
    let shares = device.upload([1, 1, count], &vec![1.0 / count as f32; count])?;
    let mean = device.product(shares.view(), rows.view(), Product::ASSIGN.exact())?;
    device.add(rows.view_mut(), -1.0, mean.view())?;
    let mut gram = device.product(rows.view().transposed(), rows.view(), Product::ASSIGN.exact())?;
    let floor = device.upload([1; 3], &[device.energy(rows.view())? as f32 / width as f32])?;
    device.add(gram.view_mut().diagonal(), UNSEEN_TOKENS, floor.view())?;
    Ok(gram)
}

impl OutputMetric {
    /// What a bank's errors cost, where that is known to differ by direction: behind a latent projection, and just
    /// before the head. `tokens` are typical of the text. Elsewhere the residual stream is too even to gain from.
    pub fn of(model: &Model, device: &Device, unit: &Unit, tokens: &[u32]) -> Result<Option<Self>> {
        let head = (unit.stage + 2 == model.stages()).then(|| head_gram(model, device, tokens)).transpose()?;
        let gram = match model.sublayer(unit.stage).map(|sublayer| &sublayer.block) {
            Some(Block::Moe(moe))
                if unit.role == Role::Experts
                    && let Some(latent) = &moe.latent =>
            {
                let up = behind(device, latent.up.load(device, &[0])?, latent.norm.as_ref())?;
                let weighted =
                    head.map(|head| device.product(head.view(), up.view(), Product::ASSIGN.exact())).transpose()?;
                Some(device.product(
                    up.view().transposed(),
                    weighted.as_ref().unwrap_or(&up).view(),
                    Product::ASSIGN.exact(),
                )?)
            }
            _ => head,
        };
        Ok(gram.map(|gram| Self::new(device, gram)).transpose()?.flatten())
    }

    /// For a loss of `errorᵀ · gram · error`. There is none if `gram` cannot be factored.
    fn new(device: &Device, mut gram: Tensor) -> Result<Option<Self>> {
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
