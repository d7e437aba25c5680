"""Measures the peak memory of `quantize`, mapped pages included, on checkpoints that it makes and then removes.

Usage: memory.py WORK ROW...

    large     A sparse checkpoint of 21 GB under --memory 4GiB, rounded to nearest
    depth     A calibrated run at 2 and at 20 layers
    small     A calibrated run of 20 small layers, under a cap that is less than their size
    text      A calibrated run that spills, at one and at ten times the text
    kimi-k3   On a GPU: one layer at Kimi K3's widths, with as many experts as WORK's disk holds

The program is taken from target/release, or from the folder in LATENTQ_PROGRAMS. Linux only.
"""

import itertools
import json
import math
import os
import random
import shutil
import subprocess
import sys
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import shaped
from compare import PROGRAMS, gpu_meter

POOL_VALUES = 1 << 20


@cache
def pool(dtype: str, kind: str) -> bytes:
    """Random weights of one kind, as `shaped.py` has them."""
    mean, deviation = {"embed": (0, 1), "norm": (1, 0.02)}.get(kind, (0, 0.02))
    values = array("f", (random.gauss(mean, deviation) for _ in range(POOL_VALUES))).tobytes()
    return array("H", values)[1::2].tobytes() if dtype == "BF16" else values


def drawn_bytes(name: str, dtype: str, shape: list[int]) -> Iterator[memoryview]:
    """Runs of a pool from random starts, which is as fast as the disk."""
    values = memoryview(pool(dtype, next((kind for kind in ("embed", "norm") if kind in name), "")))
    size, left = shaped.SIZES[dtype], math.prod(shape)
    while left:
        start = random.randrange(POOL_VALUES // 2)
        count = min(left, POOL_VALUES - start)
        left -= count
        yield values[start * size : (start + count) * size]


@contextmanager
def checkpoint(work: Path, config: dict, shards: list[list[shaped.Spec]], sparse: bool = False) -> Iterator[Path]:
    try:
        shaped.write(work / "model", config, shards, None if sparse else drawn_bytes)
        yield work / "model"
    finally:
        shutil.rmtree(work / "model")


def moe(layers: int, width: int, neurons: int, experts: int) -> tuple[dict, list[list[shaped.Spec]]]:
    """A Qwen3 with experts in every layer."""
    config = dict(model_type="qwen3_moe", hidden_size=width, vocab_size=4096, num_hidden_layers=layers, head_dim=64)
    config |= dict(num_attention_heads=width // 64, num_key_value_heads=width // 64, num_experts_per_tok=2)
    config |= dict(num_experts=experts, moe_intermediate_size=neurons, intermediate_size=neurons)
    table, square = [4096, width], [width, width]
    shards = [[*shaped.weights("model.", embed_tokens=table, norm=[width]), *shaped.weights("", lm_head=table)]]
    for at in (f"model.layers.{layer}." for layer in range(layers)):
        parts = [
            shaped.weights(at, input_layernorm=[width], post_attention_layernorm=[width]),
            shaped.weights(f"{at}self_attn.", q_proj=square, k_proj=square, v_proj=square, o_proj=square),
            shaped.weights(f"{at}self_attn.", q_norm=[64], k_norm=[64]),
            shaped.weights(f"{at}mlp.", gate=[experts, width]),
            *(shaped.mlp(f"{at}mlp.experts.{expert}.", width, neurons) for expert in range(experts)),
        ]
        shards.append(list(itertools.chain(*parts)))
    return config, shards


def quantize(row: str, model: Path, *options: object) -> float:
    """Prints a row, and gives the peak resident size in GiB as the kernel counted it."""
    out, idle, gpu, start = model.with_name("out"), gpu_meter()(), 0.0, time.perf_counter()
    command = [PROGRAMS / "latentq", "quantize", model, "-o", out, "--json", *options]
    with model.with_name("result.json").open("w+") as result:
        process = subprocess.Popen(list(map(str, command)), stdout=result)
        while (ended := os.wait4(process.pid, os.WNOHANG))[0] == 0:
            gpu = max(gpu, gpu_meter()() - idle)
            time.sleep(0.02)
        if ended[1]:
            sys.exit(f"{row} failed")
        result.seek(0)
        outcome, peak, seconds = json.load(result), ended[2].ru_maxrss / 2**20, time.perf_counter() - start
    shutil.rmtree(out)
    sizes = f"{outcome['source_bytes'] / 1e9:.2f} GB to {outcome['bytes'] / 1e9:.2f} GB"
    print(f"{row}: {sizes}, KL {outcome['kl']}, {seconds:.1f} s, {peak:.3f} GiB host, {gpu:.1f} GiB GPU", flush=True)
    return peak


def hold(name: str, value: float, limit: float) -> None:
    print(f"{name}: {value:.3f}, and the limit is {limit}", flush=True)
    if not value <= limit:
        sys.exit(1)


def large(work: Path) -> None:
    with checkpoint(work, *moe(17, 2048, 768, 128), sparse=True) as model:
        hold("GiB", quantize("nearest under 4 GiB", model, "--method", "nearest", "--memory", "4GiB"), 4)


def depth(work: Path) -> None:
    peaks = {"under a cap": [], "default": []}
    for layers in (2, 20):
        with checkpoint(work, *moe(layers, 1024, 512, 32)) as model:
            for name, options in (("default", []), ("under a cap", ["--memory", "4GiB"])):
                peaks[name].append(quantize(f"{layers} layers, {name}", model, "--windows", 4, *options))
    for name, (shallow, deep) in peaks.items():
        hold(f"20 layers over 2, {name}", deep / shallow, 1.1)


def small(work: Path) -> None:
    with checkpoint(work, *moe(20, 512, 256, 32)) as model:
        hold("GiB", quantize("20 layers under 0.375 GiB", model, "--windows", 4, "--memory", "384MiB"), 0.375)


def text(work: Path) -> None:
    words = work / "words.txt"
    words.write_text(" ".join("".join(random.choices("etaoinshrdlu", k=5)) for _ in range(200_000)))
    with checkpoint(work, *moe(2, 1024, 512, 32)) as model:
        options = ["--uniform", "--calibration", words, "--memory", "512MiB"]
        little, much = (quantize(f"{count} windows", model, *options, "--windows", count) for count in (64, 640))
    hold("ten times the text over once", much / little, 1.1)


def kimi_k3(work: Path) -> None:
    # Each expert takes 16 bits a weight in the source and 4.5 in the output; the rest of the layer is copied.
    experts = min(896, int((shutil.disk_usage(work).free - 5e9) / (3 * 3072 * 3584 * 20.5 / 8)))
    config = shaped.k3_config(1, experts, 4096, 0)
    with checkpoint(work, config, shaped.k3_shards(config, "", packed=False)) as model:
        limits = ["--device", "cuda", "--gpu-memory", "40GiB", "--memory", "32GiB"]
        quantize(f"Kimi K3, {experts} experts", model, "--uniform", *limits)


if __name__ == "__main__":
    rows = {"large": large, "depth": depth, "small": small, "text": text, "kimi-k3": kimi_k3}
    if len(sys.argv) < 3 or not set(sys.argv[2:]) <= set(rows):
        sys.exit(__doc__)
    random.seed(0)
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:]:
        rows[name](Path(sys.argv[1]))
