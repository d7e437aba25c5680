//! Attention and the recurrent blocks, under llama.cpp's names.

use anyhow::{Result, ensure};
use latentq_checkpoint::gguf::{Function, Order, Value};
use latentq_model::blocks::{Attention, Delta, DeltaInputs, LatentAttention, Mamba, Rope};
use latentq_model::{Block, Linear, Sublayer};

use super::Blueprint;
use super::architecture::Architecture;

const HEADS: &str = "attention.head_count";

impl<'a> Blueprint<'a> {
    pub(super) fn attention(&mut self, block: &'a Attention) -> Result<()> {
        let (width, parts) = (block.head_width, block.input.parts());
        self.set(HEADS, block.heads)?;
        self.set("attention.key_length", width)?;
        self.set("attention.value_length", width)?;
        if self.architecture == Architecture::GraniteMoe {
            self.set("attention.scale", block.scale)?;
        }
        block.rope.iter().try_for_each(|rope| self.rope(rope, width))?;
        for (name, matrix) in ["attn_q", "attn_k"].into_iter().zip(parts) {
            let paired = Order::of(0, &[[matrix.rows / width, width], [width / 2, 1], [2, width / 2]]);
            let rows = if self.architecture.rotates_neighbours() { paired } else { Order::default() };
            self.matrix(name, matrix).rows(rows);
        }
        self.matrix("attn_v", &parts[2]);
        for (name, norm) in ["attn_q_norm", "attn_k_norm"].into_iter().zip(block.head_norms.iter().flatten()) {
            self.norm(name, norm);
        }
        self.linear("attn_output", &block.output);
        Ok(())
    }

    fn rope(&mut self, rope: &Rope, head_width: usize) -> Result<()> {
        let (base, pairs) = (rope.base, rope.frequencies.len());
        ensure!(self.architecture.has_delta_net() || 2 * pairs == head_width, "it rotates whole heads in this family");
        self.set("rope.freq_base", base)?;
        self.set("rope.dimension_count", 2 * pairs)?;
        if self.architecture.is_qwen3_5() {
            // Text gives the three axes one position, so any sections do that interleave to cover every pair.
            let sections = [pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3, 0];
            self.set("rope.dimension_sections", Value::from_iter(sections.map(|pairs| pairs as i32)))?;
        }
        let unscaled = (0..pairs).map(|pair| base.powf(pair as f32 / pairs as f32).recip());
        let slowdowns: Vec<_> = unscaled.zip(&rope.frequencies).map(|(unscaled, own)| unscaled / own).collect();
        if slowdowns.iter().any(|slowdown| (slowdown - 1.0).abs() > 1e-5) {
            ensure!(self.architecture.rotates_neighbours(), "it does not scale this family's rope");
            self.constant("rope_freqs.weight", slowdowns);
        }
        Ok(())
    }

    /// llama.cpp caches the compressed vector, and folds the expansion into queries and results.
    pub(super) fn latent_attention(&mut self, block: &'a LatentAttention) -> Result<()> {
        let (parts, rank, heads, keys) = (block.input.parts(), block.expand.inputs(), block.heads, block.key_width);
        let values = block.output.inputs() / heads;
        let is_plain = block.query.is_none() && !block.gated;
        ensure!(
            is_plain || self.architecture == Architecture::KimiK3,
            "it has compressed queries and an output gate in Kimi K3 only"
        );
        self.set(HEADS, heads)?;
        self.set("attention.kv_lora_rank", rank)?;
        self.set("attention.key_length", rank + block.shared_key_width)?;
        self.set("attention.value_length", rank)?;
        self.set("attention.key_length_mla", keys + block.shared_key_width)?;
        self.set("attention.value_length_mla", values)?;
        self.set("rope.dimension_count", block.shared_key_width)?;
        self.matrix(if block.query.is_some() { "attn_q_a" } else { "attn_q" }, &parts[0]);
        if let Some((norm, expand)) = &block.query {
            self.set("attention.q_lora_rank", expand.inputs())?;
            self.norm("attn_q_a_norm", norm);
            self.linear("attn_q_b", expand);
        }
        self.matrix("attn_kv_a_mqa", &parts[1]);
        self.norm("attn_kv_a_norm", &block.norm);
        let [mut for_keys, mut for_values] =
            ["attn_k_b", "attn_v_b"].map(|name| self.tensor_of(name, &block.expand.parts()[0]));
        (for_keys.shape, for_keys.origin.transposed) = (vec![heads, rank, keys], Some(keys));
        for_keys.origin.rows = Order::of(0, &[[heads, keys + values], [keys, 1]]);
        for_values.shape = vec![heads, values, rank];
        for_values.origin.rows = Order::of(keys, &[[heads, keys + values], [values, 1]]);
        self.linear("attn_k_b", &block.expand).tensors = vec![for_keys, for_values];
        if block.gated {
            self.matrix("attn_gate", &parts[2]);
        }
        self.linear("attn_output", &block.output);
        Ok(())
    }

    pub(super) fn delta(&mut self, block: &'a Delta) -> Result<()> {
        ensure!(block.key_width == block.value_width, "it needs the delta rule's keys and values to be equally wide");
        self.set("ssm.conv_kernel", block.convolution.weights[0].tensor.spec.shape[2])?;
        self.norm("ssm_norm", &block.norm);
        match &block.inputs {
            DeltaInputs::Kimi { input, decay, gate } => self.kimi_delta(block, input, decay, gate.as_ref()),
            DeltaInputs::Qwen { input, rates, by_key_head } => {
                ensure!(
                    *by_key_head != self.architecture.is_qwen3_5(),
                    "it fuses DeltaNet's projections otherwise in this family"
                );
                self.qwen_delta(block, input, rates)
            }
        }
    }

    fn kimi_delta(
        &mut self,
        block: &'a Delta,
        input: &'a Linear,
        decay: &'a Linear,
        gate: Option<&'a [Linear; 2]>,
    ) -> Result<()> {
        let is_k3 = self.architecture == Architecture::KimiK3;
        let fits = gate.is_none() == is_k3 && (is_k3 || block.decay_floor.is_none());
        ensure!(fits, "it has a full-rank gate in Kimi K3 and nowhere else, and a bounded decay only there");
        self.set(HEADS, block.heads)?;
        self.set("kda.head_dim", block.key_width)?;
        block.decay_floor.into_iter().try_for_each(|floor| self.set("kda.gate_lower_bound", floor))?;
        let names = ["attn_q", "attn_k", "attn_v", "ssm_g", "ssm_f_a", "ssm_beta"];
        for (name, matrix) in names.into_iter().filter(|name| is_k3 || *name != "ssm_g").zip(input.parts()) {
            self.matrix(name, matrix);
        }
        self.linear("ssm_f_b", decay);
        for (name, factor) in ["ssm_g_a", "ssm_g_b"].into_iter().zip(gate.into_iter().flatten()) {
            self.linear(name, factor);
        }
        for (name, taps) in ["q", "k", "v"].into_iter().zip(&block.convolution.weights) {
            self.small(&format!("ssm_conv1d_{name}.weight"), taps, Function::Same);
        }
        let rates = &mut self.small("ssm_a", &block.decay.log_rate, Function::NegativeExponential).entry;
        rates.shape = if is_k3 { vec![block.heads] } else { vec![block.heads, 1] };
        rates.origin.rows = Order::of(0, &[[block.heads, 1]]);
        self.small("ssm_dt.bias", &block.decay.bias, Function::Same);
        self.linear("attn_output", &block.output);
        Ok(())
    }

    fn qwen_delta(&mut self, block: &'a Delta, input: &'a Linear, rates: &'a Linear) -> Result<()> {
        let (key_heads, width, shared) = (block.key_heads, block.key_width, block.heads / block.key_heads);
        let (probes, inner, is_tiled) = (2 * key_heads * width, block.heads * width, self.architecture.is_qwen3_5());
        self.set("ssm.state_size", width)?;
        self.set("ssm.group_count", key_heads)?;
        self.set("ssm.time_step_rank", block.heads)?;
        self.set("ssm.inner_size", inner)?;
        // For Qwen3.5 it wants every key head's first value head, then every second one, and so on.
        let heads = |skipped: usize, width: usize| match is_tiled {
            true => {
                let start = if skipped > 0 { Order::of(0, &[[skipped, 1]]) } else { Order::default() };
                start.then(skipped, &[[shared, width], [key_heads, shared * width], [width, 1]])
            }
            false => Order::default(),
        };
        if is_tiled {
            self.matrix("attn_qkv", &input.parts()[0]).rows(heads(probes, width));
            self.matrix("attn_gate", &input.parts()[1]).rows(heads(0, width));
            self.matrix("ssm_beta", &rates.parts()[0]).rows(heads(0, 1));
            self.matrix("ssm_alpha", &rates.parts()[1]).rows(heads(0, 1));
        } else {
            let (values, stride) = (shared * width, 2 * width * (1 + shared));
            let field = |length| [[key_heads, stride], [length, 1]];
            let [mut mixed, mut gate] = ["attn_qkv", "attn_gate"].map(|name| self.tensor_of(name, &input.parts()[0]));
            mixed.origin.rows = Order::of(0, &field(width)).then(width, &field(width)).then(2 * width, &field(values));
            gate.origin.rows = Order::of(2 * width + values, &field(values));
            (mixed.shape[0], gate.shape[0]) = (probes + inner, inner);
            self.linear("attn_qkv", input).tensors = vec![mixed, gate];
            self.linear("ssm_ba", rates).takes_scale = false;
        }
        let taps = &mut self.small("ssm_conv1d.weight", &block.convolution.weights[0], Function::Same).entry;
        taps.shape.remove(1);
        taps.origin.rows = heads(probes, width);
        self.small("ssm_a", &block.decay.log_rate, Function::NegativeExponential).entry.origin.rows = heads(0, 1);
        self.small("ssm_dt.bias", &block.decay.bias, Function::Same).entry.origin.rows = heads(0, 1);
        self.linear("ssm_out", &block.output).tensors[0].origin.columns = heads(0, width);
        Ok(())
    }

    pub(super) fn mamba(&mut self, block: &'a Mamba) -> Result<()> {
        let (heads, inner, taps) = (block.heads, block.heads * block.head_width, &block.convolution.weights[0]);
        let (low, high) = block.step_bounds;
        ensure!(low <= 0.0 && high == f32::INFINITY, "it does not implement `time_step_limit`");
        self.set("ssm.conv_kernel", taps.tensor.spec.shape[2])?;
        self.set("ssm.inner_size", inner)?;
        self.set("ssm.state_size", block.state_width)?;
        self.set("ssm.time_step_rank", heads)?;
        self.set("ssm.group_count", block.groups)?;
        self.linear("ssm_in", &block.input);
        self.small("ssm_conv1d.weight", taps, Function::Same).entry.shape.remove(1);
        match &block.convolution.bias {
            Some(bias) => _ = self.small("ssm_conv1d.bias", bias, Function::Same),
            // Its graph adds a bias whether there is one or not.
            None => self.constant(&format!("{}ssm_conv1d.bias", self.prefix), vec![0.0; block.convolution.channels()]),
        }
        self.small("ssm_dt.bias", &block.decay.bias, Function::Same);
        self.small("ssm_a", &block.decay.log_rate, Function::NegativeExponential).entry.shape = vec![heads, 1];
        self.small("ssm_d", &block.skip, Function::Same).entry.shape = vec![heads, 1];
        self.norm("ssm_norm", &block.norm).entry.shape = vec![block.groups, inner / block.groups];
        self.linear("ssm_out", &block.output);
        Ok(())
    }

    /// The keys that say which mixer each layer has.
    pub(super) fn mixer_schedule(&mut self, layers: &[&[Sublayer]]) -> Result<()> {
        let key_heads = layers.iter().map(|layer| match &layer[0].block {
            Block::Attention(block) => block.key_heads,
            Block::LatentAttention(_) => 1,
            _ => 0,
        });
        let key_heads: Vec<_> = key_heads.collect();
        let Some(first) = key_heads.iter().position(|&heads| heads > 0) else {
            anyhow::bail!("it needs a layer of attention")
        };
        if self.architecture.has_delta_net() {
            let is_periodic =
                key_heads.iter().zip(1usize..).all(|(&heads, at)| (heads > 0) == at.is_multiple_of(first + 1));
            ensure!(is_periodic, "it needs full attention at equal intervals");
            self.set("full_attention_interval", first + 1)?;
        }
        if self.architecture == Architecture::KimiK3 {
            self.set("attn_res.block_size", self.config().optional_size("attn_res_block_size")?.unwrap_or(0))?;
        }
        let by_layer = self.architecture.is_kimi() || self.architecture.is_nemotron();
        self.set(
            "attention.head_count_kv",
            if by_layer { Value::from_iter(key_heads) } else { key_heads[first].into() },
        )
    }
}
