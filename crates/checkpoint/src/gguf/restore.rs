//! Shows a GGUF file's tensors under the source's names, with llama.cpp's changes undone.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use indexmap::IndexMap;
use latentq_codec::ggml::BlockType;
use latentq_codec::{Layout, Scalar};
use safetensors::Dtype;

use super::{File, Function, Origin, SCALE};
use crate::matrix::{Encoding, read_scale};
use crate::{Matrix, Spec, Tensor, Weights, dtype_of};

/// The modules that are more than one plain tensor, by name.
pub(crate) type Modules = HashMap<String, Matrix>;

/// A module that is quantized, rearranged or split among tensors.
#[derive(Clone, Debug)]
pub(crate) struct Module {
    pub kind: BlockType,
    parts: Vec<(Arc<Tensor>, Arc<Origin>)>,
    multiplier: Option<Arc<Tensor>>,
}

impl Module {
    /// A matrix like `source`, with these blocks.
    pub fn whole(source: &Matrix, kind: BlockType, blocks: Vec<u8>) -> Matrix {
        let (name, shape) = (source.module.clone(), [source.rows, source.columns]);
        let tensor = Arc::new(Tensor::new(Spec::of_module(&name, "weight", Dtype::U8, &[blocks.len()]), blocks));
        let module = Self { kind, parts: vec![(tensor.clone(), Arc::default())], multiplier: None };
        Matrix::new(name, shape, tensor, Encoding::Gguf(Box::new(module)))
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Arc<Tensor>> {
        self.parts.iter().map(|(tensor, _)| tensor).chain(&self.multiplier)
    }

    pub fn divisor(&self) -> Result<Option<f32>> {
        let multiplier = self.multiplier.as_deref().map_or(Ok(1.0), read_scale)?;
        Ok((self.kind == BlockType::Nvfp4).then_some(multiplier.recip()))
    }

    pub fn weights(&self, [rows, columns]: [usize; 2]) -> Result<Weights> {
        let blocks = match &self.parts[..] {
            [(tensor, origin)] if origin.keeps_order() => tensor.bytes.clone(),
            parts => {
                let mut blocks = vec![0; self.kind.bytes(rows * columns)];
                parts.iter().for_each(|(tensor, origin)| origin.put_back(self.kind, &tensor.bytes, &mut blocks));
                blocks.into()
            }
        };
        let weights = match self.kind.scalar() {
            Some(scalar) => Weights::Plain(scalar, blocks),
            None if self.kind.has_spans() => {
                Weights::Packed(Layout::of_spans(self.kind, columns), [blocks, Bytes::new()], 1.0)
            }
            None => self.kind.unpack(&blocks, columns, self.divisor()?).into(),
        };
        if let Some(index) = weights.stored().first_non_finite() {
            bail!("{} holds a NaN or an infinity at index {index}; convert its source again", self.parts[0].0);
        }
        Ok(weights)
    }
}

/// A small tensor in the source's type if that gives the stored values again, and else in F32.
fn small_tensor(name: String, origin: &Origin, (dtype, function): &(Dtype, Function), piece: &[u8]) -> (Spec, Bytes) {
    let size = origin.shape.iter().product();
    let mut stored = Scalar::F32.encode(&vec![function.apply(0.0); size]);
    origin.put_back(BlockType::F32, piece, &mut stored);
    let stored = Scalar::F32.to_vec(&stored);
    let values: Vec<_> = stored.iter().map(|&stored| function.invert(stored)).collect();
    let narrow = [Scalar::Bf16, Scalar::F16].into_iter().find(|&scalar| dtype_of(scalar) == *dtype);
    let keeps = |scalar: &Scalar| {
        scalar.to_vec(&scalar.encode(&values)).into_iter().map(|value| function.apply(value)).eq(stored.iter().copied())
    };
    let scalar = narrow.filter(keeps).unwrap_or(Scalar::F32);
    (Spec { name, dtype: dtype_of(scalar), shape: origin.shape.clone() }, scalar.encode(&values).into())
}

impl File {
    /// Every tensor, and the modules that need more than theirs.
    pub(crate) fn restore(&self) -> Result<(Vec<Arc<Tensor>>, Modules)> {
        let file = Arc::<str>::from(self.path.display().to_string());
        let (mut tensors, mut modules) = (IndexMap::new(), IndexMap::<String, Module>::new());
        for (record, origin, pieces) in self.tensors().filter(|(_, origin, _)| !origin.source.is_empty()) {
            let spec = Spec { name: record.name.clone(), dtype: Dtype::U8, shape: vec![0] };
            let (whole, shared) = (Tensor::in_file(spec, Bytes::new(), file.clone()), Arc::new(origin.clone()));
            let mut add = |(spec, bytes): (Spec, Bytes)| {
                let tensor = Arc::new(whole.standing_for(spec, bytes));
                // Each part of a module that was split has a copy of its global scale.
                let earlier = tensors.insert(tensor.name().to_owned(), tensor.clone());
                let is_new = earlier.is_none_or(|earlier: Arc<Tensor>| {
                    earlier.name().ends_with(SCALE) && earlier.bytes == tensor.bytes
                });
                is_new.then_some(tensor).with_context(|| format!("{whole} repeats another; convert its source again"))
            };
            for (source, piece) in origin.sources().zip(pieces) {
                if let Some(small) = &origin.small {
                    ensure!(record.kind == BlockType::F32, "{whole} is not F32; convert its source again");
                    add(small_tensor(source, origin, small, &piece))?;
                    if let Function::Times(name) = &small.1 {
                        let spec = Spec { name: name.clone(), dtype: Dtype::F32, shape: vec![1, piece.len() / 4] };
                        add((spec, Scalar::F32.encode(&vec![1.0; piece.len() / 4]).into()))?;
                    }
                    continue;
                }
                let new = || Module { kind: record.kind, parts: Vec::new(), multiplier: None };
                let module = modules.entry(source.clone()).or_insert_with(new);
                let agrees = module.kind == record.kind && module.parts.iter().all(|part| part.1.shape == origin.shape);
                ensure!(agrees && origin.shape.len() == 2, "{whole} is not part of a matrix; convert its source again");
                let suffix =
                    if module.parts.is_empty() { "weight".into() } else { format!("weight_{}", module.parts.len()) };
                let spec = match record.kind.scalar().filter(|_| origin.keeps_order()) {
                    Some(scalar) => Spec::of_module(&source, &suffix, dtype_of(scalar), &origin.shape),
                    None => Spec::of_module(&source, &suffix, Dtype::U8, &[piece.len()]),
                };
                module.parts.push((add((spec, piece))?, shared.clone()));
            }
        }
        let special = modules.into_iter().filter(|(_, module)| module.parts[0].0.scalar().is_none());
        let matrices = special.map(|(name, mut module)| {
            let multiplier = tensors.get(&format!("{name}{SCALE}"));
            module.multiplier = multiplier.filter(|_| module.kind == BlockType::Nvfp4).cloned();
            let (first, origin) = module.parts[0].clone();
            let shape = [origin.shape[0], origin.shape[1]];
            (name.clone(), Matrix::new(name, shape, first, Encoding::Gguf(Box::new(module))))
        });
        let matrices = matrices.collect();
        Ok((tensors.into_values().collect(), matrices))
    }
}
