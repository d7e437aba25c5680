"""Writes tests/fixtures/families: a tiny random checkpoint of each family, and its reference logits.

Usage: make_fixtures.py [NAME ...]
"""

import argparse
import json
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.logging import disable_progress_bar

import conditioning
import logits
import reference
from configs import CONFIGS, VOCABULARY
from weights import random_tensors

FOLDER = Path(__file__).resolve().parents[1] / "fixtures" / "families"
LENGTH = 77
POSITIONS = [0, 1, 3, 4, 15, 16, 31, 32, 47, 63, 64, LENGTH - 1]  # Both sides of the conv's reach and of chunk ends.
SMALLEST_MARGIN, LARGEST_ERROR, SEEDS = 1e-4, 2e-5, 50
SHARDS = {"llama-rope-llama3": 2}


def write_json(path: Path, value: dict) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def write_tokenizer(path: Path) -> None:
    """A byte's id is its value, and the three special tokens follow."""
    tokenizer = Tokenizer(models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|bos|>", "<|eos|>", "<|pad|>"])
    assert tokenizer.get_vocab_size() == VOCABULARY
    tokenizer.save(str(path))


def write_tensors(folder: Path, tensors: dict[str, Tensor], shards: int) -> None:
    names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    files = names if shards > 1 else ["model.safetensors"]
    # Cutting by count puts a boundary inside a layer, as real shards do.
    file_of = {name: files[i * shards // len(tensors)] for i, name in enumerate(tensors)}
    for file in files:
        save_file({name: t for name, t in tensors.items() if file_of[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        metadata = {"total_size": sum(t.nbytes for t in tensors.values())}
        write_json(folder / "model.safetensors.index.json", {"metadata": metadata, "weight_map": file_of})


@torch.no_grad()
def make(name: str) -> None:
    """Keeps the first seed under which no routing decision is a near-tie and float32 is accurate."""
    folder = FOLDER / name
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", CONFIGS[name])
    for seed in range(SEEDS):
        torch.manual_seed(zlib.crc32(name.encode()) + seed)
        ids = torch.randint(VOCABULARY, (LENGTH,)).tolist()
        write_tensors(folder, random_tensors(CONFIGS[name]), SHARDS.get(name, 1))
        values = logits.logits(folder, ids)
        margin, error = conditioning.measure(reference.load(folder), ids, values)
        if margin > SMALLEST_MARGIN and error < LARGEST_ERROR:
            logits.save(FOLDER / f"{name}.expected.safetensors", ids, values, POSITIONS)
            print(f"{name}: seed {seed}, routing margin {margin:.1e}, float32 error {error:.1e}")
            return
    raise RuntimeError(f"{name}: no seed passes; the last had margin {margin:.1e} and error {error:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(CONFIGS)}")
    names = parser.parse_args().names or CONFIGS
    torch.set_num_threads(1)
    disable_progress_bar()
    FOLDER.mkdir(parents=True, exist_ok=True)
    write_tokenizer(FOLDER / "tokenizer.json")
    for name in names:
        make(name)
