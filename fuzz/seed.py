"""Fills corpus/ with a starting input for each fixture, in the form that its target reads."""

import io
import json
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests/fixtures"
SCALARS = {4: "<I", 5: "<i", 6: "<f", 7: "<B", 10: "<Q"}
U32, U64, TEXT = 4, 10, 8


def compact(text: str) -> str:
    return json.dumps(json.loads(text), separators=(",", ":"))


def folders() -> Iterator[bytes]:
    header = b'{"__metadata__":{"format":"pt"},"a.weight":{"dtype":"BF16","shape":[1,2],"data_offsets":[0,4]}}'
    yield struct.pack("<Q", len(header)) + header + bytes(4)
    for config in sorted(FIXTURES.rglob("config.json")):
        lines = []
        for shard in config.parent.glob("*.safetensors"):
            data = shard.read_bytes()
            tensors = json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]])
            tensors.pop("__metadata__", None)
            lines += [" ".join([name, entry["dtype"], *map(str, entry["shape"])]) for name, entry in tensors.items()]
        yield "\0".join([compact(config.read_text()), "\n".join(lines)]).encode()


def read_value(file: BinaryIO, kind: int) -> Any:
    if kind in SCALARS:
        return struct.unpack(SCALARS[kind], file.read(struct.calcsize(SCALARS[kind])))[0]
    if kind == TEXT:
        return file.read(read_value(file, U64)).decode()
    inner = read_value(file, U32)
    return [read_value(file, inner) for _ in range(read_value(file, U64))]


def described(data: bytes) -> bytes:
    file = io.BytesIO(data[8:])
    tensors, count = read_value(file, U64), read_value(file, U64)
    keys = {read_value(file, TEXT): read_value(file, read_value(file, U32)) for _ in range(count)}
    records = []
    for _ in range(tensors):
        name, shape = read_value(file, TEXT), [read_value(file, U64) for _ in range(read_value(file, U32))]
        records.append((name, shape, read_value(file, U32), read_value(file, U64)))
    ends = [start for *_, start in records[1:]] + [len(data) - (8 + file.tell() + 31) // 32 * 32]
    lines = [" ".join(map(str, [name, kind, end - at, *shape])) for (name, shape, kind, at), end in zip(records, ends)]
    return "\0".join([compact(keys["latentq.file.config.json"]), keys["latentq.origins"], "\n".join(lines)]).encode()


def gguf_files(program: str) -> Iterator[bytes]:
    yield b"GGUF" + struct.pack("<IQQQ1sIIQIQ1sIQIQ", 3, 1, 1, 1, b"k", 9, 4, 1, 7, 1, b"t", 1, 8, 0, 0)
    for index, family in enumerate(sorted(config.parent for config in FIXTURES.glob("families/*/config.json"))):
        with tempfile.TemporaryDirectory() as scratch:
            packed, file = Path(scratch, "packed"), Path(scratch, "model.gguf")
            rounding = ["--method", "nearest", "--uniform", "--format", ["nvfp4", "mxfp4", "int4"][index % 3]]
            subprocess.run([program, "quantize", family, "-o", packed, *rounding], capture_output=True, check=True)
            (packed / "tokenizer.json").write_bytes((FIXTURES / "families/tokenizer.json").read_bytes())
            subprocess.run([program, "convert", packed, "-o", file, "--to=gguf", "--allow-lossy"], capture_output=True)
            # llama.cpp cannot run every family.
            if file.exists():
                yield described(file.read_bytes())


def texts() -> Iterator[bytes]:
    fixtures, corpus = ROOT / "crates/text/tests/fixtures", ROOT / "calibration/corpus"
    yield from (b"\0" + path.read_bytes()[:600].decode(errors="ignore").encode() for path in corpus.glob("mu*/*"))
    yield from (b"\1" + line for path in corpus.glob("chat/*") for line in path.read_bytes().splitlines()[:3])
    yield b'\1{"text": "a"}\r\n\n{"conversations": [{"from": "human", "value": "b"}], "tools": "[1.5e300]"}'
    yield b"\2" + b"\n".join((fixtures / "kimi/tiktoken.model").read_bytes().splitlines()[:300])
    for path in fixtures.glob("*/tokenizer.json"):
        file = json.loads(path.read_text())
        file["model"] |= {
            "vocab": dict(list(file["model"]["vocab"].items())[:5]),
            "merges": file["model"]["merges"][:3],
        }
        yield b"\3" + json.dumps(file).encode()


def settings() -> Iterator[bytes]:
    yield b"owner/model@refs/pr/1"
    yield b'bits = 9\ntarget = "sglang"\ntensor-parallel = 2\n[[rule]]\nlayers = [0, -1]\nformat = "int8"\n'
    yield b'size = "300kB"\nshard-size = 9000\n[[rule]]\ntensors = "*.o_proj"\nrole = "mixer"\nformat = "fp8"\n'
    yield from (path.read_bytes() for path in ROOT.glob("calibration/recipes/*"))
    policy, report = ROOT / "calibration/policies/default.toml", ROOT / "tests/report/baseline.json"
    yield policy.read_bytes() + b"\0" + report.read_bytes()


if __name__ == "__main__":
    inputs = {"folder": folders(), "gguf": gguf_files(sys.argv[1]), "text": texts(), "settings": settings()}
    for target, seeds in inputs.items():
        corpus = ROOT / "fuzz/corpus" / target
        corpus.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            (corpus / f"seed-{number}").write_bytes(seed)
