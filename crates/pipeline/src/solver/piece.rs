//! What rounding hands to an output.

use latentq_checkpoint::{Matrix, Tensor, input_scale_tensor, packed_tensors};
use latentq_codec::Packed;

/// Something that was found for one of the source's matrices.
pub enum Piece<'a> {
    /// Its rounded weights.
    Weights(&'a Matrix, Packed),
    /// NVFP4's global scale for its inputs.
    InputScale(&'a Matrix, f32),
}

impl Piece<'_> {
    /// The tensors that hold it in a packed folder.
    pub fn into_packed_tensors(self) -> Vec<Tensor> {
        match self {
            Self::Weights(matrix, weights) => packed_tensors(&matrix.module, weights),
            Self::InputScale(matrix, divisor) => vec![input_scale_tensor(&matrix.module, divisor)],
        }
    }
}
