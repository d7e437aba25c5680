"""Writes the reference model's float32 logits for one sequence.

Usage: logits.py FOLDER IDS.json OUT.safetensors

FOLDER is a source checkpoint, or a quantized one in the compressed-tensors layout. IDS.json is a
list of token ids. OUT gets `input_ids`, `positions` (all of them) and `logits`, like the fixtures'
expected files.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

import reference


@torch.no_grad()
def logits(folder: Path, ids: list[int]) -> Tensor:
    """F32 [len(ids), vocabulary], computed on the CPU."""
    return reference.load(folder)(torch.tensor([ids]))[0]


def save(path: Path, ids: list[int], values: Tensor, positions: list[int]) -> None:
    """Keeps the rows of `values` at `positions`."""
    save_file({"input_ids": torch.tensor(ids), "positions": torch.tensor(positions), "logits": values[positions]}, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for positional in ("folder", "ids", "out"):
        parser.add_argument(positional, type=Path)
    a = parser.parse_args()
    ids = json.loads(a.ids.read_text())
    save(a.out, ids, logits(a.folder, ids), list(range(len(ids))))
