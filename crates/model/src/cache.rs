//! What a sequence leaves behind for its later tokens.

use anyhow::Result;
use latentq_compute::{Device, Shape, Tensor, View, ViewMut};
use serde::Serialize;

/// What one sublayer keeps of one sequence.
#[derive(Default)]
pub(crate) struct Memory {
    /// A convolution's last inputs.
    inputs: Option<Tensor>,
    /// A recurrence's state.
    state: Option<Tensor>,
    /// A row for each token that attention has seen, and room for more.
    rows: Option<Tensor>,
}

/// One sequence's past: fixed states for recurrent layers, and a growing row for each token in attention layers.
#[derive(Default)]
pub struct Cache {
    pub(crate) tokens: usize,
    expected: usize,
    sublayers: Vec<Memory>,
}

/// The bytes that a [`Cache`] has filled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct CacheBytes {
    /// In recurrent layers, whatever the length.
    pub fixed: u64,
    /// In attention layers.
    pub growing: u64,
}

impl CacheBytes {
    /// Both together.
    pub fn total(self) -> u64 {
        self.fixed + self.growing
    }
}

/// The first `tokens` rows, with room for `capacity`.
fn copy_rows(device: &Device, rows: &Tensor, tokens: usize, capacity: usize) -> Result<Tensor> {
    let mut copy = device.narrowing(true).blank_result([1, capacity, rows.width()])?;
    device.assign(copy.view_mut().rows(0..tokens), rows.view().rows(0..tokens))?;
    Ok(copy)
}

impl Cache {
    /// The tokens that it has been through.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Says how long the sequence will probably get, which saves copying as it grows.
    pub fn expect(&mut self, tokens: usize) {
        self.expected = tokens;
    }

    /// Whether a fork may go back to an earlier token. A recurrence's state cannot.
    pub fn can_rewind(&self) -> bool {
        self.sublayers.iter().all(|memory| memory.state.is_none())
    }

    /// What it has filled.
    pub fn bytes(&self) -> CacheBytes {
        let all = |tensor: &Tensor| (tensor.size() * tensor.value_bytes()) as u64;
        let filled = |rows: &Tensor| (self.tokens * rows.width() * rows.value_bytes()) as u64;
        CacheBytes {
            fixed: self.sublayers.iter().flat_map(|memory| memory.inputs.iter().chain(&memory.state)).map(all).sum(),
            growing: self.sublayers.iter().flat_map(|memory| &memory.rows).map(filled).sum(),
        }
    }

    /// A copy, as it was after `tokens` tokens, that can go its own way.
    pub fn fork(&self, device: &Device, tokens: usize) -> Result<Self> {
        assert!(tokens == self.tokens || (1..self.tokens).contains(&tokens) && self.can_rewind());
        let whole = |tensor: &Option<Tensor>| tensor.as_ref().map(|tensor| device.copy(tensor.view())).transpose();
        let fork = |memory: &Memory| {
            let rows = memory.rows.as_ref().map(|rows| copy_rows(device, rows, tokens, tokens)).transpose()?;
            Ok(Memory { inputs: whole(&memory.inputs)?, state: whole(&memory.state)?, rows })
        };
        Ok(Self { tokens, expected: 0, sublayers: self.sublayers.iter().map(fork).collect::<Result<_>>()? })
    }

    pub(crate) fn past(&mut self, sublayer: usize) -> Past<'_> {
        self.sublayers.resize_with(self.sublayers.len().max(sublayer + 1), Memory::default);
        Past { tokens: self.tokens, expected: self.expected, memory: &mut self.sublayers[sublayer] }
    }
}

/// One sublayer's part of a cache.
pub(crate) struct Past<'a> {
    /// The tokens before this pass.
    pub tokens: usize,
    expected: usize,
    memory: &'a mut Memory,
}

fn or_zeros<'a>(tensor: &'a mut Option<Tensor>, device: &Device, shape: Shape) -> Result<&'a mut Tensor> {
    match tensor {
        Some(tensor) => Ok(tensor),
        None => Ok(tensor.insert(device.zeros(shape)?)),
    }
}

impl Past<'_> {
    pub fn inputs(&mut self, device: &Device, shape: Shape) -> Result<&mut Tensor> {
        or_zeros(&mut self.memory.inputs, device, shape)
    }

    pub fn state(&mut self, device: &Device, shape: Shape) -> Result<&mut Tensor> {
        or_zeros(&mut self.memory.state, device, shape)
    }

    /// The rows of the next `length` tokens.
    fn next_rows(&mut self, device: &Device, length: usize, width: usize) -> Result<ViewMut<'_>> {
        let end = self.tokens + length;
        let capacity = if end <= self.expected { self.expected } else { end + end / 4 + 64 };
        let rows = match self.memory.rows.take() {
            Some(rows) if rows.lines() >= end => rows,
            Some(rows) => copy_rows(device, &rows, self.tokens, capacity)?,
            None => device.blank_result([1, capacity, width])?,
        };
        Ok(self.memory.rows.insert(rows).view_mut().rows(self.tokens..end))
    }
}

/// The sequences that a block is given.
pub(crate) struct Sequences<'a> {
    /// Tokens of each in this pass.
    pub length: usize,
    /// The past of each, unless nothing is remembered.
    pub pasts: Vec<Past<'a>>,
}

impl Sequences<'_> {
    /// Remembers `[1, tokens, width]` parts side by side, and gives each sequence's rows so far.
    pub fn remember(&mut self, device: &Device, parts: [View; 2]) -> Result<Vec<View<'_>>> {
        let (length, split, width) = (self.length, parts[0].width(), parts[0].width() + parts[1].width());
        for (part, columns) in parts.into_iter().zip([0..split, split..width]) {
            let targets =
                self.pasts.iter_mut().map(|past| Ok(past.next_rows(device, length, width)?.columns(columns.clone())));
            device.scatter(targets.collect::<Result<_>>()?, part.sequences(length))?;
        }
        let pasts = self.pasts.iter();
        Ok(pasts
            .map(|past| past.memory.rows.as_ref().expect("just filled").view().rows(0..past.tokens + length))
            .collect())
    }
}

/// Attention of `[tokens, heads, width]` queries over each sequence's keys and values, which end with their own.
pub(crate) fn attend_to_pasts(device: &Device, queries: View, pasts: &[[View; 2]], scale: f32) -> Result<Tensor> {
    match (pasts, queries.shape()[0]) {
        (&[[keys, values]], length @ 2..) => device.attend(queries, keys, values, length, scale),
        _ => device.attend_latest(queries, pasts, scale),
    }
}
