"""Times transformers in BF16 on a GPU. It uses fla's kernels if they are installed.

Usage: transformers_forward.py MODEL LENGTH...          the forward pass, without the head
       transformers_forward.py MODEL --decode LENGTH    greedy decoding after a prompt of that length
"""

import json
import sys
import time
from collections.abc import Callable

import torch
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


@torch.no_grad()
def main(folder: str, *lengths: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")
    for length in map(int, lengths[lengths[0] == "--decode" :]):
        ids = torch.randint(model.config.vocab_size, (1, length), device="cuda")
        if lengths[0] == "--decode":
            latest = model(ids, use_cache=True)

            def decode() -> None:
                nonlocal latest
                for _ in range(STEPS):
                    latest = model(latest.logits[:, -1:].argmax(-1), past_key_values=latest.past_key_values)

            seconds = best_seconds(decode) / STEPS
        else:
            seconds = best_seconds(lambda: model.model(ids, use_cache=False))
        print(json.dumps({"length": length, "seconds": seconds, "fla": "fla.ops" in sys.modules}))


if __name__ == "__main__":
    main(*sys.argv[1:])
