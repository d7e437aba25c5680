"""Runs latentq and its peers side by side, and prints times, peak memory and ratios.

Usage: compare.py gpu WORK [--only ROW...]
       compare.py cpu WORK --calibration FILE --evaluation FILE [--gguf BF16.gguf] [--only ROW...]

Our times are of the whole process. llm-compressor's leave its imports out. WORK is a folder for models and outputs.
The programs are taken from target/release, or from the folder in LATENTQ_PROGRAMS. Linux only.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROGRAMS = Path(os.environ.get("LATENTQ_PROGRAMS", HERE.parents[1] / "target/release"))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@dataclass
class Measured:
    seconds: float
    host_gib: float
    gpu_gib: float
    lines: list[dict]

    def __str__(self) -> str:
        return f"{self.seconds:8.3f} s, {self.host_gib:5.2f} GiB anonymous, {self.gpu_gib:5.1f} GiB GPU"


@cache
def gpu_meter() -> Callable[[], float]:
    if not shutil.which("nvidia-smi"):
        return lambda: 0.0
    import pynvml

    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(0)
    return lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used / 2**30


def measure(*command: object) -> Measured:
    os.sync()
    idle, host, gpu = gpu_meter()(), 0.0, 0.0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as messages:
        start, process = time.perf_counter(), subprocess.Popen(list(map(str, command)), stdout=output, stderr=messages)
        while process.poll() is None:
            with suppress(OSError, IndexError):
                host = max(
                    host, int(Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 2**20
                )
            gpu = max(gpu, gpu_meter()() - idle)
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        output.seek(0), messages.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{messages.read()[-2000:]}")
        return Measured(seconds, host, gpu, [json.loads(line) for line in output if line.startswith('{"')])


def script(name: str, *arguments: object) -> Measured:
    return measure(sys.executable, HERE / name, *arguments)


def fresh(path: Path) -> Path:
    shutil.rmtree(path, ignore_errors=True)
    return path


def quantize(model: Path, work: Path, *options: object) -> Measured:
    return measure(PROGRAMS / "latentq", "quantize", model, "-o", fresh(work / "ours"), "--json", *options)


@cache
def peer(model: Path, work: Path, *options: object) -> Measured:
    measured = script("llm_compressor.py", model, fresh(work / "peer"), *options)
    measured.seconds = measured.lines[-1]["seconds"]
    return measured


def report(row: str, ours: Measured, theirs: Measured) -> None:
    print(f"{row}: {theirs.seconds / ours.seconds:.2f}x\n  latentq {ours}\n  peer    {theirs}", flush=True)


def random_text(model: Path, path: Path, tokens: int) -> Path:
    """The peer calibrates on random tokens, so we get text that decodes from such."""
    from tokenizers import Tokenizer

    tokenizer, generator = Tokenizer.from_file(str(model / "tokenizer.json")), random.Random(0)
    path.write_text(tokenizer.decode([generator.randrange(300, tokenizer.get_vocab_size()) for _ in range(2 * tokens)]))
    return path


def gpu_rows(work: Path, **_: object) -> dict[str, Callable[[str], None]]:
    def shaped(kind: str, layers: int) -> Path:
        if not (work / kind).exists():
            script("shaped.py", kind, work / kind, layers)
        return work / kind

    model = shaped("qwen3.5", 4)
    amount = ("--windows", 128, "--length", 2048)
    text = ("--calibration", random_text(model, work / "random.txt", 128 * 2048), *amount)
    # Fills the kernel cache, as any earlier run would have.
    quantize(model, work, "--windows", 2)

    def gptq() -> Measured:
        return peer(model, work, "gptq", "NVFP4A16", "--routed-only", *amount)

    def forward(row: str) -> None:
        sides = (
            measure(PROGRAMS / "examples/forward", model, 2048, 32768),
            script("transformers_forward.py", model, 2048, 32768),
        )
        for ours, theirs in zip(*(side.lines for side in sides)):
            print(
                f"{row}: {theirs['seconds'] / ours['seconds']:.2f}x\n  latentq {ours}\n  peer    {theirs}", flush=True
            )

    def one_layer(kind: str) -> None:
        print(f"{kind}, one layer\n  latentq {quantize(shaped(kind, 1), work, '--uniform', *text)}", flush=True)
        print(*measure(PROGRAMS / "examples/forward", work / kind, 2048, 32768).lines, sep="\n", flush=True)

    return {
        "uniform": lambda row: report(row, quantize(model, work, "--uniform", *text), gptq()),
        "default": lambda row: report(row, quantize(model, work, *text), gptq()),
        "nearest": lambda row: report(
            row, quantize(model, work, "--uniform", "--method", "nearest"), peer(model, work, "rtn", "NVFP4A16")
        ),
        "forward": forward,
        "kimi-k3": one_layer,
        "nemotron-super": one_layer,
    }


def cpu_rows(
    work: Path, calibration: Path, evaluation: Path, gguf: Path | None, **_: object
) -> dict[str, Callable[[str], None]]:
    from huggingface_hub import snapshot_download

    model, amount = (
        Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"])),
        ("--windows", 32, "--length", 512),
    )

    def nearest(row: str) -> None:
        ours = quantize(model, work, "--uniform", "--method", "nearest", "--format", "mxfp4")
        report(
            row, ours, measure("llama-quantize", gguf, work / "peer.gguf", "MXFP4_MOE", len(os.sched_getaffinity(0)))
        )

    def uniform(row: str) -> None:
        ours = quantize(model, work, "--uniform", "--calibration", calibration, *amount)
        report(row, ours, peer(model, work, "gptq", "NVFP4A16", calibration, "--routed-only", *amount))

    def evaluate(row: str) -> None:
        if not (work / "ours").exists():
            quantize(model, work, "--uniform", "--method", "nearest")
        text = ("--text", evaluation, "--windows", 16, "--length", 512)
        ours = measure(
            PROGRAMS / "latentq", "eval", model, work / "ours", *text, "--no-probes", "--context", 512, "--json"
        )
        theirs = script("../oracle/judge.py", model, work / "ours", evaluation, "--windows", 16)
        report(row, ours, theirs)
        print(f"  KL {ours.lines[-1]['kl']:.6f}, and {theirs.lines[-1]['kl']:.6f} by the judge")

    return ({"nearest": nearest} if gguf else {}) | {"uniform": uniform, "eval": evaluate}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", metavar="ROW")
    for option in ("--calibration", "--evaluation", "--gguf"):
        parser.add_argument(option, type=Path)
    a = parser.parse_args()
    a.work.mkdir(parents=True, exist_ok=True)
    rows = (gpu_rows if a.device == "gpu" else cpu_rows)(**vars(a))
    for name in a.only or rows:
        rows[name](name)
