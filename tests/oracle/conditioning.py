"""Measures how far a model's float32 logits can be trusted on one sequence."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class Float64(TorchFunctionMode):
    """Turns the models' own casts to float32 into casts to float64, and notes the closest top-k decision."""

    margin = math.inf

    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None):
        def widen(value: object) -> object:
            return torch.float64 if value is torch.float32 else value

        args, kwargs = [widen(a) for a in args], {key: widen(a) for key, a in (kwargs or {}).items()}
        result = (Tensor.double if func is Tensor.float else func)(*args, **kwargs)
        if func in (torch.topk, Tensor.topk):
            k, ranked = result.values.shape[-1], args[0].sort(descending=True).values
            if k < ranked.shape[-1]:
                self.margin = min(self.margin, (ranked[..., k - 1] - ranked[..., k]).min().item())
        return result


@torch.no_grad()
def measure(model: nn.Module, ids: list[int], logits: Tensor) -> tuple[float, float]:
    """The smallest routing margin, and the largest relative error of a position. Leaves the model in float64."""
    model.double()
    with Float64() as mode:
        exact = model(torch.tensor([ids]))[0]
    return mode.margin, ((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()
