"""Builds the float32 reference model of a checkpoint of any supported family, quantized or not."""

import re
from collections import defaultdict
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

import k3
import variants
from checkpoint import read_config, read_weights

CARRIED = ("vision_tower.", "mm_projector.", "model.visual.", "mtp.")
GRANITE_EXPERT = re.compile(r"(.*\.block_sparse_moe)\.experts\.(\d+)\.(\w+)\.weight")


class Logits(nn.Module):
    """Gives a transformers model the signature of `k3.K3`."""

    def __init__(self, model: nn.Module):
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids, use_cache=False).logits


def stack_granite_experts(tensors: dict[str, Tensor]) -> None:
    """Granite's source layout stacks its experts, while quantized layouts list them one by one."""
    layers: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for name in list(tensors):
        if match := GRANITE_EXPERT.fullmatch(name):
            layers[match[1]][int(match[2])][match[3]] = tensors.pop(name)
    while layers:
        layer, by_number = layers.popitem()
        experts = [by_number[i] for i in range(len(by_number))]
        tensors[f"{layer}.input_linear.weight"] = torch.stack(
            [torch.cat([e["gate_proj"], e["up_proj"]]) for e in experts]
        )
        tensors[f"{layer}.output_linear.weight"] = torch.stack([e["down_proj"] for e in experts])


def from_transformers(cfg: dict, tensors: dict[str, Tensor]) -> nn.Module:
    if cfg["model_type"] == "granitemoe":
        stack_granite_experts(tensors)
    keys = deepcopy(cfg)  # transformers edits the nested rope settings in place.
    keys.pop("quantization_config", None)  # The tensors are decoded already.
    config = AutoConfig.for_model(**keys)
    model, info = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=torch.float32,
        experts_implementation="eager",  # The plain loop, which also runs in float64.
        output_loading_info=True,
    )
    if any(info.values()):
        raise ValueError(f"tensors do not match the model: {str(info)[:500]}")
    if cfg["model_type"] == "nemotron_h":
        # transformers 5.21 ignores time_step_limit and floors the step at time_step_min, which only seeds training.
        for layer in model.model.layers:
            if layer.block_type == "linear_attention":
                layer.mixer.time_step_limit = tuple(config.time_step_limit)
    return model


def build(cfg: dict, weights: dict[str, Tensor]) -> nn.Module:
    """A module from ids [batch, time] to logits. A missing or unexpected tensor is an error."""
    tensors = {name: t for name, t in weights.items() if not name.startswith(CARRIED)}
    if "attn_res_block_size" in cfg:
        return k3.K3(cfg).load(tensors)
    if "num_B" in cfg:
        variants.expand_basis_experts(tensors, cfg["activation"])
    additions = [addition(cfg, tensors) for key, addition in variants.ADDITIONS.items() if cfg.get(key)]
    model = from_transformers(cfg, tensors)
    for addition in additions:
        addition.attach(model.model.layers)
    return Logits(model)


def load(folder: Path) -> nn.Module:
    return build(read_config(folder), read_weights(folder))
