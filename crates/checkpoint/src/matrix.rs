//! The weights of one linear module, however they are stored.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use bytes::Bytes;
use latentq_codec::ggml::{BlockType, flip_signs};
use latentq_codec::{Element, Format, Layout, MAX_BLOCK, Packed, Scalar, Stored};
use safetensors::Dtype;

use crate::dialect::{self, Quantization};
use crate::{Tensor, gguf};

/// Which weights share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Grain {
    /// All of them.
    Tensor,
    /// Those of a row.
    Row,
    /// This many neighbours in a row.
    Group(usize),
    /// This many rows and columns, or fewer at the edges.
    Tile([usize; 2]),
}

impl Grain {
    /// The grain of one scale for each row. A row that could be one group of an integer or FP4 format counts as that.
    pub(crate) fn of_row(element: Element, columns: usize) -> Self {
        let could_be_group = element != Element::E4m3 && columns <= MAX_BLOCK && columns.is_power_of_two();
        if could_be_group { Self::Group(columns) } else { Self::Row }
    }

    /// The grain of a layout whose rows each have their own scales.
    pub fn of(layout: Layout) -> Self {
        if layout.block < layout.columns {
            Self::Group(layout.block)
        } else {
            Self::of_row(layout.element, layout.columns)
        }
    }
}

/// The tensors beside a quantized module's codes.
#[derive(Clone, Debug)]
pub(crate) struct Packing {
    pub layout: Layout,
    pub grain: Grain,
    pub scales: Arc<Tensor>,
    pub divisor: Option<Arc<Tensor>>,
    /// A divisor beside NVFP4, and a multiplier beside anything else.
    pub input_scale: Option<Arc<Tensor>>,
    pub zero_points: Option<Arc<Tensor>>,
    pub shape: Option<Arc<Tensor>>,
}

#[derive(Clone, Debug)]
pub(crate) enum Encoding {
    Plain(Scalar),
    Packed(Box<Packing>),
    Gguf(Box<gguf::Module>),
}

/// A matrix in a form that devices decode. It shares the file's bytes wherever they already have that form.
#[derive(Clone, Debug)]
pub enum Weights {
    /// Numbers of one type.
    Plain(Scalar, Bytes),
    /// Codes, then scales for every row, and what those are divided by.
    Packed(Layout, [Bytes; 2], f32),
}

impl Weights {
    /// Its rows, borrowed.
    pub fn stored(&self) -> Stored<'_> {
        match self {
            Self::Plain(scalar, bytes) => Stored::Plain(*scalar, bytes),
            Self::Packed(layout, [codes, scales], divisor) => {
                Stored::Packed { layout: *layout, codes, scales, divisor: *divisor }
            }
        }
    }
}

impl From<Packed> for Weights {
    fn from(packed: Packed) -> Self {
        Self::Packed(packed.layout, [packed.codes.into(), packed.scales.into()], packed.divisor.unwrap_or(1.0))
    }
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
    first_row: usize,
    encoding: Encoding,
    lent: Arc<OnceLock<Weights>>,
}

/// A scale that a whole matrix shares.
pub(crate) fn read_scale(tensor: &Tensor) -> Result<f32> {
    let scale = tensor.weight_scalar()?.to_vec(&tensor.bytes)[0];
    ensure!(
        scale.is_normal() && scale > 0.0,
        "{tensor} is zero, negative, NaN or infinite, but a global scale must be positive; quantize the model again"
    );
    Ok(scale)
}

impl Packing {
    fn weights(&self, codes: &Tensor, rows: usize) -> Result<Weights> {
        let (mut layout, scales) = (self.layout, self.scales_by_row(rows));
        let codes = if let Some(zero_points) = &self.zero_points {
            layout.element = Element::Int8;
            self.centred(&codes.bytes, &zero_points.bytes).into()
        } else if codes.spec.dtype == Dtype::I8 {
            let mut offset = vec![0; codes.bytes.len()];
            flip_signs(&codes.bytes, &mut offset);
            offset.into()
        } else {
            codes.bytes.clone()
        };
        Ok(Weights::Packed(layout, [codes, scales], self.divisor.as_deref().map_or(Ok(1.0), read_scale)?))
    }

    fn scales_by_row(&self, rows: usize) -> Bytes {
        let (Layout { scale, block, columns, .. }, stored) = (self.layout, &self.scales.bytes);
        let [height, width] = match self.grain {
            Grain::Row | Grain::Group(_) => return stored.clone(),
            Grain::Tensor => [rows, columns],
            Grain::Tile(tile) => tile,
        };
        let mut scales = Vec::with_capacity(rows * self.layout.scale_bytes());
        for (band, tiles) in stored.chunks(columns.div_ceil(width) * scale.size()).enumerate() {
            let of_block = |start: usize| &tiles[start / width * scale.size()..][..scale.size()];
            let row: Vec<u8> = (0..columns).step_by(block).flat_map(of_block).copied().collect();
            (0..height.min(rows - band * height)).for_each(|_| scales.extend(&row));
        }
        scales.into()
    }

    /// Codes of 4 bits less their zero points, as codes of 8. Eight rows' zero points share a word.
    fn centred(&self, codes: &[u8], zero_points: &[u8]) -> Vec<u8> {
        let Layout { block, columns, .. } = self.layout;
        let nibble = |bytes: &[u8], at: usize| bytes[at / 2] >> (at % 2 * 4) & 15;
        let centre = |at: usize| {
            let (row, group) = (at / columns, at % columns / block);
            128 + nibble(codes, at) - nibble(zero_points, (row / 8 * (columns / block) + group) * 8 + row % 8)
        };
        (0..2 * codes.len()).map(centre).collect()
    }
}

impl Matrix {
    pub(crate) fn new(module: String, [rows, columns]: [usize; 2], data: Arc<Tensor>, encoding: Encoding) -> Self {
        Self { module, rows, columns, data, first_row: 0, encoding, lent: Arc::default() }
    }

    /// Some rows of a plain tensor, counting through all of its outer dimensions.
    pub fn within(tensor: &Arc<Tensor>, module: String, rows: Range<usize>) -> Result<Self> {
        let (columns, encoding) =
            (tensor.spec.shape.last().copied().unwrap_or(1), Encoding::Plain(tensor.weight_scalar()?));
        Ok(Self { first_row: rows.start, ..Self::new(module, [rows.len(), columns], tensor.clone(), encoding) })
    }

    /// This module with other weights, read as they would be from a file.
    pub fn replaced(&self, packed: Packed) -> Result<Self> {
        if let Element::Spans(kind) = packed.layout.element {
            return Ok(gguf::Module::whole(self, kind, packed.codes));
        }
        let tensors: Vec<_> = dialect::packed_tensors(&self.module, packed).into_iter().map(Arc::new).collect();
        let lookup =
            |suffix: &str| tensors.iter().find(|tensor| tensor.name()[self.module.len() + 1..] == *suffix).cloned();
        let found = dialect::find(&self.module, [self.rows, self.columns], Quantization::USUAL_TILE, lookup)?;
        Ok(found.expect("its tensors were just made"))
    }

    fn packing(&self) -> Option<&Packing> {
        if let Encoding::Packed(packing) = &self.encoding { Some(packing) } else { None }
    }

    fn gguf(&self) -> Option<&gguf::Module> {
        if let Encoding::Gguf(module) = &self.encoding { Some(module) } else { None }
    }

    /// The tensors that hold it, its codes or plain weights first.
    pub fn tensors(&self) -> impl Iterator<Item = &Arc<Tensor>> {
        let beside = self.packing().into_iter().flat_map(|packing| {
            let optional = [&packing.divisor, &packing.input_scale, &packing.zero_points, &packing.shape];
            [&packing.scales].into_iter().chain(optional.into_iter().flatten())
        });
        [&self.data]
            .into_iter()
            .chain(beside)
            .chain(self.gguf().into_iter().flat_map(|module| module.tensors().skip(1)))
    }

    /// Whether its tensors are those of a safetensors folder, and so can be copied into one.
    pub fn is_copyable(&self) -> bool {
        self.gguf().is_none()
    }

    /// Its number of weights.
    pub fn size(&self) -> usize {
        self.rows * self.columns
    }

    /// The bytes that it takes.
    pub fn bytes(&self) -> u64 {
        match self.encoding {
            Encoding::Plain(scalar) => (self.size() * scalar.size()) as u64,
            _ => self.tensors().map(|tensor| tensor.spec.bytes()).sum(),
        }
    }

    /// The type of its weights, unless it is quantized.
    pub fn scalar(&self) -> Option<Scalar> {
        if let Encoding::Plain(scalar) = self.encoding { Some(scalar) } else { self.gguf()?.kind.scalar() }
    }

    /// Its type, if it is in a GGUF file and no one plain tensor holds it.
    pub fn block_type(&self) -> Option<BlockType> {
        self.gguf().map(|module| module.kind)
    }

    /// Its layout, if it is quantized in a way that a folder has too.
    pub fn layout(&self) -> Option<Layout> {
        self.packing().map(|packing| packing.layout).or_else(|| self.gguf()?.kind.layout(self.columns))
    }

    /// Which weights share a scale, if it is quantized.
    pub fn grain(&self) -> Option<Grain> {
        self.packing().map(|packing| packing.grain).or_else(|| self.layout().map(Grain::of))
    }

    /// Whether its integers count from a stored zero point. Its [`Matrix::weights`] then have 8 bits.
    pub fn has_zero_points(&self) -> bool {
        self.packing().is_some_and(|packing| packing.zero_points.is_some())
    }

    /// Whether its integers are a signed byte each, and not packed into words.
    pub fn has_signed_bytes(&self) -> bool {
        self.data.spec.dtype == Dtype::I8
    }

    /// The name of its format or plain type, in lower case.
    pub fn format_name(&self) -> String {
        match (self.gguf(), self.layout(), self.grain()) {
            (Some(module), ..) => module.kind.to_string(),
            (_, None, _) => self.data.spec.dtype.to_string().to_lowercase(),
            (_, _, Some(Grain::Tile(_))) => "fp8-block".into(),
            (_, Some(layout), _) => {
                let name = Format::of_layout(layout).map_or_else(|| layout.to_string(), |format| format.to_string());
                if self.has_zero_points() { name + "-asymmetric" } else { name }
            }
        }
    }

    /// NVFP4's global scale for its weights.
    pub fn divisor(&self) -> Result<Option<f32>> {
        match self.gguf() {
            Some(module) => module.divisor(),
            None => self.packing().and_then(|packing| packing.divisor.as_deref()).map(read_scale).transpose(),
        }
    }

    /// The stored scale for the module's inputs, in any format.
    pub fn input_scale(&self) -> Option<&Arc<Tensor>> {
        self.packing()?.input_scale.as_ref()
    }

    /// NVFP4's global scale for the module's inputs, if they are quantized too.
    pub fn input_divisor(&self) -> Result<Option<f32>> {
        self.input_scale().filter(|_| self.has_input_scale()).map(|scale| read_scale(scale)).transpose()
    }

    /// Whether the module's inputs are rounded to NVFP4 too.
    pub fn has_input_scale(&self) -> bool {
        self.packing().is_some_and(|packing| packing.input_scale.is_some() && packing.divisor.is_some())
    }

    /// Its weights, checked to be finite. Whatever had to be rearranged for them is freed with them.
    pub fn weights(&self) -> Result<Weights> {
        self.divisor()?;
        self.tensors().try_for_each(|tensor| tensor.check_finite())?;
        match &self.encoding {
            Encoding::Plain(scalar) => {
                let start = self.first_row * self.columns * scalar.size();
                Ok(Weights::Plain(*scalar, self.data.bytes.slice(start..start + self.size() * scalar.size())))
            }
            Encoding::Packed(packing) => packing.weights(&self.data, self.rows),
            Encoding::Gguf(module) => module.weights([self.rows, self.columns]),
        }
    }

    /// Its [`Matrix::weights`], kept for as long as the matrix is.
    pub fn stored(&self) -> Result<Stored<'_>> {
        if self.lent.get().is_none() {
            let _ = self.lent.set(self.weights()?);
        }
        Ok(self.lent.get().expect("just set").stored())
    }
}
