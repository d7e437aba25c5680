"""Encodes one matrix with compressed-tensors' own scale rules and compressors."""

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import Tensor


def scheme(layout: str, **weights: object) -> QuantizationScheme:
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(symmetric=True, **weights), format=layout)


def integer(bits: int, group: int) -> QuantizationScheme:
    return scheme("pack-quantized", num_bits=bits, type="int", strategy="group", group_size=group)


FP4 = {"num_bits": 4, "type": "float"}
SCHEMES = {
    "nvfp4": scheme(
        "nvfp4-pack-quantized", **FP4, strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn
    ),
    "mxfp4": scheme("mxfp4-pack-quantized", **FP4, strategy="group", group_size=32, scale_dtype=torch.uint8),
    "int4-g32": integer(4, 32),
    "int4-g64": integer(4, 64),
    "int4-g128": integer(4, 128),
    "int8": integer(8, 32),
    "fp8": scheme("float-quantized", num_bits=8, type="float", strategy="channel"),
}


def blocks(weight: Tensor, args: QuantizationArgs) -> Tensor:
    """A view [rows, blocks, elements] in which a block's elements share one scale."""
    return weight.unflatten(1, (-1, args.group_size or weight.shape[1]))


def default_scales(weight: Tensor, args: QuantizationArgs) -> dict[str, Tensor]:
    """Min-max scales, as float32 values that the stored dtype holds exactly."""
    low, high = blocks(weight, args).aminmax(dim=-1)
    if args.scale_dtype is None:
        # Integer and FP8 scales take the model's dtype.
        low, high = low.bfloat16(), high.bfloat16()
    scales = {}
    if args.strategy == "tensor_group":
        scales["weight_global_scale"] = generate_gparam(*weight.aminmax())
    scale, _ = calculate_qparams(low, high, args, scales.get("weight_global_scale"))
    return scales | {"weight_scale": scale.float()}


def compress(weight: Tensor, scales: dict[str, Tensor], scheme: QuantizationScheme) -> dict[str, Tensor]:
    """The stored tensors by suffix. Elements are rounded in float32."""
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    stored = compressor.compress({"weight": weight.float()} | scales, scheme)
    if scheme.weights.scale_dtype is None:
        stored["weight_scale"] = stored["weight_scale"].bfloat16()
    return {suffix: tensor.contiguous() for suffix, tensor in stored.items()}
