"""Draws a fixture's tensors, in their published dtypes and large enough that no non-linearity acts as a linear one."""

import re

import torch
from torch import Tensor

from encode import SCHEMES, compress, default_scales
from layouts import LAYOUTS

# The range of each tensor that is not a matrix. The first match wins.
RANGES = {
    "A_log$": (-1.5, 1.5),
    "dt_bias$": (-4.0, 0.5),  # Some heads forget within a token, and others remember the whole sequence.
    "e_score_correction_bias$": (-0.3, 0.3),
    "value_residual_lambda$": (0.3, 1.2),
    r"\.(bias|D|scale)$": (-1.0, 1.0),
    r"norm\w*\.weight$": (0.4, 1.4),
}
# A matrix's standard deviation is its gain over the root of its input width. The first match wins; the default is 1.
GAINS = {r"embed\w*\.weight$": 3.0, r"\.(q|q_b)_proj\.": 2.0, r"\.B_(gate|up)$": 14.0}
# SiTU bends at 4 on the gate branch and at 25 on the up branch.
SITU_GAINS = {r"\.(gate_proj|w1)\.": 3.0, r"\.(up_proj|w3)\.": 14.0, r"\.(down_proj|w2)\.": 0.05}
BASIS_GAINS = {r"experts\.\d+\.(gate|up)_proj": 0.2}
# What each family publishes in float32, whatever the dtype of the rest.
FLOAT32 = {
    "kimi_k3": ("A_log", "dt_bias", "conv1d.weight", "o_norm.weight", "e_score_correction_bias"),
    "kimi_linear": ("A_log", "dt_bias"),
    "nemotron_h": ("A_log", ".D", "e_score_correction_bias"),
    "qwen3_5": ("A_log", "linear_attn.norm.weight"),
    "qwen3_5_moe": ("A_log", "linear_attn.norm.weight"),
}


def first_match(table: dict, name: str, default: object = None) -> object:
    return next((value for pattern, value in table.items() if re.search(pattern, name)), default)


def draw(name: str, shape: tuple[int, ...], text: dict) -> Tensor:
    if name.endswith((".W_gate", ".W_up")):
        return (1.5 * torch.randn(shape)).softmax(-1)
    if bounds := first_match(RANGES, name):
        values = torch.empty(shape).uniform_(*bounds)
        # Beside Gated DeltaNet, every norm but its own multiplies by 1 + w.
        is_offset = "linear_num_key_heads" in text and "norm" in name and "linear_attn" not in name
        return values - 1 if is_offset else values
    gains = GAINS | (SITU_GAINS if text.get("hidden_act") == "situ" else {}) | (BASIS_GAINS if "num_B" in text else {})
    return torch.randn(shape) * first_match(gains, name, 1.0) * shape[-1] ** -0.5


def as_released_mxfp4(weight: Tensor) -> dict[str, Tensor]:
    """A quarter of the blocks get twice the usual scale, so that decoding and encoding again changes the bytes."""
    scheme = SCHEMES["mxfp4"]
    scale = default_scales(weight, scheme.weights)["weight_scale"]
    return compress(weight, {"weight_scale": torch.where(torch.rand_like(scale) < 0.25, 2 * scale, scale)}, scheme)


def random_tensors(config: dict) -> dict[str, Tensor]:
    family, text = config["model_type"], config.get("text_config", config)
    dtype = getattr(torch, text.get("dtype") or text["torch_dtype"])
    tensors = {}
    for name, shape in LAYOUTS[family](config).items():
        values = draw(name, shape, text)
        if family == "kimi_k3" and name.endswith("A_log"):
            values[text["linear_attn_config"]["num_heads"] :] = 0
        if "quantization_config" in text and ".experts." in name:
            tensors |= {name.removesuffix("weight") + suffix: t for suffix, t in as_released_mxfp4(values).items()}
        else:
            tensors[name] = values if name.endswith(FLOAT32.get(family, ())) else values.to(dtype)
    return tensors
