"""Reads a checkpoint folder, decoding whatever is in the compressed-tensors layout."""

import json
from pathlib import Path

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig
from compressed_tensors.utils.match import match_name
from safetensors.torch import load_file
from torch import Tensor

FP4_PAIRS = unpack_fp4_from_uint8(torch.arange(256, dtype=torch.uint8)[:, None], 256, 2, dtype=torch.float32)


def read_config(folder: Path) -> dict:
    """The text model's config, lifted out of a multimodal wrapper if there is one."""

    def untag(value: dict) -> dict | float:
        # transformers writes an infinity as {"__float__": "Infinity"}.
        return float(value["__float__"]) if "__float__" in value else value

    config = json.loads((folder / "config.json").read_text(), object_hook=untag)
    outer = {key: config[key] for key in ("quantization_config", "tie_word_embeddings") if key in config}
    return config.get("text_config", config) | outer


def scheme_of(module: str, config: QuantizationConfig) -> QuantizationArgs | None:
    if any(match_name(module, rule) for rule in config.ignore or []):
        return None
    groups = config.config_groups.values()
    named = [g for g in groups if any(match_name(module, t) for t in g.targets)]
    if len(named) > 1:
        raise ValueError(f"{module} matches {len(named)} groups")
    found = named or [g for g in groups if "Linear" in g.targets]
    return found[0].weights if found else None


def decode(parts: dict[str, Tensor], args: QuantizationArgs) -> Tensor:
    scale = parts["weight_scale"]
    scale = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    if args.type == "float" and args.num_bits == 4:
        values = FP4_PAIRS[parts["weight_packed"].long()].flatten(-2)
        if args.strategy == "tensor_group":
            scale = scale / parts["weight_global_scale"].float()
    elif args.type == "float":
        values = parts["weight"].float()
    else:
        if not args.symmetric:
            raise ValueError("asymmetric integer weights are not supported here")
        values = unpack_from_int32(parts["weight_packed"], args.num_bits, torch.Size(parts["weight_shape"])).float()
    rows, columns = args.block_structure or (1, args.group_size or 0)
    if columns > 0:
        scale = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(values), : values.shape[1]]
    return values * scale


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Float tensors under their on-disk names. Each module is decoded under the scheme that config.json gives it."""
    tensors = {name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}
    declared = read_config(folder).get("quantization_config")
    config = declared and QuantizationConfig.model_validate(declared)
    for module in [n.removesuffix(".weight_scale") for n in tensors if n.endswith(".weight_scale")]:
        args = scheme_of(module, config) if config else None
        if args is None:
            raise ValueError(f"{module} is quantized, but config.json gives it no scheme")
        suffixes = ("weight", "weight_packed", "weight_scale", "weight_global_scale", "weight_shape")
        parts = {s: tensors.pop(f"{module}.{s}") for s in suffixes if f"{module}.{s}" in tensors}
        for unused in ("input_scale", "input_global_scale"):
            tensors.pop(f"{module}.{unused}", None)
        tensors[f"{module}.weight"] = decode(parts, args)
    return tensors
