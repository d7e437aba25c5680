"""What transformers lacks, added to its Llama and Qwen3 models: basis experts, value residuals, layer scales."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def expand_basis_experts(tensors: dict[str, Tensor], activation: str) -> None:
    """MoBE: replaces each coefficient matrix A by A f(sum of alpha_j B_j), which leaves a plain qwen3_moe."""
    f = {"silu": F.silu, "tanh": torch.tanh}[activation]
    for name in [name for name in tensors if name.endswith((".B_gate", ".B_up"))]:
        mlp, _, side = name.rpartition(".B_")
        bases, alphas = tensors.pop(name).float(), tensors.pop(f"{mlp}.W_{side}").float()
        for expert, mixed in enumerate(torch.einsum("em,mid->eid", alphas, bases)):
            key = f"{mlp}.experts.{expert}.{side}_proj.weight"
            tensors[key] = tensors[key].float() @ f(mixed)


def take(tensors: dict[str, Tensor], suffix: str, layers: range) -> dict[int, Tensor]:
    return {index: tensors.pop(f"model.layers.{index}.{suffix}").float() for index in layers}


class ValueResidual:
    """V <- lambda[0] * V_first + lambda[1] * V on the output of v_proj, in every layer after the first."""

    def __init__(self, cfg: dict, tensors: dict[str, Tensor]):
        self.lambdas = take(tensors, "self_attn.value_residual_lambda", range(1, cfg["num_hidden_layers"]))

    def attach(self, layers: nn.ModuleList) -> None:
        for index, layer in enumerate(layers):
            layer.self_attn.v_proj.register_forward_hook(partial(self.mix, index))

    def mix(self, index: int, _module: nn.Module, _inputs: tuple, values: Tensor) -> Tensor:
        if index == 0:
            self.first = values
            return values
        of_first, of_own = self.lambdas[index].to(values)
        return of_first * self.first + of_own * values


class LayerScale:
    """h += scale * attention(...), with one learned scale per channel."""

    def __init__(self, cfg: dict, tensors: dict[str, Tensor]):
        self.scales = take(tensors, "self_attn_layer_scale.scale", range(cfg["num_hidden_layers"]))

    def attach(self, layers: nn.ModuleList) -> None:
        for index, layer in enumerate(layers):
            layer.self_attn.o_proj.register_forward_hook(partial(self.scale, index))

    def scale(self, index: int, _module: nn.Module, _inputs: tuple, branch: Tensor) -> Tensor:
        return self.scales[index].to(branch) * branch


# By config key. Each takes its own tensors out of the checkpoint, then hooks into the model built from the rest.
ADDITIONS = {"value_residual": ValueResidual, "attention_layer_scale": LayerScale}
