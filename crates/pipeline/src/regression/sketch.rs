//! Fixed random projections, which keep the distance between two tensors in a few numbers each.

use anyhow::Result;
use latentq_compute::{Device, Product, Reduction, Tensor, View};
use serde::{Deserialize, Serialize};

/// Some items, each a row or a matrix.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sketch {
    /// The same number of projections for each item.
    projections: Vec<f32>,
    /// Each item's exact sum of squares.
    energies: Vec<f32>,
}

/// `[1, inputs, outputs]` random signs, scaled so that projecting keeps a squared length on average.
fn directions(device: &Device, seed: &str, inputs: usize, outputs: usize) -> Result<Tensor> {
    let (mut bytes, size) = (vec![0; inputs * outputs], (outputs as f32).sqrt().recip());
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof().fill(&mut bytes);
    let signs: Vec<_> = bytes.into_iter().map(|byte| if byte & 1 == 0 { size } else { -size }).collect();
    device.upload([1, inputs, outputs], &signs)
}

fn project_rows(device: &Device, x: View, count: usize) -> Result<Tensor> {
    device.product(x, directions(device, "columns", x.width(), count)?.view(), Product::ASSIGN.exact())
}

/// The size of a difference over that of the original. Anything differs wholly from nothing.
fn relative([difference, energy]: [f64; 2]) -> f64 {
    if energy == 0.0 { f64::from(u8::from(difference > 0.0)) } else { (difference / energy).sqrt() }
}

impl Sketch {
    /// Adds each row of `x`, as `count` numbers.
    pub fn add_rows(&mut self, device: &Device, x: View, count: usize) -> Result<()> {
        self.projections.extend(device.download(project_rows(device, x, count)?.view())?);
        self.energies.extend(device.reduce(x, Reduction::Energy)?);
        Ok(())
    }

    /// Adds each matrix of `x`, as `side × side` numbers.
    pub fn add_matrices(&mut self, device: &Device, x: View, side: usize) -> Result<()> {
        let (rows, narrow) = (x.shape()[1], project_rows(device, x, side)?);
        let left = directions(device, "rows", rows, side)?;
        let small = device.product(left.view().transposed(), narrow.view(), Product::ASSIGN.exact())?;
        self.projections.extend(device.download(small.view())?);
        self.energies.extend(device.reduce(x, Reduction::Energy)?.chunks(rows).map(|rows| rows.iter().sum::<f32>()));
        Ok(())
    }

    /// For each item, its squared distance from the other's, and its own sum of squares.
    fn distances<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = [f64; 2]> + 'a {
        let each = self.projections.len() / self.energies.len();
        let items = self.projections.chunks(each).zip(other.projections.chunks(each)).zip(&self.energies);
        items.map(|((own, other), &energy)| {
            [own.iter().zip(other).map(|(a, b)| f64::from(a - b).powi(2)).sum(), energy.into()]
        })
    }

    /// The error of each of the other's items.
    pub fn errors<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = f64> + 'a {
        self.distances(other).map(relative)
    }

    /// The error of all items of some pairs of sketches, taken as one tensor.
    pub fn total_error<'a>(pairs: impl IntoIterator<Item = (&'a Self, &'a Self)>) -> f64 {
        let distances = pairs.into_iter().flat_map(|(own, other)| own.distances(other));
        relative(distances.fold([0.0; 2], |total, item| [total[0] + item[0], total[1] + item[1]]))
    }
}
