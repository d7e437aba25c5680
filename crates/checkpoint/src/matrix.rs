//! The weights of one linear module, however they are stored.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use latentq_codec::{Format, Layout, Packed, Scalar, Stored};

use crate::{Tensor, dialect};

#[derive(Clone, Debug)]
pub(crate) struct Packing {
    pub layout: Layout,
    pub scales: Arc<Tensor>,
    pub divisor: Option<Arc<Tensor>>,
    pub input_divisor: Option<Arc<Tensor>>,
    /// Tensors that belong to the module but add nothing to its values.
    pub extras: Vec<Arc<Tensor>>,
}

#[derive(Clone, Debug)]
pub(crate) enum Encoding {
    Plain(Scalar),
    Packed(Box<Packing>),
}

/// A `[rows, columns]` matrix: a tensor, a part of a stack of experts, or a quantized module.
#[derive(Clone, Debug)]
pub struct Matrix {
    /// The module's name, under which it is written when quantized.
    pub module: String,
    /// Its outputs.
    pub rows: usize,
    /// Its inputs.
    pub columns: usize,
    pub(crate) data: Arc<Tensor>,
    pub(crate) first_row: usize,
    pub(crate) encoding: Encoding,
}

fn read_divisor(tensor: &Tensor) -> Result<f32> {
    let divisor = tensor.values()?[0];
    ensure!(divisor.is_normal() && divisor > 0.0, "{tensor} is {divisor}, but a global scale must be positive");
    Ok(divisor)
}

impl Matrix {
    /// Some rows of a plain tensor, counting through all of its outer dimensions.
    pub fn within(tensor: &Arc<Tensor>, module: String, rows: Range<usize>) -> Result<Self> {
        let (columns, encoding) =
            (tensor.spec.shape.last().copied().unwrap_or(1), Encoding::Plain(tensor.weight_scalar()?));
        Ok(Self { module, rows: rows.len(), columns, data: tensor.clone(), first_row: rows.start, encoding })
    }

    /// This module with other weights, read as they would be from a file.
    pub fn replaced(&self, packed: Packed) -> Result<Self> {
        let tensors: Vec<_> = dialect::packed_tensors(&self.module, packed).into_iter().map(Arc::new).collect();
        let lookup =
            |suffix: &str| tensors.iter().find(|tensor| tensor.name()[self.module.len() + 1..] == *suffix).cloned();
        Ok(dialect::find(&self.module, [self.rows, self.columns], lookup)?.expect("its tensors were just made"))
    }

    fn packing(&self) -> Option<&Packing> {
        if let Encoding::Packed(packing) = &self.encoding { Some(packing) } else { None }
    }

    /// The tensors that hold it.
    pub fn tensors(&self) -> impl Iterator<Item = &Arc<Tensor>> {
        let beside = self.packing().into_iter().flat_map(|packing| {
            [&packing.scales].into_iter().chain(&packing.divisor).chain(&packing.input_divisor).chain(&packing.extras)
        });
        [&self.data].into_iter().chain(beside)
    }

    /// Its number of weights.
    pub fn size(&self) -> usize {
        self.rows * self.columns
    }

    /// The bytes that it takes.
    pub fn bytes(&self) -> u64 {
        match self.encoding {
            Encoding::Plain(scalar) => (self.size() * scalar.size()) as u64,
            Encoding::Packed(_) => self.tensors().map(|tensor| tensor.spec.bytes()).sum(),
        }
    }

    /// The type of its weights, unless it is quantized.
    pub fn scalar(&self) -> Option<Scalar> {
        if let Encoding::Plain(scalar) = self.encoding { Some(scalar) } else { None }
    }

    /// Its layout, if it is quantized.
    pub fn layout(&self) -> Option<Layout> {
        self.packing().map(|packing| packing.layout)
    }

    /// The name of its format or plain type, in lower case.
    pub fn format_name(&self) -> String {
        match self.layout() {
            Some(layout) => Format::of_layout(layout).map_or_else(|| layout.to_string(), |format| format.to_string()),
            None => self.data.spec.dtype.to_string().to_lowercase(),
        }
    }

    /// NVFP4's global scale for the module's inputs, if they are quantized too.
    pub fn input_divisor(&self) -> Result<Option<f32>> {
        self.packing().and_then(|packing| packing.input_divisor.as_deref()).map(read_divisor).transpose()
    }

    /// Whether the module's inputs are quantized too.
    pub fn has_input_scale(&self) -> bool {
        self.packing().is_some_and(|packing| packing.input_divisor.is_some())
    }

    /// Its weights, checked to be finite.
    pub fn stored(&self) -> Result<Stored<'_>> {
        self.tensors().try_for_each(|tensor| tensor.check_finite())?;
        let all = match &self.encoding {
            Encoding::Plain(scalar) => Stored::Plain(*scalar, &self.data.bytes),
            Encoding::Packed(packing) => Stored::Packed {
                layout: packing.layout,
                codes: &self.data.bytes,
                scales: &packing.scales.bytes,
                divisor: packing.divisor.as_deref().map_or(Ok(1.0), read_divisor)?,
            },
        };
        Ok(all.rows(self.first_row..self.first_row + self.rows, self.columns))
    }
}
