"""Runs the runtime and its peers side by side.

Usage: generation.py gpu SOURCE PACKED               against transformers in BF16 on SOURCE
       generation.py cpu LLAMA_CPP TEXT PACKED...    against the llama.cpp installed in LLAMA_CPP, on the same weights

The programs are found as in compare.py. Linux only.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import HERE, PROGRAMS, measure, script

LATENTQ = PROGRAMS / "latentq"
CONTEXT, STEPS, ROUNDS = 512, 64, 5


def bench(packed: str, batch: int, context: int) -> list[str]:
    sizes = ["--batch", batch, "--context", context, "--tokens", STEPS]
    return list(map(str, [LATENTQ, "bench", packed, *sizes, "--json"]))


def figures(command: list[str]) -> dict:
    """Without `measure`, whose polling would take time from one side alone."""
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))["runs"][0]


def gpu(source: str, packed: str) -> None:
    ours = figures(bench(packed, 1, 128))["decode"][0]["tokens_per_second"]
    theirs = 1 / script("transformers_forward.py", source, "--decode", 128).lines[-1]["seconds"]
    print(f"decode: {ours / theirs:.2f}x\n  latentq {ours:.0f} tokens/s\n  peer    {theirs:.0f} tokens/s")

    # Prompts this long go through other kernels, so these are timed on the batch's steps alone.
    command = bench(packed, 32, 1024)
    ran = subprocess.run(command, env=os.environ | {"LATENTQ_PROFILE": "1"}, capture_output=True, text=True, check=True)
    milliseconds = float(re.findall(r"([\d.]+) ms +\d+ calls +multiply_experts", ran.stderr)[0])
    read = STEPS * json.loads(ran.stdout)["runs"][0]["decode"][0]["expert_bytes_per_step"]
    print(f"experts at a batch of 32: {read / milliseconds / 1e9:.2f} TB/s")


def cpu(llama_cpp: str, text: str, *models: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        peer, gguf, library = Path(folder, "peer"), Path(folder, "model.gguf"), f"{llama_cpp}/lib"
        flags = [f"-I{llama_cpp}/include", f"-L{library}", f"-Wl,--disable-new-dtags,-rpath,{library}"]
        libraries = ["-lllama", "-lggml-base", "-lggml-cpu"]
        subprocess.run(["cc", "-O2", "-w", HERE / "llama_cpp.c", "-o", peer, *flags, *libraries], check=True)
        for packed in models:
            measure(LATENTQ, "convert", packed, "--to", "gguf", "-o", gguf, "--force")
            command, rounds = [peer, gguf, *map(str, (len(os.sched_getaffinity(0)), CONTEXT, STEPS))], []
            # The two take turns, since the memory's speed varies on a shared machine.
            for _ in range(ROUNDS):
                theirs = json.loads(subprocess.check_output(command, input=Path(text).read_bytes()[:20_000]))
                ours = figures(bench(packed, 1, CONTEXT))
                rates = ours["prefill_tokens_per_second"], ours["decode"][0]["tokens_per_second"]
                rounds.append((rates[0], theirs["prefill"], rates[1], theirs["decode"]))
            medians = [statistics.median(column) for column in zip(*rounds)]
            for phase, (own, other) in {"prefill": medians[:2], "decode": medians[2:]}.items():
                print(f"{packed}, {phase}: {own / other:.2f}x, {own:.1f} against {other:.1f} tokens/s")
            memory = measure(*bench(packed, 1, CONTEXT)).host_gib
            read = ours["decode"][0]["weight_bytes_per_step"] + ours["memory"][0]["growing_bytes"]
            print(f"  decoding reads {read * medians[2] / 1e9:.1f} GB/s; {memory:.2f} GiB anonymous", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[1] not in ("cpu", "gpu"):
        sys.exit(__doc__)
    (cpu if sys.argv[1] == "cpu" else gpu)(*sys.argv[2:])
