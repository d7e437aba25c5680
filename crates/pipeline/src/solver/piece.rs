//! What rounding hands to an output.

use latentq_checkpoint::gguf::SCALE;
use latentq_checkpoint::{Dtype, Matrix, Spec, Tensor, input_scale_tensor, packed_tensors};
use latentq_codec::Packed;
use latentq_codec::ggml::BlockType;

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
            Self::Weights(matrix, packed) => packed_tensors(&matrix.module, packed),
            Self::InputScale(matrix, divisor) => vec![input_scale_tensor(&matrix.module, divisor)],
        }
    }

    /// Its blocks and NVFP4's multiplier, under the names by which a GGUF file takes them.
    pub fn into_gguf_tensors(self) -> Vec<Tensor> {
        let tensor =
            |name, bytes: Vec<u8>| Tensor::new(Spec { name, dtype: Dtype::U8, shape: vec![bytes.len()] }, bytes);
        match self {
            Self::Weights(Matrix { module, .. }, packed) => {
                let kind = BlockType::of_layout(packed.layout).expect("a format that GGUF has");
                let multiplier = packed
                    .divisor
                    .map(|divisor| tensor(format!("{module}{SCALE}"), divisor.recip().to_le_bytes().into()));
                [tensor(module.clone(), kind.pack(packed.stored()).0.into_owned())]
                    .into_iter()
                    .chain(multiplier)
                    .collect()
            }
            Self::InputScale(..) => unreachable!("no GGUF file is planned with scales for activations"),
        }
    }
}
