"""Checks the latentq program against PyTorch, compressed-tensors and models from the Hub.

Usage: pytest tests/oracle/check.py        after `cargo build --release`
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

import judge
import reference

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.environ.get("LATENTQ_PROGRAM", ROOT / "target/release/latentq")
FAMILIES = ROOT / "tests/fixtures/families"
NANO = ROOT / "tests/fixtures/k3-nano"
TEXT = ROOT / "calibration/corpus/prose/history-of-canals.txt"
GRANITE, SMOL = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK = ("--windows", 4, "--length", 128)


def latentq(*arguments: object) -> dict:
    return json.loads(subprocess.check_output([PROGRAM, *map(str, arguments), "--json"]))


def download(model: str) -> Path:
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))


@torch.no_grad()
def distance(folder: Path, ids: list[int], scratch: Path) -> float:
    """The worst relative distance between our logits and the reference's, over positions."""
    (scratch / "ids.json").write_text(json.dumps(ids))
    latentq("logits", folder, "--tokens", scratch / "ids.json", "-o", scratch / "logits.safetensors")
    found, expected = (
        load_file(scratch / "logits.safetensors")["logits"],
        reference.load(folder)(torch.tensor([ids]))[0],
    )
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


@pytest.mark.parametrize("plan", ["uniform", "mixed"])
@pytest.mark.parametrize("name", sorted(path.name for path in FAMILIES.iterdir() if path.is_dir()))
def test_quantized_logits_match_the_reference(name: str, plan: str, tmp_path: Path) -> None:
    source = shutil.copytree(FAMILIES / name, tmp_path / "source")
    shutil.copy(FAMILIES / "tokenizer.json", source)
    options = ["--uniform", "--format", "nvfp4"]
    if plan == "mixed":
        options = ["--size", latentq("inspect", source)["bytes"] * 8 // 10, "--edge-layers", 0, "--target", "native"]
    latentq("quantize", source, "-o", tmp_path / "out", *options, *QUICK)
    ids = load_file(FAMILIES / f"{name}.expected.safetensors")["input_ids"].tolist()
    assert distance(tmp_path / "out", ids, tmp_path) < 1e-4


@pytest.mark.parametrize("model", [SMOL, GRANITE])
def test_logits_match_transformers(model: str, tmp_path: Path) -> None:
    from tokenizers import Tokenizer

    folder = download(model)
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT.read_text()).ids[:200]
    assert distance(folder, ids, tmp_path) < 1e-4


@pytest.mark.parametrize(("model", "format"), [(SMOL, "nvfp4"), (GRANITE, "mxfp4")])
@torch.no_grad()
def test_greedy_text_matches_transformers(model: str, format: str, tmp_path: Path) -> None:
    from transformers import AutoTokenizer

    out, question = tmp_path / "out", "Why do canals need locks? Explain step by step."
    latentq("quantize", model, "-o", out, "--uniform", "--method", "nearest", "--format", format)
    turn = [{"role": "system", "content": "Be clear."}, {"role": "user", "content": question}]
    prompt = AutoTokenizer.from_pretrained(out).apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    theirs = reference.load(out)
    for precision, near_tie in [("exact", 1e-3), ("fast", 0.1)]:
        found = latentq(
            "run", out, "--system", "Be clear.", "--prompt", question, "--max-tokens", 96, "--precision", precision
        )
        assert found["prompt_tokens"] == len(prompt) and len(found["tokens"]) > 30
        logits = theirs(torch.tensor([prompt + found["tokens"]]))[0, len(prompt) - 1 : -1]
        shortfalls = logits.max(-1).values - logits.gather(1, torch.tensor(found["tokens"])[:, None])[:, 0]
        assert shortfalls.max() < near_tie


def assert_judge_agrees(source: Path, out: Path) -> None:
    judged = judge.score(source, out, judge.windows(source, TEXT, 2, 256))
    ours = latentq(
        "eval", source, out, "--text", TEXT, "--windows", 2, "--length", 256, "--context", 256, "--no-probes"
    )
    # The judge prints six decimals.
    assert ours["kl"] == pytest.approx(judged["kl"], rel=0.02, abs=1e-6)
    assert ours["perplexity"] == pytest.approx(judged["perplexity"], rel=1e-3)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4-g64", "int8", "fp8"])
def test_the_judge_agrees_on_each_format(format: str, tmp_path: Path) -> None:
    latentq("quantize", NANO, "-o", tmp_path / "out", "--uniform", "--format", format, "--target", "native", *QUICK)
    assert_judge_agrees(NANO, tmp_path / "out")


def test_the_judge_agrees_on_a_hub_model(tmp_path: Path) -> None:
    latentq("quantize", SMOL, "-o", tmp_path / "out", *QUICK)
    assert_judge_agrees(download(SMOL), tmp_path / "out")


def test_written_files_follow_their_schemas(tmp_path: Path) -> None:
    latentq("analyze", NANO, "-o", tmp_path / "costs.json", *QUICK)
    latentq("quantize", NANO, "-o", tmp_path / "out", "--sensitivity", tmp_path / "costs.json", *QUICK)
    for schema, file in [("sensitivity", "costs.json"), ("manifest", "out/latentq.json")]:
        jsonschema.validate(
            json.loads((tmp_path / file).read_text()), json.loads((ROOT / f"formats/{schema}.schema.json").read_text())
        )


def test_all_of_kimi_k3_is_counted_and_planned(tmp_path: Path) -> None:
    subprocess.check_call([sys.executable, ROOT / "tests/benchmarks/shaped.py", "kimi-k3-inventory", tmp_path / "k3"])
    found = latentq("inspect", tmp_path / "k3")
    # The figures of the released checkpoint's index.
    assert (found["family"], found["tensors"], found["tensor_bytes"]) == ("kimi_k3", 497_220, 1_560_860_324_864)
    assert found["bytes"] == sum(file.stat().st_size for file in (tmp_path / "k3").glob("*.safetensors"))
    planned = latentq("quantize", tmp_path / "k3", "--dry-run", "--method", "nearest", "--size", "1500GB")
    assert 1.49e12 < planned["bytes"] <= 1.5e12
    assert all(
        choice["copied"] for choice in planned["plan"] if choice["role"] in ("experts", "router", "shared-basis")
    )
