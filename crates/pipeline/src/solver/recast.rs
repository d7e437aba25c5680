//! NVFP4 has room for MXFP4's values, so that change needs no rounding.

use anyhow::Result;
use latentq_checkpoint::{Matrix, Weights};
use latentq_codec::recast::mxfp4_to_nvfp4;
use latentq_codec::{Format, Packed};
use latentq_model::{Linear, Unit};

use super::UnitFormat;

/// Whether a unit keeps its codes in this format.
pub fn is_recast(unit: &Unit, format: UnitFormat) -> bool {
    let is_mxfp4 = |matrix: &Matrix| matrix.layout().and_then(Format::of_layout) == Some(Format::Mxfp4);
    format == Format::Nvfp4.into() && unit.matrices().all(is_mxfp4)
}

/// For each of such a unit's projections, the matrices of some experts.
pub fn recast(unit: &Unit, experts: &[usize]) -> Result<Vec<Vec<Packed>>> {
    let of_linear = |linear: &Linear| {
        let mut matrices = Vec::new();
        for &expert in experts {
            let fused = linear.parts_of(expert..expert + 1).iter().map(Matrix::weights).collect::<Result<Vec<_>>>()?;
            let (packed, _) = mxfp4_to_nvfp4(&fused.iter().map(Weights::stored).collect::<Vec<_>>());
            matrices.extend(packed);
        }
        Ok(matrices)
    };
    unit.linears().into_iter().map(of_linear).collect()
}
