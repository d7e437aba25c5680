//! The forward pass, one stage at a time, so that only one sublayer's weights need be resident.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use latentq_compute::{Device, Function, MAX_BATCH, Routing, Tensor, View};

use crate::blocks::Carried;
use crate::cache::Sequences;
use crate::{Block, Cache, Run, Sublayer};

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
    carried: Carried,
    /// Each sequence's past, which the pass brings up to date. With none, sequences start here and leave nothing.
    pub caches: Vec<Cache>,
    /// If this is there, each stage that has experts adds its number and its routes.
    pub routings: Option<Vec<(usize, Routing)>>,
}

impl Stream {
    /// Sequences that have not been through any stage.
    pub fn new(tokens: &[u32], length: usize) -> Self {
        assert!(!tokens.is_empty() && tokens.len().is_multiple_of(length));
        Self {
            tokens: tokens.to_vec(),
            length,
            hidden: None,
            frozen: Vec::new(),
            carried: Carried::default(),
            caches: Vec::new(),
            routings: None,
        }
    }

    /// The next tokens of one sequence, or the next one of each of up to [`MAX_BATCH`]. A failed pass spoils the caches.
    pub fn continuing(tokens: &[u32], caches: Vec<Cache>) -> Self {
        assert!(caches.len() == 1 || (caches.len() == tokens.len() && caches.len() <= MAX_BATCH));
        let length = tokens.len() / caches.len();
        Self { caches, ..Self::new(tokens, length) }
    }

    /// `[1, tokens, width]`: what the latest stage left.
    pub fn hidden(&self) -> View<'_> {
        self.hidden.as_ref().expect("the embedding comes first").view()
    }

    /// All that it holds on the device and shares with no fork, in a fixed order.
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let shared = self.frozen.iter_mut().chain(&mut self.carried.first_values);
        self.hidden.iter_mut().chain(shared.filter_map(Arc::get_mut))
    }

    /// A copy that can go its own way, without the caches.
    pub fn fork(&self, device: &Device) -> Result<Self> {
        Ok(Self {
            hidden: self.hidden.as_ref().map(|hidden| device.copy(hidden.view())).transpose()?,
            frozen: self.frozen.clone(),
            carried: self.carried.clone(),
            ..Self::new(&self.tokens, self.length)
        })
    }
}

impl Run<'_> {
    /// Takes a stream through the next of [`crate::Model::stages`].
    pub fn advance(&self, stage: usize, stream: &mut Stream) -> Result<()> {
        if let Some(sublayer) = self.model.sublayer(stage) {
            return Run { device: &self.device.narrowing(true), ..*self }.add_branch(stage, sublayer, stream);
        }
        stream.hidden = Some(if stage == 0 {
            self.embed(&stream.tokens)?
        } else {
            stream.caches.iter_mut().for_each(|cache| cache.tokens += stream.length);
            self.model.network.output.read(self, stream)?
        });
        (stream.frozen, stream.carried) = (Vec::new(), Carried::default());
        Ok(())
    }

    /// The logits at some rows of a stream that has been through every stage.
    pub fn logits(&self, stream: &Stream, rows: Range<usize>) -> Result<Tensor> {
        let (network, hidden) = (&self.model.network, stream.hidden().rows(rows));
        self.project(&network.head, self.device.apply(Function::Times(network.multipliers.logits), hidden)?.view())
    }

    /// Decodes only the rows that the tokens need.
    fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let (network, last) = (&self.model.network, tokens.iter().max().copied().unwrap_or(0));
        let table = self.resolve(&network.embedding);
        ensure!(
            (last as usize) < table.outputs(),
            "token id {last} is outside the model's {} embeddings; check the tokenizer",
            table.outputs()
        );
        let weights = self.keep((table.id, [u64::MAX; 2]), || table.hold(self.device, 0..1))?;
        self.device.look_up(&weights, tokens, network.multipliers.embedding)
    }

    fn add_branch(&self, stage: usize, sublayer: &Sublayer, stream: &mut Stream) -> Result<()> {
        let input = sublayer.reader.read(self, stream)?;
        let pasts = stream.caches.iter_mut().map(|cache| cache.past(stage - 1)).collect();
        let (x, sequences) = (input.view(), &mut Sequences { length: stream.length, pasts });
        let mut branch = match &sublayer.block {
            Block::Attention(block) => block.forward(self, x, sequences, &mut stream.carried),
            Block::LatentAttention(block) => block.forward(self, x, sequences),
            Block::Delta(block) => block.forward(self, x, sequences),
            Block::Mamba(block) => block.forward(self, x, sequences),
            Block::Mlp(block) => block.forward(self, x),
            Block::Moe(block) => block.forward(self, x).map(|(branch, routing)| {
                if let Some(routings) = &mut stream.routings {
                    routings.push((stage, routing));
                }
                branch
            }),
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
