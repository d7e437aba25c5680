"""Writes checkpoints with the shapes of released models, for timing and memory alone.

Usage: shaped.py {qwen3.5,kimi-k3,nemotron-super} OUT LAYERS [--experts N]     random weights
       shaped.py kimi-k3-mxfp4 OUT LAYERS [--experts N]                         the same, with experts as released
       shaped.py kimi-k3-inventory OUT                                          all of Kimi K3, as sparse files
"""

import argparse
import json
import math
import shutil
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

NANO = Path(__file__).resolve().parents[1] / "fixtures" / "k3-nano"
SIZES = {"BF16": 2, "F32": 4, "U8": 1}
Spec = tuple[str, str, list[int]]


def k3_config(layers: int, experts: int, vocabulary: int, first_dense: int) -> dict:
    full = [n for n in range(1, layers + 1) if n % 4 == 0 or n == 93]
    config = json.loads((NANO / "config.json").read_text())
    config["linear_attn_config"] |= {
        "full_attn_layers": full,
        "kda_layers": [n for n in range(1, layers + 1) if n not in full],
        "num_heads": 96,
        "head_dim": 128,
    }
    sizes = dict(hidden_size=7168, intermediate_size=33792, num_hidden_layers=layers, vocab_size=vocabulary)
    attention = dict(num_attention_heads=96, num_key_value_heads=96, q_lora_rank=1536, kv_lora_rank=512)
    heads = dict(qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, attn_res_block_size=12)
    moe = dict(num_experts=experts, num_experts_per_token=16, num_shared_experts=2, moe_intermediate_size=3072)
    return (
        config
        | sizes
        | attention
        | heads
        | moe
        | dict(routed_expert_hidden_size=3584, first_k_dense_replace=first_dense)
    )


def plain(prefix: str, shapes: dict[str, list[int]], dtype: str = "BF16") -> Iterator[Spec]:
    return ((f"{prefix}{name}", dtype, shape) for name, shape in shapes.items())


def weights(prefix: str, **shapes: list[int]) -> Iterator[Spec]:
    return plain(prefix, {f"{name}.weight": shape for name, shape in shapes.items()})


def mlp(prefix: str, width: int, neurons: int) -> Iterator[Spec]:
    return weights(prefix, gate_proj=[neurons, width], up_proj=[neurons, width], down_proj=[width, neurons])


def k3_layer(config: dict, index: int, at: str, packed: bool) -> Iterator[Spec]:
    d, inner = 7168, 12288
    yield from weights(
        at, input_layernorm=[d], post_attention_layernorm=[d], self_attention_res_norm=[d], mlp_res_norm=[d]
    )
    yield from weights(at, self_attention_res_proj=[1, d], mlp_res_proj=[1, d])
    mixer = f"{at}self_attn."
    yield from weights(mixer, g_proj=[inner, d], o_proj=[d, inner])
    if index + 1 in config["linear_attn_config"]["kda_layers"]:
        yield from weights(mixer, q_proj=[inner, d], k_proj=[inner, d], v_proj=[inner, d], b_proj=[96, d])
        yield from weights(mixer, f_a_proj=[128, d], f_b_proj=[inner, 128])
        small = {f"{name}_conv1d.weight": [inner, 1, 4] for name in "qkv"}
        yield from plain(mixer, small | {"A_log": [128], "dt_bias": [inner], "o_norm.weight": [128]}, "F32")
    else:
        yield from weights(mixer, q_a_proj=[1536, d], q_a_layernorm=[1536], q_b_proj=[18432, 1536])
        yield from weights(mixer, kv_a_proj_with_mqa=[576, d], kv_a_layernorm=[512], kv_b_proj=[24576, 512])
    if index < config["first_k_dense_replace"]:
        yield from mlp(f"{at}mlp.", d, 33792)
        return
    moe, experts = f"{at}block_sparse_moe.", config["num_experts"]
    yield from weights(moe, gate=[experts, d], routed_expert_down_proj=[3584, d], routed_expert_up_proj=[d, 3584])
    yield from weights(moe, routed_expert_norm=[3584])
    yield f"{moe}gate.e_score_correction_bias", "F32", [experts]
    yield from mlp(f"{moe}shared_experts.", d, 6144)
    for expert in range(experts):
        for name, (rows, columns) in dict(w1=(3072, 3584), w2=(3584, 3072), w3=(3072, 3584)).items():
            parts = {"weight_packed": [rows, columns // 2], "weight_scale": [rows, columns // 32]}
            module = f"{moe}experts.{expert}.{name}."
            yield from plain(module, parts, "U8") if packed else plain(module, {"weight": [rows, columns]})


def k3_shards(config: dict, prefix: str, packed: bool) -> list[list[Spec]]:
    layers = range(config["num_hidden_layers"])
    shards = [list(k3_layer(config, index, f"{prefix}model.layers.{index}.", packed)) for index in layers]
    table = [config["vocab_size"], 7168]
    ends = weights(
        f"{prefix}model.", embed_tokens=table, norm=[7168], output_attn_res_norm=[7168], output_attn_res_proj=[1, 7168]
    )
    return [*shards, [*ends, *weights(prefix, lm_head=table)]]


def k3_vision() -> list[list[Spec]]:
    projector = plain(
        "mm_projector.", {"proj.0.weight": [4096, 4096], "proj.2.weight": [7168, 4096], "post_norm.weight": [7168]}
    )
    tower = [*weights("vision_tower.patch_embed.", proj=[1024, 3, 14, 14], pos_emb=[64, 64, 1024])]
    tower += weights("vision_tower.encoder.", final_layernorm=[1024])
    for block in (f"vision_tower.encoder.blocks.{index}." for index in range(27)):
        tower += weights(block, norm0=[1024], norm1=[1024], wqkv=[4608, 1024], wo=[1024, 1536])
        tower += weights(f"{block}mlp.", fc0=[4096, 1024], fc1=[1024, 4096])
    return [list(projector), tower]


def nemotron_super(layers: int, experts: int) -> tuple[dict, list[list[Spec]]]:
    """`layers` pairs of a Mamba-2 layer and an expert layer."""
    d = 4096
    config = dict(model_type="nemotron_h", hidden_size=d, vocab_size=4096, hybrid_override_pattern="ME" * layers)
    config |= dict(mamba_num_heads=128, mamba_head_dim=64, ssm_state_size=128, n_groups=8, conv_kernel=4)
    config |= dict(n_routed_experts=experts, num_experts_per_tok=22, moe_intermediate_size=2688, moe_latent_size=1024)
    config |= dict(moe_shared_expert_intermediate_size=5376, routed_scaling_factor=5.0)
    shards = [[*weights("backbone.", embeddings=[4096, d], norm_f=[d]), *weights("", lm_head=[4096, d])]]
    for pair in range(layers):
        mamba, moe = (f"backbone.layers.{2 * pair + offset}." for offset in range(2))
        specs = [*weights(mamba, norm=[d]), *weights(moe, norm=[d])]
        specs += weights(f"{mamba}mixer.", in_proj=[18560, d], out_proj=[d, 8192], norm=[8192], conv1d=[10240, 1, 4])
        specs += plain(f"{mamba}mixer.", {"conv1d.bias": [10240], "A_log": [128], "D": [128], "dt_bias": [128]})
        specs += weights(f"{moe}mixer.", gate=[experts, d], fc1_latent_proj=[1024, d], fc2_latent_proj=[d, 1024])
        specs += plain(f"{moe}mixer.", {"gate.e_score_correction_bias": [experts]})
        specs += weights(f"{moe}mixer.shared_experts.", up_proj=[5376, d], down_proj=[d, 5376])
        for expert in range(experts):
            specs += weights(f"{moe}mixer.experts.{expert}.", up_proj=[2688, 1024], down_proj=[1024, 2688])
        shards.append(specs)
    return config, shards


def random_bytes(name: str, dtype: str, shape: list[int]) -> Iterator[memoryview]:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if dtype == "U8":
        low, high = (119, 121) if name.endswith("scale") else (0, 256)
        yield torch.randint(low, high, shape, dtype=torch.uint8, device=device).cpu().numpy().data
        return
    values = torch.randn(shape, device=device)
    # Large embeddings keep tokens distinct through the layers, so that routing spreads.
    values = values if "embed" in name else 1 + 0.02 * values if "norm" in name else 0.02 * values
    yield values.to(torch.bfloat16 if dtype == "BF16" else torch.float32).view(torch.uint8).cpu().numpy().data


def add_tokenizer(out: Path) -> None:
    for file in NANO.glob("tokenizer*.json"):
        shutil.copyfile(file, out / file.name)


def write(out: Path, config: dict, shards: list[list[Spec]], data: Callable[..., Iterator[memoryview]] | None) -> None:
    """With no `data`, the files are sparse."""
    out.mkdir(parents=True)
    files = {}
    for number, specs in enumerate(shards, 1):
        file_name, header, end = f"model-{number:05}-of-{len(shards):06}.safetensors", {}, 0
        for name, dtype, shape in specs:
            start, end = end, end + math.prod(shape) * SIZES[dtype]
            header[name], files[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}, file_name
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with (out / file_name).open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            if data is None:
                file.truncate(8 + len(text) + end)
            else:
                file.writelines(run for spec in specs for run in data(*spec))
    (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}, indent=2))
    (out / "config.json").write_text(json.dumps(config, indent=2))
    add_tokenizer(out)


def qwen(out: Path, layers: int, experts: int) -> None:
    """Qwen3.5-35B-A3B's layers, saved by transformers so that the peer can load them."""
    import torch
    from transformers import Qwen3_5MoeForCausalLM, Qwen3_5MoeTextConfig

    config = Qwen3_5MoeTextConfig(vocab_size=32768, num_hidden_layers=layers, num_experts=experts)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = Qwen3_5MoeForCausalLM._from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("mlp.gate.weight") or "embed_tokens" in name:
            torch.nn.init.normal_(parameter, std=1.0 if "embed_tokens" in name else 0.02)
    model.save_pretrained(out, max_shard_size="4GB")
    add_tokenizer(out)


def make(kind: str, out: Path, layers: int = 1, experts: int | None = None) -> None:
    if kind == "qwen3.5":
        qwen(out, layers, experts or 256)
    elif kind in ("kimi-k3", "kimi-k3-mxfp4"):
        config = k3_config(layers, experts or 64, 4096, 0)
        write(out, config, k3_shards(config, "", packed=kind != "kimi-k3"), random_bytes)
    elif kind == "nemotron-super":
        write(out, *nemotron_super(layers, experts or 512), random_bytes)
    else:
        config = k3_config(93, 896, 163840, 1)
        shards = k3_shards(config, "language_model.", packed=True) + k3_vision()
        write(out, {"model_type": "kimi_k3", "text_config": config}, shards, None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["qwen3.5", "kimi-k3", "kimi-k3-mxfp4", "nemotron-super", "kimi-k3-inventory"])
    parser.add_argument("out", type=Path)
    parser.add_argument("layers", type=int, nargs="?", default=1)
    parser.add_argument("--experts", type=int)
    make(**vars(parser.parse_args()))
