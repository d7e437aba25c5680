"""Times transformers' forward pass in BF16 on a GPU, without the head. It uses fla's kernels if they are installed.

Usage: transformers_forward.py MODEL LENGTH...
"""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM


@torch.no_grad()
def main(folder: str, *lengths: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")
    for length in map(int, lengths):
        ids, times = torch.randint(model.config.vocab_size, (1, length), device="cuda"), []
        for _ in range(4):
            torch.cuda.synchronize()
            start = time.perf_counter()
            model.model(ids, use_cache=False)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        print(json.dumps({"length": length, "seconds": min(times), "fla": "fla.ops" in sys.modules}))


if __name__ == "__main__":
    main(*sys.argv[1:])
