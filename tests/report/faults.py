"""Plants one fault at a time in a quantized model, and checks that the default policy catches and locates it.

Usage: faults.py LATENTQ SOURCE CALIBRATED LAYER [options of eval]

CALIBRATED is SOURCE after `quantize --uniform`, in NVFP4 and in one weight file. It is the baseline.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

Weights = dict[str, Tensor]


def swapped_nibbles(layer: Weights, _busiest: int) -> Weights:
    return {name: (codes << 4) | (codes >> 4) for name, codes in layer.items() if name.endswith("weight_packed")}


def wrong_global_scale(layer: Weights, _busiest: int) -> Weights:
    name = min(name for name in layer if name.endswith("weight_global_scale"))
    return {name: layer[name] * 2}


def four_bit_router(layer: Weights, _busiest: int) -> Weights:
    """Rounded to 4 bits in groups of 32, but stored in its old type, so that no header gives it away."""
    (name,) = (name for name in layer if name.endswith((".gate.weight", ".router.layer.weight")))
    groups = layer[name].float().view(-1, 32)
    step = groups.abs().amax(1, keepdim=True) / 7
    return {name: ((groups / step).round() * step).view_as(layer[name]).to(layer[name].dtype)}


def zeroed_expert(layer: Weights, busiest: int) -> Weights:
    names = [name for name in layer if f".experts.{busiest}." in name and name.endswith("weight_packed")]
    return {name: torch.zeros_like(layer[name]) for name in names}


def main(program: str, source: str, calibrated: Path, layer: int, options: list[str], work: Path) -> bool:
    def run(*arguments: str | Path) -> dict:
        done = subprocess.run([program, *arguments, "--json"], capture_output=True, text=True)
        assert done.returncode in (0, 1), done.stderr
        return json.loads(done.stdout)

    def judge(fault: str, folder: Path, culprit: str | None) -> bool:
        report = run("eval", work / "reference", folder, "-o", work / "report.json")
        checks = run("gate", work / "report.json", "--baseline", work / "baseline.json")["checks"]
        failed = [check for check in checks if not check["passed"]]
        by_report, by_gate = report["suspects"][0]["name"], failed[0]["blame"][0]["name"] if failed else None
        print(f"{fault}: KL {report['kl']:.5f}, report blames {by_report}, gate blames {by_gate}", flush=True)
        print(f"  failed: {', '.join(check['name'] for check in failed)}", flush=True)
        return bool(failed) and (culprit is None or by_report == by_gate == culprit)

    run("eval", source, "--save-reference", work / "reference", *options)
    baseline = run("eval", work / "reference", calibrated, "-o", work / "baseline.json")
    load = next(part for part in baseline["layers"] if part["layer"] == layer)["routing"]["source_load"]
    print(f"baseline: KL {baseline['kl']:.5f}", flush=True)
    weights = load_file(calibrated / "model.safetensors")
    own = {name: tensor for name, tensor in weights.items() if f".layers.{layer}." in name}
    broken, caught = shutil.copytree(calibrated, work / "broken"), []
    for fault in (swapped_nibbles, wrong_global_scale, four_bit_router, zeroed_expert):
        changed = fault(own, load.index(max(load)))
        assert changed, f"layer {layer} has nothing for {fault.__name__}"
        save_file(weights | changed, broken / "model.safetensors")
        caught.append(judge(fault.__name__, broken, f"layer {layer}"))
    run("quantize", source, "-o", work / "nearest", "--uniform", "--method", "nearest")
    return judge("nearest_rounding", work / "nearest", None) and all(caught)


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as work:
        found = main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), sys.argv[5:], Path(work))
    sys.exit(0 if found else "a fault was missed, or the wrong layer was blamed")
