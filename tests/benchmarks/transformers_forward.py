"""Times transformers in BF16 on a GPU. It uses fla's kernels if they are installed.

Usage: transformers_forward.py MODEL LENGTH...          the forward pass, without the head
       transformers_forward.py MODEL --decode LENGTH    greedy decoding after a prompt of that length
"""

import json
import sys
import time
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM

STEPS = 64


def best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def decode_seconds(model: torch.nn.Module, ids: torch.Tensor) -> float:
    latest = model(ids, use_cache=True)

    def decode() -> None:
        nonlocal latest
        for _ in range(STEPS):
            latest = model(latest.logits[:, -1:].argmax(-1), past_key_values=latest.past_key_values)

    # cuDNN's attention plans anew for every length of the cache, which would take most of the time.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return best_seconds(decode) / STEPS


def forward_seconds(model: torch.nn.Module, ids: torch.Tensor) -> float:
    return best_seconds(lambda: model.model(ids, use_cache=False))


@torch.no_grad()
def main(folder: str, *lengths: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")
    measure, lengths = (decode_seconds, lengths[1:]) if lengths[0] == "--decode" else (forward_seconds, lengths)
    for length in map(int, lengths):
        seconds = measure(model, torch.randint(model.config.vocab_size, (1, length), device="cuda"))
        print(json.dumps({"length": length, "seconds": seconds, "fla": "fla.ops" in sys.modules}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
