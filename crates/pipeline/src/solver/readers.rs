//! Which directions of a bank's output matter, judged by the weights that read it.

use anyhow::Result;
use latentq_compute::{Device, Product, Tensor};
use latentq_model::blocks::Norm;
use latentq_model::{Block, Linear, Model, Role, Unit};

use super::knob;

/// Adds the Gram matrix of `linear` behind `norm`, scaled to a trace of `weight`.
fn add_reader(device: &Device, gram: &mut Tensor, linear: &Linear, norm: Option<&Norm>, weight: f32) -> Result<()> {
    const ROWS: usize = 4096;
    let width = linear.inputs();
    let parts = linear.parts();
    let each = ROWS.div_ceil(parts.len());
    let pieces =
        parts.iter().map(|part| Ok(part.stored()?.rows(0..part.rows.min(each), width))).collect::<Result<Vec<_>>>()?;
    let mut rows = device.load([1, pieces.iter().map(|piece| piece.size()).sum::<usize>() / width, width], &pieces)?;
    if let Some(norm) = norm {
        device.scale(rows.view_mut(), device.upload([1, 1, width], &norm.gains()?)?.view())?;
    }
    let scale = weight / device.energy(rows.view())?.max(1e-30) as f32;
    device.multiply(gram.view_mut(), rows.view().transposed(), rows.view(), Product::ADD.symmetric().scaled(scale))
}

/// `G` such that an error `e` in the unit's output costs about `eᵀ · G · e`.
pub fn output_gram(model: &Model, device: &Device, unit: &Unit) -> Result<Option<Tensor>> {
    let mut stream = None;
    if knob("READERS", 0.0) > 0.0 {
        let mut gram = device.zeros([1, model.width(), model.width()])?;
        let mut total = 0.0;
        for later in model
            .inventory
            .units
            .iter()
            .filter(|later| later.stage > unit.stage && later.stage <= unit.stage + knob("READERS", 0.0) as usize)
        {
            let Some(sublayer) = model.sublayer(later.stage) else { continue };
            let linear = later.linears()[0];
            if linear.inputs() == model.width() && !later.writes_stream {
                let weight = if later.role == Role::Router { knob("RW", 0.1) } else { 1.0 };
                add_reader(device, &mut gram, linear, Some(&sublayer.reader.norm), weight)?;
                total += weight;
            }
        }
        add_reader(
            device,
            &mut gram,
            &model.network.head,
            Some(&model.network.output.norm),
            knob("HEAD", 0.3) * total + 0.01,
        )?;
        let mean = device.download(gram.view().diagonal())?.iter().sum::<f32>() / model.width() as f32;
        device.add(gram.view_mut().diagonal(), knob("SDAMP", 0.3), device.upload([1; 3], &[mean])?.view())?;
        stream = Some(gram);
    }
    if let (Role::Experts, Some(Block::Moe(moe))) =
        (unit.role, model.sublayer(unit.stage).map(|sublayer| &sublayer.block))
        && let Some(latent) = &moe.latent
    {
        let mut up = latent.up.load(device, &[0])?;
        if let Some(norm) = &latent.norm {
            device.scale(up.view_mut(), device.upload([1, 1, latent.up.inputs()], &norm.gains()?)?.view())?;
        }
        let weighted =
            stream.map(|gram| device.product(gram.view(), up.view(), Product::ASSIGN.exact())).transpose()?;
        return device
            .product(up.view().transposed(), weighted.as_ref().unwrap_or(&up).view(), Product::ASSIGN.exact())
            .map(Some);
    }
    Ok(stream)
}
