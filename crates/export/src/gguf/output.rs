//! A GGUF file that takes its matrices in any order.

use std::path::Path;

use anyhow::{Result, bail};
use latentq_checkpoint::gguf::{Entry, Function, Metadata, Origin, SCALE, Writer};
use latentq_checkpoint::{Dtype, Matrix, Places};
use latentq_codec::Scalar;
use latentq_codec::ggml::BlockType;

use super::Blueprint;
use super::blueprint::Small;

/// The revision of ggml's block layouts.
const QUANTIZATION_VERSION: u32 = 2;

/// A scale of one on the cache, which changes nothing. A build that does not know it refuses the file.
const NEWER_BUILDS_ONLY: &str = "blk.0.attn_k.k_scale";

/// llama.cpp's label for a file that is mostly of this type.
fn file_type(kind: BlockType) -> u32 {
    match kind {
        BlockType::F32 => 0,
        BlockType::F16 => 1,
        BlockType::Q4_0 => 2,
        BlockType::Q8_0 => 7,
        BlockType::Q4_K => 14,
        BlockType::Q6_K => 18,
        BlockType::Iq4_Nl => 25,
        BlockType::Iq4_Xs => 30,
        BlockType::Bf16 => 32,
        BlockType::Mxfp4 => 38,
        BlockType::Nvfp4 => 39,
    }
}

/// The tensor that multiplies each of an NVFP4 tensor's matrices.
fn multipliers(tensor: &Entry, source: String) -> Entry {
    let (experts, small) = (tensor.origin.experts, Some((Dtype::F32, Function::Same)));
    Entry {
        name: format!("{}{SCALE}", tensor.name.trim_end_matches(".weight")),
        kind: BlockType::F32,
        shape: vec![experts.unwrap_or(1)],
        origin: Origin { source, shape: vec![1], experts, small, ..Origin::default() },
    }
}

impl Small<'_> {
    /// A tensor that the source does not have.
    pub(super) fn constant(name: &str, values: Vec<f32>) -> Self {
        let entry =
            Entry { name: name.into(), kind: BlockType::F32, shape: vec![values.len()], origin: Origin::default() };
        Self { entry, factors: Vec::new(), values }
    }

    fn write(&self, writer: &Writer) -> Result<()> {
        let (Some((_, function)), [first, others @ ..]) = (&self.entry.origin.small, &self.factors[..]) else {
            return writer.write(&self.entry.name, &Scalar::F32.encode(&self.values));
        };
        let mut values: Vec<_> = first.values()?.into_iter().map(|value| function.apply(value)).collect();
        for factor in others {
            values.iter_mut().zip(factor.values()?).for_each(|(value, factor)| *value *= factor);
        }
        if !values.iter().all(|value| value.is_finite()) {
            bail!("{} overflows as llama.cpp stores it; check the checkpoint", first.tensor);
        }
        writer.write(&self.entry.origin.source, &Scalar::F32.encode(&values))
    }
}

/// A file whose small tensors are written, and whose matrices are awaited.
pub struct Output {
    writer: Writer,
}

fn guard(blueprint: &Blueprint, kinds: &[BlockType]) -> Option<Small<'static>> {
    let is_needed = blueprint.architecture.once_ignored_scales() && kinds.contains(&BlockType::Nvfp4);
    is_needed.then(|| Small::constant(NEWER_BUILDS_ONLY, vec![1.0]))
}

impl Output {
    fn contents(blueprint: &Blueprint, kinds: &[BlockType], keys: Metadata) -> Result<(Metadata, Vec<Entry>)> {
        assert_eq!(kinds.len(), blueprint.slots.len());
        let guard = guard(blueprint, kinds);
        let mut entries: Vec<_> = blueprint.smalls.iter().chain(&guard).map(|small| small.entry.clone()).collect();
        for (slot, &kind) in blueprint.slots.iter().zip(kinds) {
            if let Some(reason) = slot.objection(kind) {
                bail!("`{}` cannot be {kind}: {reason}", slot.name());
            }
            for tensor in &slot.tensors {
                entries.push(Entry { kind, ..tensor.clone() });
                entries.extend(
                    (kind == BlockType::Nvfp4).then(|| multipliers(tensor, format!("{}{SCALE}", tensor.origin.source))),
                );
            }
        }
        let weights = |kind: &BlockType| -> usize {
            entries.iter().filter(|entry| entry.kind == *kind).map(|entry| entry.shape.iter().product::<usize>()).sum()
        };
        let commonest = BlockType::ALL.into_iter().max_by_key(weights).expect("there are types");
        let mut metadata = blueprint.keys.clone();
        metadata.insert("general.file_type".into(), file_type(commonest).into());
        metadata.insert("general.quantization_version".into(), QUANTIZATION_VERSION.into());
        metadata.extend(keys);
        Ok((metadata, entries))
    }

    /// The size of the file that [`Output::create`] would start.
    pub fn bytes(blueprint: &Blueprint, kinds: &[BlockType], keys: Metadata) -> Result<u64> {
        let (metadata, entries) = Self::contents(blueprint, kinds, keys)?;
        Writer::bytes(metadata, &entries)
    }

    /// Starts a file in which each slot has its type from `kinds`. `keys` has the tokenizer, at least.
    pub fn create(path: &Path, blueprint: &Blueprint, kinds: &[BlockType], keys: Metadata) -> Result<Self> {
        let (metadata, entries) = Self::contents(blueprint, kinds, keys)?;
        let writer = Writer::create(path, metadata, entries)?;
        blueprint.smalls.iter().chain(&guard(blueprint, kinds)).try_for_each(|small| small.write(&writer))?;
        Ok(Self { writer })
    }

    /// Writes one matrix of a slot, from any thread: its rows in the source's order, as blocks of the slot's type.
    ///
    /// NVFP4 also has the `divisor` of its scales.
    pub fn write(&self, matrix: &Matrix, blocks: &[u8], divisor: Option<f32>) -> Result<()> {
        if let Some(divisor) = divisor {
            self.writer.write(&format!("{}{SCALE}", matrix.module), &divisor.recip().to_le_bytes())?;
        }
        self.writer.write(&matrix.module, blocks)
    }

    /// One of the writes of [`Output::write`]: a module's blocks, or under its name and [`SCALE`] its multiplier.
    pub fn write_named(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.writer.write(name, bytes)
    }

    /// The places of those writes, some of which an earlier run may have filled.
    pub fn places(&self) -> &dyn Places {
        &self.writer
    }

    /// Waits until what was written so far is on the disk.
    pub fn sync(&self) -> Result<()> {
        self.writer.sync()
    }

    /// Completes the file. It fails if a matrix was never written.
    pub fn finish(&self) -> Result<()> {
        self.writer.finish()
    }

    /// Gives a key of the complete file another text of the same length.
    pub fn amend(&self, key: &str, text: &str) -> Result<()> {
        self.writer.amend(key, text)
    }
}
