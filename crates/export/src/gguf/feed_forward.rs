//! MLPs and experts, under llama.cpp's names.

use anyhow::{Context, Result, ensure};
use latentq_checkpoint::gguf::{Function, Origin, Value};
use latentq_compute::{Activation, Selection};
use latentq_model::blocks::{Bank, Moe};
use latentq_model::{Block, Sublayer};

use super::Blueprint;
use super::architecture::Architecture;

const EXPERTS: &str = "_exps";
/// llama.cpp's numbers for a router's function.
const SOFTMAX: u32 = 1;
const SIGMOID: u32 = 2;

impl<'a> Blueprint<'a> {
    pub(super) fn bank(&mut self, bank: &'a Bank, suffix: &str) -> Result<()> {
        let is_situ = matches!(bank.activation, Activation::Situ { .. });
        ensure!(is_situ == (self.architecture == Architecture::KimiK3), "it has SiTU in Kimi K3 and nowhere else");
        if let Activation::Situ { gate_cap, up_cap } = bank.activation {
            self.set("activation.situ_beta", gate_cap)?;
            self.set("activation.situ_linear_beta", up_cap.unwrap_or(0.0))?;
        }
        let inputs = &["gate", "up"][2 - bank.activation.branches()..];
        for (linear, names) in [(&bank.input, inputs), (&bank.output, &["down"])] {
            for (branch, name) in names.iter().enumerate() {
                let slot = self.matrix(&format!("ffn_{name}{suffix}"), &linear.parts()[branch]);
                if suffix == EXPERTS {
                    slot.matrices = linear.parts()[branch..].iter().step_by(names.len()).collect();
                    let stack = &mut slot.tensors[0];
                    stack.shape.insert(0, linear.count);
                    (stack.origin.source, stack.origin.experts) =
                        (Origin::pattern(&stack.origin.source), Some(linear.count));
                    slot.takes_scale = true;
                }
            }
        }
        Ok(())
    }

    pub(super) fn moe(&mut self, moe: &'a Moe) -> Result<()> {
        let (architecture, neurons) = (self.architecture, moe.experts.output.inputs());
        self.set("expert_count", moe.experts.input.count)?;
        self.set("expert_feed_forward_length", neurons)?;
        self.selection(moe.selection)?;
        self.linear("ffn_gate_inp", &moe.router).is_exact = true;
        if let Some(bias) = &moe.choice_bias {
            self.small("exp_probs_b.bias", bias, Function::Same);
        }
        if let Some(latent) = &moe.latent {
            ensure!(
                architecture != Architecture::KimiLinear,
                "it has latent experts in Kimi K3, but not in Kimi Linear"
            );
            let (key, name) =
                if architecture.is_kimi() { ("expert_latent_length", "routed") } else { ("moe_latent_size", "latent") };
            self.set(key, latent.up.inputs())?;
            self.linear(&format!("ffn_{name}_down"), &latent.down).takes_scale = false;
            self.linear(&format!("ffn_{name}_up"), &latent.up).takes_scale = false;
            latent.norm.iter().for_each(|norm| _ = self.norm("ffn_routed_norm", norm));
        }
        self.bank(&moe.experts, EXPERTS)?;
        if matches!(architecture, Architecture::GraniteMoe | Architecture::Qwen3Moe) {
            ensure!(moe.shared.is_none(), "it has no shared expert in this family");
            return Ok(());
        }
        let shared = moe.shared.as_ref().context("it needs a shared expert in this family")?;
        let shared_neurons = shared.mlp.output.inputs();
        self.set("expert_shared_feed_forward_length", shared_neurons)?;
        self.set("expert_shared_count", if architecture.is_kimi() { shared_neurons / neurons } else { 1 })?;
        if let Some(gate) = &shared.gate {
            let slot = self.linear("ffn_gate_inp_shexp", gate);
            (slot.is_exact, slot.tensors[0].shape) = (true, vec![gate.inputs()]);
        }
        self.bank(&shared.mlp, "_shexp")
    }

    fn selection(&mut self, selection: Selection) -> Result<()> {
        let architecture = self.architecture;
        self.set("expert_used_count", selection.per_token)?;
        if selection.kept_groups < selection.groups {
            self.set("expert_group_count", selection.groups)?;
            self.set("expert_group_used_count", selection.kept_groups)?;
        }
        if architecture.is_kimi() {
            self.set("expert_gating_func", if selection.softmax { SOFTMAX } else { SIGMOID })?;
        }
        if architecture.is_kimi() || architecture.is_nemotron() {
            self.set("expert_weights_scale", selection.scale)?;
            self.set("expert_weights_norm", selection.renormalize)?;
        } else {
            ensure!(selection.scale == 1.0, "it does not scale the experts' weights in this family");
        }
        let has_choice = architecture.is_nemotron() || architecture == Architecture::KimiK3;
        ensure!(selection.renormalize || has_choice, "it always renormalizes the experts' weights in this family");
        Ok(())
    }

    /// The keys that say which layers have an MLP, and which have experts.
    pub(super) fn feed_forward_schedule(&mut self, layers: &[&[Sublayer]]) -> Result<()> {
        let banks = layers.iter().map(|layer| match &layer[layer.len() - 1].block {
            Block::Mlp(bank) => (Some(true), bank.output.inputs()),
            Block::Moe(moe) => (Some(false), moe.experts.output.inputs()),
            _ => (None, 0),
        });
        let (is_dense, neurons): (Vec<_>, Vec<_>) = banks.unzip();
        let leading =
            is_dense.iter().take_while(|is_dense| self.architecture.is_kimi() && **is_dense == Some(true)).count();
        let is_mixed = [Some(true), Some(false)].iter().all(|kind| is_dense[leading..].contains(kind));
        ensure!(!is_mixed, "it does not mix dense layers and experts in this way");
        if self.architecture.is_kimi() {
            self.set("leading_dense_block_count", leading)?;
        }
        let by_layer = self.architecture.is_nemotron();
        self.set("feed_forward_length", if by_layer { Value::from_iter(neurons) } else { neurons[0].into() })
    }
}
