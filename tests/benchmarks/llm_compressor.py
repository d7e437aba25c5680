"""Quantizes a model's routed experts with llm-compressor, the peer to beat, and times it.

Usage: llm_compressor.py SOURCE_DIR OUT_DIR {rtn,gptq} {MXFP4A16,NVFP4A16} [TEXT] [options]
Without TEXT, calibration uses random tokens, which serves for timing alone.
The last line is JSON. `seconds` covers loading, quantizing and saving, and leaves imports out.
"""

import argparse
import json
import resource
import sys
import time
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.utils import load_context
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "oracle"))
import judge  # noqa: E402
import k3  # noqa: E402
from checkpoint import read_weights  # noqa: E402


class Conv(k3.ShortConv):
    def __init__(self, hidden_size: int, kernel_size: int, activation: str):
        super().__init__(hidden_size, kernel_size)

    def forward(self, x: Tensor, **_: object) -> tuple[Tensor, None]:
        return super().forward(x), None


class GatedNorm(k3.Norm):
    def __init__(self, size: int, eps: float, activation: str):
        super().__init__(size, eps)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return super().forward(x) * gate.sigmoid()


def portable_kda(q, k, v, g, beta, A_log, dt_bias, lower_bound, **_) -> tuple[Tensor, None]:
    q, k = (t * torch.rsqrt(t.square().sum(-1, keepdim=True) + 1e-6) for t in (q, k))
    decay = lower_bound * torch.sigmoid(A_log.exp()[:, None] * (g + dt_bias.view(len(A_log), -1)))
    return k3.delta_rule(q, k, v, decay, beta.sigmoid()), None


def load_k3(source: Path) -> nn.Module:
    """The vendor's model code as llm-compressor ships it, with its three GPU-only kernels replaced."""
    import einops
    from llmcompressor.modeling.kimi_k3 import modeling_kimi_linear as vendor

    vendor.ShortConvolution, vendor.FusedRMSNormGated, vendor.chunk_kda = Conv, GatedNorm, portable_kda
    vendor.rearrange = einops.rearrange
    config = vendor.KimiLinearConfig(**json.loads((source / "config.json").read_text()), use_cache=False)
    config._attn_implementation, config.name_or_path = "eager", str(source)
    model = vendor.KimiLinearForCausalLM(config).float()
    model.load_state_dict(read_weights(source))
    return model.eval()


def restore_dtypes(source: Path, out: Path) -> None:
    """The peer runs in float32 where that is faster; its size is counted with kept tensors at the source's dtype."""
    dtypes = {name: tensor.dtype for name, tensor in read_weights(source).items()}
    for file in out.glob("*.safetensors"):
        tensors = load_file(file)
        for name, tensor in tensors.items():
            if tensor.dtype == torch.float32 and not name.endswith("_scale"):
                tensors[name] = tensor.to(dtypes.get(name, torch.bfloat16))
        save_file(tensors, file, {"format": "pt"})


def main(a: argparse.Namespace) -> None:
    start = time.time()
    cfg = json.loads((a.source / "config.json").read_text())
    options = {"batch_size": a.batch, "moe_calibrate_all_experts": not a.routed_only}
    if "attn_res_block_size" in cfg:
        model, options["pipeline"] = load_k3(a.source), "basic"
    else:
        with load_context():
            model = AutoModelForCausalLM.from_pretrained(
                a.source, dtype="auto" if judge.DEVICE == "cuda" and not a.text else torch.float32
            )
    scheme = preset_name_to_scheme(a.scheme, [r"re:.*\.experts\.\d+\.\w+$"])
    if a.observer:
        scheme.weights.observer = a.observer
    tokenizer = AutoTokenizer.from_pretrained(a.source)
    if a.method == "rtn":
        oneshot(model=model, processor=tokenizer, recipe=QuantizationModifier(config_groups={"experts": scheme}))
    else:
        if a.text:
            ids = judge.windows(a.source, a.text, a.windows, a.length)
        else:
            ids = torch.randint(cfg["vocab_size"], (a.windows, a.length), generator=torch.manual_seed(0))
        data = Dataset.from_dict(
            {"input_ids": ids.tolist()}
            | ({} if "pipeline" in options else {"attention_mask": torch.ones_like(ids).tolist()})
        )
        recipe = GPTQModifier(
            config_groups={"experts": scheme}, **({"batched_quantization": 32} if judge.DEVICE == "cpu" else {})
        )
        oneshot(
            model=model,
            processor=tokenizer,
            dataset=data,
            recipe=recipe,
            max_seq_length=a.length,
            num_calibration_samples=a.windows,
            **options,
        )
    quantized = time.time()
    model.save_pretrained(a.out, save_compressed=True)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    gpu = torch.cuda.max_memory_allocated() / 2**30 if judge.DEVICE == "cuda" else 0
    figures = {
        "seconds": time.time() - start,
        "saving_seconds": time.time() - quantized,
        "host_gib": host,
        "gpu_gib": gpu,
    }
    if model.dtype == torch.float32:
        restore_dtypes(a.source, a.out)
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("method", choices=["rtn", "gptq"])
    parser.add_argument("scheme")
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--windows", type=int, default=128)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--routed-only", action="store_true", help="each expert sees only its own tokens")
    parser.add_argument("--observer", help="a scale search of llm-compressor's, such as mse")
    main(parser.parse_args())
