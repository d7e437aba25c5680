//! The forward pass, one stage at a time, so that only one sublayer's weights need be resident.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use latentq_compute::{Device, Function, Gather, Tensor, View};

use crate::{Block, Run, Sublayer};

/// A batch of equally long sequences on its way through a model.
pub struct Stream {
    /// The sequences, end to end.
    pub tokens: Vec<u32>,
    /// Tokens in each.
    pub length: usize,
    /// The residual stream or, under attention residuals, the running sum of the current block.
    hidden: Option<Tensor>,
    /// The sums of finished blocks.
    pub(crate) frozen: Vec<Arc<Tensor>>,
    /// Under value residuals, the first attention layer's values.
    pub(crate) first_values: Option<Arc<Tensor>>,
}

impl Stream {
    /// Sequences that have not been through any stage.
    pub fn new(tokens: &[u32], length: usize) -> Self {
        assert!(!tokens.is_empty() && tokens.len().is_multiple_of(length));
        Self { tokens: tokens.to_vec(), length, hidden: None, frozen: Vec::new(), first_values: None }
    }

    /// `[1, tokens, width]`: what the latest stage left.
    pub fn hidden(&self) -> View<'_> {
        self.hidden.as_ref().expect("the embedding comes first").view()
    }

    /// All that it holds on the device and shares with no fork, in a fixed order.
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let shared = self.frozen.iter_mut().chain(&mut self.first_values);
        self.hidden.iter_mut().chain(shared.filter_map(Arc::get_mut))
    }

    /// A copy that can go its own way.
    pub fn fork(&self, device: &Device) -> Result<Self> {
        Ok(Self {
            hidden: self.hidden.as_ref().map(|hidden| device.copy(hidden.view())).transpose()?,
            frozen: self.frozen.clone(),
            first_values: self.first_values.clone(),
            ..Self::new(&self.tokens, self.length)
        })
    }
}

impl Run<'_> {
    /// Takes a stream through the next of [`crate::Model::stages`].
    pub fn advance(&self, stage: usize, stream: &mut Stream) -> Result<()> {
        if let Some(sublayer) = self.model.sublayer(stage) {
            return self.add_branch(sublayer, stream);
        }
        stream.hidden = Some(if stage == 0 {
            self.embed(&stream.tokens)?
        } else {
            self.model.network.output.read(self, stream)?
        });
        (stream.frozen, stream.first_values) = (Vec::new(), None);
        Ok(())
    }

    /// The logits at some rows of a stream that has been through every stage.
    pub fn logits(&self, stream: &Stream, rows: Range<usize>) -> Result<Tensor> {
        let (network, hidden) = (&self.model.network, stream.hidden().rows(rows));
        self.project(&network.head, self.device.apply(Function::Times(network.multipliers.logits), hidden)?.view())
    }

    /// Decodes only the rows that the tokens need.
    fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let (network, mut distinct) = (&self.model.network, tokens.to_vec());
        distinct.sort_unstable();
        distinct.dedup();
        let (table, last) = (&self.resolve(&network.embedding).parts()[0], distinct[distinct.len() - 1]);
        ensure!(
            (last as usize) < table.rows,
            "token id {last} is outside the model's {} embeddings; check the tokenizer",
            table.rows
        );
        let stored = table.stored()?;
        let pieces: Vec<_> =
            distinct.iter().map(|&id| stored.rows(id as usize..id as usize + 1, table.columns)).collect();
        let rows: Vec<_> = tokens.iter().map(|id| distinct.partition_point(|other| other < id) as u32).collect();
        let factors = vec![network.multipliers.embedding; tokens.len()];
        let loaded = self.device.load([1, distinct.len(), table.columns], &pieces)?;
        self.device.gather(loaded.view(), Gather { rows: Some(&rows), columns: None, factors: Some(&factors) })
    }

    fn add_branch(&self, sublayer: &Sublayer, stream: &mut Stream) -> Result<()> {
        let input = sublayer.reader.read(self, stream)?;
        let (x, length) = (input.view(), stream.length);
        let mut branch = match &sublayer.block {
            Block::Attention(block) => block.forward(self, x, stream),
            Block::LatentAttention(block) => block.forward(self, x, length),
            Block::Delta(block) => block.forward(self, x, length),
            Block::Mamba(block) => block.forward(self, x, length),
            Block::Mlp(block) => block.forward(self, x),
            Block::Moe(block) => block.forward(self, x),
        }?;
        if let Some(scale) = &sublayer.output_scale {
            self.device.scale(branch.view_mut(), self.vector(scale, 1)?.view())?;
        }
        if sublayer.opens_block {
            stream.frozen.extend(stream.hidden.replace(self.device.zeros(branch.shape())?).map(Arc::new));
        }
        let hidden = stream.hidden.as_mut().expect("the embedding comes first");
        self.device.add(hidden.view_mut(), self.model.network.multipliers.branch, branch.view())
    }
}
