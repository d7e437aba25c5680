"""Writes formats/vectors/<format>.safetensors: a matrix, compressed-tensors' encoding of it, and its decoding.

Usage: make_vectors.py
"""

from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationArgs
from safetensors.torch import save_file
from torch import Tensor

from checkpoint import FP4_PAIRS, decode
from encode import SCHEMES, blocks, compress, default_scales

FOLDER = Path(__file__).resolve().parents[2] / "formats" / "vectors"
COLUMNS = 256
ROW_SIZES = (0.5, 0.3, 0.11, 0.07, 0.02, 0.6, 0.001, 0.00003)  # The last rows reach NVFP4's subnormal scales.
TIE_ROWS, TINY_ROW, SATURATING_ROW, ZERO_ROW = (0, 1), 2, 3, 4
# 2688 / 1024. With a power of two as NVFP4's global scale, ties are exact whatever the order of operations.
LARGEST = 2.625


def levels(args: QuantizationArgs) -> Tensor:
    """Every value that an element can take, in ascending order."""
    if args.type == "int":
        return torch.arange(-(2 ** (args.num_bits - 1)), 2 ** (args.num_bits - 1)).float()
    if args.num_bits == 4:
        return FP4_PAIRS.unique()
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    return values[values.isfinite()].unique()


def steps(weight: Tensor, args: QuantizationArgs) -> Tensor:
    """What an element of 1 stands for, at each place of the matrix."""
    scales = default_scales(weight, args)
    step = scales["weight_scale"] / scales.get("weight_global_scale", 1.0)
    return step.repeat_interleave(COLUMNS // step.shape[1], 1)


def make_input(args: QuantizationArgs) -> Tensor:
    torch.manual_seed(0)
    weight = torch.randn(len(ROW_SIZES), COLUMNS) * torch.tensor(ROW_SIZES)[:, None]
    weight[-3, 7] = -LARGEST
    weight[SATURATING_ROW, :2] = torch.tensor([0.4140625, -0.4140625])  # Every format rounds this block's scale down.
    by_block = blocks(weight, args)
    by_block[ZERO_ROW, 0] = 0
    # Each block's largest value fixes its scale and stays. The others are then placed relative to that scale.
    largest = by_block.abs().amax(-1, keepdim=True).expand_as(by_block).flatten(1)
    step, grid = steps(weight, args), levels(args)
    ties = (grid[1:] + grid[:-1]) / 2
    wanted = weight.clone()
    for row, ordered in zip(TIE_ROWS, (ties, ties.flip(0))):
        wanted[row] = ordered[torch.arange(COLUMNS) % len(ties)] * step[row]
    wanted[TINY_ROW, ::3] = -0.25 * grid[grid > 0][0] * step[TINY_ROW, ::3]
    return torch.where((weight.abs() < largest) & (wanted.abs() < largest), wanted, weight)


def check(weight: Tensor, decoded: Tensor, args: QuantizationArgs) -> None:
    """The matrix has each corner case, and the stored scales are those that the elements were rounded with."""
    grid, step = levels(args), steps(weight, args)
    scaled = weight / step
    nearest = (scaled[..., None] - grid).abs().topk(2, largest=False).values
    assert (nearest[..., 0] == nearest[..., 1]).sum() >= COLUMNS, "too few ties"
    assert ((weight < 0) & (decoded == 0)).any(), "no negative value rounds to zero"
    assert (scaled > grid[-1]).any(), "nothing saturates"
    assert torch.equal((decoded / step - scaled).abs(), nearest[..., 0]), "an element is not the nearest level"


if __name__ == "__main__":
    torch.set_num_threads(1)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, scheme in SCHEMES.items():
        weight = make_input(scheme.weights)
        stored = compress(weight, default_scales(weight, scheme.weights), scheme)
        decoded = decode(stored, scheme.weights)
        check(weight, decoded, scheme.weights)
        save_file(stored | {"input": weight, "decoded": decoded}, FOLDER / f"{name}.safetensors")
