//! Copies between host and GPU. Large ones go through two pinned buffers, one filling while the other travels.

use std::sync::Arc;

use anyhow::Result;
use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaEvent, CudaSlice, DeviceRepr, PinnedHostSlice, result};
use latentq_codec::{Element, Scalar, Stored};
use latentq_kernels::Source;
use rayon::prelude::*;

use super::arguments::{ByValue, RawElement, address, blocks};
use super::gpu::{Gpu, lock};
use crate::{Shape, Tensor};

const BUFFER: usize = 32 << 20;
/// Bytes that one thread copies at a time, and the size from which pinning pays.
const TASK: usize = 1 << 19;

pub struct Staging {
    buffers: [(PinnedHostSlice<u8>, CudaEvent); 2],
}

impl Staging {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        // SAFETY: bytes are valid with any bits.
        let buffer = || anyhow::Ok((unsafe { context.alloc_pinned_with_flags(BUFFER, 0) }?, context.new_event(None)?));
        Ok(Self { buffers: [buffer()?, buffer()?] })
    }
}

/// The kernels' `Piece`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Piece {
    scalars: usize,
    codes: usize,
    first: usize,
    count: usize,
    element: RawElement,
    scalar: u32,
    block: u32,
    divisor: f32,
    /// The number of a type that has spans, or zero.
    spans: u32,
}

/// Runs of host bytes and where each goes in one block of GPU memory.
#[derive(Default)]
struct Runs<'a> {
    runs: Vec<(usize, &'a [u8])>,
    end: usize,
}

impl<'a> Runs<'a> {
    fn push(&mut self, bytes: &'a [u8]) -> usize {
        let start = self.end.next_multiple_of(16);
        self.runs.push((start, bytes));
        self.end = start + bytes.len();
        start
    }

    /// Fills `out` with the part of the block that starts at `start`.
    fn copy(&self, start: usize, out: &mut [u8]) {
        let (first, end) = (self.runs.partition_point(|(at, bytes)| at + bytes.len() <= start), start + out.len());
        for &(at, bytes) in self.runs[first..].iter().take_while(|(at, _)| *at < end) {
            let (from, to) = (at.max(start), end.min(at + bytes.len()));
            out[from - start..to - start].copy_from_slice(&bytes[from - at..to - at]);
        }
    }
}

impl Gpu {
    /// A short list, such as indices.
    pub fn upload<T: DeviceRepr>(&self, values: &[T]) -> Result<CudaSlice<T>> {
        let mut memory = self.allocate(values.len())?;
        self.timed("upload lists", || Ok(self.stream.memcpy_htod(values, &mut memory)?))?;
        Ok(memory)
    }

    pub fn upload_optional<T: DeviceRepr>(&self, values: Option<&[T]>) -> Result<Option<CudaSlice<T>>> {
        values.map(|values| self.upload(values)).transpose()
    }

    /// Runs of bytes, end to end.
    pub fn upload_joined<'a>(&self, pieces: impl Iterator<Item = &'a [u8]>) -> Result<CudaSlice<u8>> {
        let mut runs = Runs::default();
        for bytes in pieces {
            runs.runs.push((runs.end, bytes));
            runs.end += bytes.len();
        }
        self.upload_runs(&runs)
    }

    fn upload_runs(&self, runs: &Runs) -> Result<CudaSlice<u8>> {
        if runs.end <= TASK {
            let mut bytes = vec![0; runs.end];
            runs.copy(0, &mut bytes);
            return self.upload(&bytes);
        }
        let (memory, mut staging) = (self.allocate(runs.end)?, lock(&self.staging));
        self.timed("upload weights", || {
            for start in (0..runs.end).step_by(BUFFER) {
                let (buffer, sent) = &mut staging.buffers[start / BUFFER % 2];
                sent.synchronize()?;
                let buffer = &mut buffer.as_mut_slice()?[..BUFFER.min(runs.end - start)];
                buffer.par_chunks_mut(TASK).enumerate().for_each(|(task, out)| runs.copy(start + task * TASK, out));
                // SAFETY: the target has room, and the buffer is left alone until the event below.
                unsafe { result::memcpy_htod_async(address(&memory) + start as u64, buffer, self.stream.cu_stream()) }?;
                sent.record(&self.stream)?;
            }
            Ok(())
        })?;
        Ok(memory)
    }

    /// Sends the pieces as they are stored, and decodes them on the GPU.
    pub fn load(&self, shape: Shape, pieces: &[Stored]) -> Result<Tensor> {
        let (out, mut runs, mut filled) = (self.blank(shape)?, Runs::default(), 0);
        if let [Stored::Plain(Scalar::F32, bytes)] = pieces
            && bytes.len() == out.size() * size_of::<f32>()
            && bytes.len() <= TASK
        {
            self.timed("upload lists", || {
                // SAFETY: the sizes are equal, and the driver has read pageable memory when it returns.
                Ok(unsafe { result::memcpy_htod_async(out.raw().data, bytes, self.stream.cu_stream()) }?)
            })?;
            return Ok(out);
        }
        let describe = pieces.iter().map(|piece| {
            let (scalar, scalars, codes, element, block, divisor) = match *piece {
                Stored::Plain(scalar, bytes) => (scalar, bytes, &[][..], Element::Int8, 0, 1.0),
                Stored::Packed { layout, codes, scales, divisor } => {
                    (layout.scale, scales, codes, layout.element, layout.block as u32, divisor)
                }
            };
            let (scalars, codes, first, count) = (runs.push(scalars), runs.push(codes), filled, piece.size());
            filled += count;
            ByValue(Piece {
                scalars,
                codes,
                first,
                count,
                element: element.into(),
                scalar: scalar as u32,
                block,
                divisor,
                spans: if let Element::Spans(kind) = element { kind as u32 } else { 0 },
            })
        });
        let table = self.upload(&describe.collect::<Vec<_>>())?;
        assert_eq!(filled, out.size(), "the pieces do not fill {shape:?}");
        let (bytes, longest) = (self.upload_runs(&runs)?, pieces.iter().map(Stored::size).max().unwrap_or(0));
        let config = blocks([pieces.len(), longest.div_ceil(4096).min(4096)], [256, 1], 0);
        self.launch(Source::Codec, "decode", config, &[&out.raw().data, &address(&bytes), &address(&table)])?;
        Ok(out)
    }

    /// Waits for queued work, and reads `count` values from memory that the caller keeps alive.
    pub fn download<T: Pod>(&self, from: u64, count: usize) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(count);
        let (out, stream) = (bytemuck::cast_slice_mut::<T, u8>(&mut values), self.stream.cu_stream());
        self.timed("download", || {
            if out.len() <= TASK {
                // SAFETY: the caller vouches for the source, and the copy ends before `out` is read.
                unsafe { result::memcpy_dtoh_async(out, from, stream) }?;
                return Ok(self.stream.synchronize()?);
            }
            let mut staging = lock(&self.staging);
            let (total, mut parts) = (out.len(), out.chunks_mut(BUFFER));
            for turn in 0..=total.div_ceil(BUFFER) {
                if turn * BUFFER < total {
                    let (buffer, arrived) = &mut staging.buffers[turn % 2];
                    let buffer = &mut buffer.as_mut_slice()?[..BUFFER.min(total - turn * BUFFER)];
                    // SAFETY: as above; the next turn waits for the event before it reads the buffer.
                    unsafe { result::memcpy_dtoh_async(buffer, from + (turn * BUFFER) as u64, stream) }?;
                    arrived.record(&self.stream)?;
                }
                if let Some(part) = (turn > 0).then(|| parts.next()).flatten() {
                    let (buffer, arrived) = &staging.buffers[(turn - 1) % 2];
                    arrived.synchronize()?;
                    let tasks = part.par_chunks_mut(TASK).zip(buffer.as_slice()?.par_chunks(TASK));
                    tasks.for_each(|(out, bytes)| out.copy_from_slice(&bytes[..out.len()]));
                }
            }
            Ok(())
        })?;
        Ok(values)
    }
}
