"""Builds each family from vLLM's own classes, on no device, and asks vLLM which scheme each module gets.

No weights are loaded and no kernel runs. The config parser, the names, the fused modules and the matching are vLLM's.
"""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock, patch

import torch
import vllm.platforms
from safetensors.torch import load_file
from torch import Tensor, nn
from vllm.platforms.cpu import CpuPlatform


class NoKernels(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config: object) -> None:
        """The CPU back end would look for its kernels here."""


# vLLM's layers read the platform as they are imported.
vllm.platforms.current_platform = NoKernels()

from vllm import ModelRegistry  # noqa: E402
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.distributed import init_distributed_environment, initialize_model_parallel  # noqa: E402
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase  # noqa: E402
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod  # noqa: E402
from vllm.model_executor.model_loader.utils import initialize_model  # noqa: E402

from harness import FAMILIES, Tally, latentq, quantize, random_model, scratch  # noqa: E402

PLANS = {"default": [], "9 bits": ["--bits", 9], "mxfp4": ["--format", "mxfp4"]}
MODELOPT = {"W4A16_NVFP4": ("float", 4, 16), "INT8_PB_WO": ("int", 8, 32), "FP8_PER_CHANNEL_PER_TOKEN": ("float", 8, 0)}

# What layers call as they are built, to pick or set up kernels, and what they get here.
KERNEL_SETUP = {
    "torch.cuda.Stream": None,
    "torch.cuda.Event": None,
    "vllm.models.kimi_k3.nvidia.model.maybe_init_gemm_rs_ar": False,
    "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method.select_unquantized_moe_backend": (
        Mock(),
        Mock(),
    ),
}

Scheme = tuple[str, int, int] | None


def inner(name: str) -> str:
    return re.sub(r"^((model|language_model|backbone)\.)*", "", name).replace("embeddings", "embed_tokens")


def stored_schemes(folder: Path) -> dict[str, Scheme]:
    """Type, bits and group size of each module, from its tensors alone."""
    tensors = load_file(folder / "model.safetensors")

    def scheme(module: str, codes: Tensor) -> Scheme:
        if (scales := tensors.get(f"{module}.weight_scale")) is None:
            return None
        if codes.dtype == torch.float8_e4m3fn:
            return "float", 8, 0
        if codes.dtype == torch.int32:
            columns = int(tensors[f"{module}.weight_shape"][1])
            return "int", 32 * codes.shape[1] // columns, columns // scales.shape[1]
        kind, bits = ("int", 8) if codes.dtype == torch.int8 else ("float", 4)
        return kind, bits, 8 * codes.shape[1] // bits // scales.shape[1]

    modules = {match[1]: t for name, t in tensors.items() if (match := re.fullmatch(r"(.*)\.weight(_packed)?", name))}
    return {inner(module): scheme(module, codes) for module, codes in modules.items()}


def their_scheme(config, layer: nn.Module, prefix: str) -> Scheme:
    is_experts = hasattr(layer, "ckpt_down_proj_name")
    if config.get_name() == "mxfp4":
        return ("float", 4, 32) if is_experts else None
    if config.get_name().startswith("modelopt"):
        if config.is_layer_excluded(prefix) or "vision_tower" in prefix:
            return None
        is_mixed = config.get_name() == "modelopt_mixed"
        return MODELOPT.get(config._resolve_quant_algo(prefix) if is_mixed else config.quant_method)
    names = [prefix]
    if is_experts:
        projections = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
        names = [f"{prefix}.0.{name}" for name in projections if name]
    found = [config.get_scheme_dict(layer, name) for name in names]
    if any(other != found[0] for other in found):
        raise ValueError(f"the projections of {prefix} differ")
    weights = found[0] and found[0]["weights"]
    return weights and (weights.type, weights.num_bits, weights.group_size or 0)


def their_schemes(folder: Path) -> dict[str, Scheme]:
    """The scheme of each module that asks for one, under the checkpoint's names for its parts."""
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    # A class that is already imported is not inspected in a process of its own.
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    model = ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=128)
    config, schemes = VllmConfig(model_config=model), {}

    def record(self, layer: nn.Module, prefix: str) -> object:
        if isinstance(layer, AttentionLayerBase):
            return None
        parent, dot, leaf = inner(prefix).rpartition(".")
        # K3's loader also puts the gate into this module, which the mapping does not say.
        for part in self.packed_modules_mapping.get(leaf, [leaf]) + ["g_proj"] * (leaf == "in_proj_qkvgfab"):
            schemes[parent + dot + part] = their_scheme(self, layer, prefix)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    with set_current_vllm_config(config), patch.object(type(config.quant_config), "get_quant_method", record):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{folder.parent}/store", 0, "gloo")
            initialize_model_parallel()
        with torch.device("meta"):
            initialize_model(config)
    return schemes


def check(folder: Path, what: str, tally: Tally) -> None:
    stored, theirs = stored_schemes(folder), their_schemes(folder)
    asked = {module: re.sub(r"(\.experts)\.\d+\.\w+$", r"\1", module) for module in stored}
    wrong = [module for module, scheme in stored.items() if theirs.get(asked[module]) != scheme]
    # Stacked experts, and any part that the checkpoint names otherwise, must be plain.
    wrong += [module for module, scheme in theirs.items() if scheme and module not in asked.values()]
    wrong = [module for module in wrong if module in stored or not module.endswith(".g_proj")]
    wrong = [module for module in wrong if module != "lm_head" or module in stored]
    # The random K3 has only a sample of its projector's tensors.
    wrong = [module for module in wrong if module in stored or not module.startswith("mm_projector.")]
    kinds = {scheme for scheme in stored.values() if scheme}
    tally.expect(bool(kinds) and not wrong, f"{what}: {len(stored)} modules, {len(kinds)} schemes {wrong[:4] or ''}")


def main() -> None:
    tally = Tally()
    with scratch() as folder, ExitStack() as stubs:
        for name, result in KERNEL_SETUP.items():
            stubs.enter_context(patch(name, return_value=result))
        # The first model decides whether there is a group of ranks for experts.
        for name in sorted(FAMILIES, key=lambda name: name != "granitemoe"):
            source, packed, other = random_model(name, folder / name), folder / "packed", folder / "modelopt"
            for plan, options in PLANS.items():
                check(quantize(source, packed, "--edge-layers", 0, *options), f"{name}, {plan}", tally)
                latentq("convert", packed, "--to", "modelopt", "-o", other, "--force")
                if latentq("validate", other, "--engine", "vllm", codes=(0, 1))["ok"]:
                    check(other, f"{name}, {plan}, modelopt", tally)
    tally.finish()


if __name__ == "__main__":
    main()
