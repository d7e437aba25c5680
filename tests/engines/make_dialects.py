"""Writes tests/fixtures/dialects and the GGUF vectors in formats/vectors, with other projects' own code.

Beside each checkpoint, `<name>.expected.safetensors` has the product of every quantized module, as that project
decodes it, with the vector sin(1), sin(2), ...
"""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import gguf
import modelopt.torch.quantization as modelopt
import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from checkpoint import decode, scheme_of
from harness import ROOT, TOKENS, scratch
from make_fixtures import write_json, write_tensors

FOLDER = ROOT / "tests/fixtures/dialects"
GROUPS = [r"self_attn\.[qkv]_proj", r"self_attn\.o_proj", r"mlp\.(gate|up)_proj", r"mlp\.down_proj"]
PRESETS = ["NVFP4A16", "MXFP4A16", "W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK"]
PRESETS += ["FP8", "NVFP4", "MXFP8", "MXFP4"]


def llama(layers: int, width: int = 64, neurons: int = 96) -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": neurons, "num_hidden_layers": layers, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "bos_token_id": 256, "eos_token_id": 257}
    config = LlamaConfig(vocab_size=259, tie_word_embeddings=True, initializer_range=0.1, **sizes, **heads)
    config.architectures = ["LlamaForCausalLM"]
    return LlamaForCausalLM(config).to(torch.bfloat16)


def modules_of(folder: Path, suffix: str = "weight_scale") -> dict[str, dict[str, Tensor]]:
    tensors = {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
    modules = [name.removesuffix(f".{suffix}") for name in tensors if name.endswith(f".{suffix}")]
    return {m: {n.removeprefix(f"{m}."): t for n, t in tensors.items() if n.startswith(f"{m}.")} for m in modules}


def keep(folder: Path, name: str, weights: dict[str, Tensor]) -> None:
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    (FOLDER / name).mkdir(parents=True)
    for file in (*folder.glob("model*.safetensors*"), folder / "config.json", *folder.glob("hf_quant_config.json")):
        shutil.copyfile(file, FOLDER / name / file.name)
    products = {m: (w.double() @ torch.arange(1, w.shape[1] + 1).double().sin()).float() for m, w in weights.items()}
    save_file(products, FOLDER / f"{name}.expected.safetensors")


def llm_compressor(folder: Path) -> None:
    """Every fused group has another preset, with groups and blocks that suit a tiny model."""
    groups = {}
    for index, preset in enumerate(PRESETS):
        scheme = preset_name_to_scheme(preset, [rf"re:.*layers\.{index // 4}\.{GROUPS[index % 4]}$"])
        for arguments in filter(None, (scheme.weights, scheme.input_activations)):
            if arguments.group_size == 128:
                arguments.group_size = 32
            if arguments.block_structure:
                arguments.block_structure = [32, 32]
        groups[f"group_{index}"] = scheme
    model, recipe = llama(3), QuantizationModifier(config_groups=groups, ignore=["lm_head"])
    # llm-compressor reads the config again from where the model came.
    model.config.save_pretrained(folder)
    model.name_or_path = model.config._name_or_path = str(folder)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(ROOT / "tests/fixtures/families/tokenizer.json"))
    text = Dataset.from_dict({"input_ids": [TOKENS], "attention_mask": [[1] * len(TOKENS)]})
    oneshot(model=model, recipe=recipe, processor=tokenizer, dataset=text, num_calibration_samples=1)
    model.save_pretrained(folder, save_compressed=True)
    config = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])

    def weight(module: str, parts: dict[str, Tensor]) -> Tensor:
        arguments = scheme_of(module, config)
        if arguments.type == "float":
            return decode(parts, arguments)
        scheme = next(scheme for scheme in config.config_groups.values() if scheme.weights is arguments)
        parts = parts | {"weight_scale": parts["weight_scale"].float()}
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]

    keep(folder, "llm-compressor", {module: weight(module, parts) for module, parts in modules_of(folder).items()})


def model_optimizer(folder: Path, name: str, config: dict) -> None:
    model = llama(1)
    modelopt.quantize(model, deepcopy(config), lambda model: model(torch.tensor([TOKENS])))
    export_hf_checkpoint(model, export_dir=folder)

    def weight(parts: dict[str, Tensor]) -> Tensor:
        codes, scale = parts["weight"], parts["weight_scale"]
        if codes.dtype != torch.uint8:
            return codes.float() * scale.view(-1, 1)
        packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        return packed.dequantize(scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16})

    keep(folder, name, {module: weight(parts) for module, parts in modules_of(folder).items()})


def block_fp8(folder: Path) -> None:
    """DeepSeek's layout, with partial blocks at both edges, and every scale in another shard than its weights."""
    model, scales, weights = llama(1, width=160, neurons=136), {}, {}
    tensors = {name: t for name, t in model.state_dict().items() if name != "lm_head.weight"}
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        rows, columns = tensors[name].shape
        scale = torch.rand(-(-rows // 128), -(-columns // 128)) * 4e-3 + 2e-3
        spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        tensors[name], scales[f"{name}_scale_inv"] = (tensors[name] / spread).to(torch.float8_e4m3fn), scale
        weights[name.removesuffix(".weight")] = tensors[name].float() * spread
    write_tensors(folder, tensors | scales, 2)
    declared = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    write_json(folder / "config.json", model.config.to_dict() | {"quantization_config": declared})
    keep(folder, "block-fp8", weights)


def ggml_vectors() -> None:
    """Random codes under random finite scales, and the weights that gguf-py makes of them."""
    random = np.random.default_rng(0)
    for name in ("Q4_0", "Q8_0", "MXFP4", "NVFP4", "Q4_K", "Q6_K", "IQ4_NL", "IQ4_XS"):
        kind = gguf.GGMLQuantizationType[name]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (8, 256 // weights, size), np.uint8)
        if name == "MXFP4":
            blocks[..., 0] = blocks[..., 0] % 200 + 20
        elif name == "NVFP4":
            blocks[..., :4] %= 0x7F
        else:
            halves = blocks[..., {"Q4_K": slice(4), "Q6_K": slice(-2, None)}.get(name, slice(2))]
            halves[:] = random.normal(size=(*blocks.shape[:2], halves.shape[2] // 2)).astype(np.float16).view(np.uint8)
        blocks = blocks.reshape(8, -1)
        vector = {"blocks": blocks, "decoded": gguf.quants.dequantize(blocks, kind)}
        save_arrays(vector, ROOT / f"formats/vectors/gguf-{name.lower()}.safetensors")


if __name__ == "__main__":
    ggml_vectors()
    with scratch() as root:
        for made in ("block", "compressor", "nvfp4", "fp8", "rows"):
            (root / made).mkdir()
        block_fp8(root / "block")
        llm_compressor(root / "compressor")
        with_cache = modelopt.FP8_DEFAULT_CFG | {
            "quant_cfg": modelopt.FP8_DEFAULT_CFG["quant_cfg"] + modelopt.FP8_KV_CFG["quant_cfg"]
        }
        model_optimizer(root / "fp8", "modelopt-fp8", with_cache)
        model_optimizer(root / "rows", "modelopt-fp8-rows", modelopt.FP8_PER_CHANNEL_PER_TOKEN_CFG)
        model_optimizer(root / "nvfp4", "modelopt-nvfp4", modelopt.NVFP4_DEFAULT_CFG)
