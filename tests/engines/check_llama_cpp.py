"""Runs our GGUF files in llama.cpp.

Usage: check_llama_cpp.py PREFIX [MODEL ...] [--text FILE] [--windows N] [--length N] [--gguf FILE]

PREFIX is where llama.cpp is installed. With no MODEL, logits are compared on a random model of every family. Each
MODEL, a folder or a Hub id, has its tokens and its perplexity compared: as it is, or in the file that --gguf names.
"""

import argparse
import subprocess
from pathlib import Path

import gguf
import numpy as np
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from torch import Tensor

from harness import (
    FAMILIES,
    ROOT,
    TOKENS,
    Tally,
    latentq,
    our_logits,
    quantize,
    random_model,
    recipe,
    row_errors,
    scratch,
)

# Products of F32 weights agree as far as sums in another order do.
EXACT = 1e-4
# Beside quantized weights llama.cpp rounds activations to 8 bits, and a router may then choose otherwise at a few
# positions. So the median is compared: it is near 1 if codes, scales or an order are wrong.
ROUNDED = 5e-2
# Between them they have every way in which llama.cpp wants rows and columns reordered.
OWN_TYPES = ("granitemoe", "qwen3-5-moe", "qwen3-next", "nemotron-3-super", "kimi-linear")
TEXTS = sorted((ROOT / "calibration/evaluation").glob("*/*.txt"))


class LlamaCpp:
    def __init__(self, prefix: Path, folder: Path):
        self.program, library = folder / "driver", prefix / "lib"
        flags = ["-w", f"-I{prefix}/include", f"-L{library}", f"-Wl,--disable-new-dtags,-rpath,{library}", "-lllama"]
        subprocess.run(["cc", Path(__file__).with_name("driver.c"), "-o", self.program, *flags], check=True)
        self.has_k3 = b"kimi-k3" in (library / "libllama.so").read_bytes()

    def run(self, arguments: list, stdin: bytes) -> bytearray:
        return bytearray(
            subprocess.run([self.program, *arguments], input=stdin, capture_output=True, check=True).stdout
        )

    def logits(self, file: Path, tokens: list[int], length: int) -> Tensor:
        values = self.run([file, str(length)], np.int32(tokens).tobytes())
        return torch.frombuffer(values, dtype=torch.float32).view(len(tokens), -1)

    def tokens(self, file: Path, text: str) -> list[int]:
        return np.frombuffer(self.run([file], text.encode()), np.int32).tolist()


def convert(source: Path, file: Path) -> dict:
    # Vision towers and draft heads are left out.
    return latentq("convert", source, "--to", "gguf", "-o", file, "--force", "--allow-lossy")


def widen(file: Path) -> Path:
    """A copy whose tensors gguf-py has decoded to F32, so that llama.cpp rounds no activations. Global scales stay."""
    reader, copy = gguf.GGUFReader(file), file.with_name("wide.gguf")
    writer = gguf.GGUFWriter(copy, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "latentq.", "general.architecture")):
            # gguf-py cannot write an empty list, and logits do not depend on merges.
            value = ["a b"] if key.endswith(".merges") else field.contents()
            writer.add_key_value(key, value, *field.types[:2])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.quants.dequantize(tensor.data, tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return copy


def check_family(name: str, engine: LlamaCpp, tally: Tally) -> None:
    with scratch() as folder:
        source, file = random_model(name, folder / "source", "float32"), folder / "model.gguf"

        def errors(model: Path, widened: bool = False) -> Tensor:
            convert(model, file)
            # With every role quantized, `convert` rounds to BF16 the few matrices that no block type holds.
            ours = our_logits(file if widened else model)
            return row_errors(engine.logits(widen(file) if widened else file, TOKENS, len(TOKENS)), ours)

        if name == "kimi-k3":
            tally.at_most(errors(source).median().item(), ROUNDED, f"{name} as released")
            source = random_model("kimi-k3", folder / "plain", "float32", quantized=False)
        tally.at_most(errors(source).max().item(), EXACT, f"{name} f32")
        present = {share["role"] for share in latentq("inspect", source)["roles"]}
        roles = present & {"experts", "mlp", "shared-experts", "mixer", "shared-basis", "head"}
        for form in ("nvfp4", "mxfp4", "int4"):
            options = recipe(folder, **{role: form for role in roles})
            packed = quantize(source, folder / "packed", "--target", "native", *options)
            try:
                tally.at_most(errors(packed, widened=True).max().item(), EXACT, f"{name}, every role in {form}")
                packed = quantize(source, packed, "--target", "native", "--uniform", "--format", form)
                tally.at_most(errors(packed).median().item(), ROUNDED, f"{name} {form}")
            except subprocess.CalledProcessError as failure:
                warnings = latentq("validate", file, "--engine", "llama.cpp")["engine"]["warnings"]
                is_foretold = any("wrong number of tensors" in text for text in warnings) and not engine.has_k3
                tally.expect(is_foretold and b"wrong number of tensors" in failure.stderr, f"{name} {form}: refused")


def check_own_types(name: str, engine: LlamaCpp, tally: Tally) -> None:
    """Files that `quantize` writes itself. The experts' down matrices are too narrow for spans, and get a fallback."""
    with scratch() as folder:
        widths = dict.fromkeys(
            ("hidden_size", "intermediate_size", "moe_latent_size", "routed_expert_hidden_size"), 256
        )
        source = random_model(name, folder / "source", "float32", name != "kimi-k3", **widths)
        present = {share["role"] for share in latentq("inspect", source)["roles"]}
        # Latent attention has a matrix that llama.cpp transposes.
        roles = present & {"experts", "mlp", "shared-experts", "head", "embedding"} | (
            set() if "kimi" in name else {"mixer"}
        )
        for form in ("iq4_xs", "q4_k", "q6_k"):
            file = quantize(source, folder / "model.gguf", *recipe(folder, **dict.fromkeys(roles, form)))
            errors = row_errors(engine.logits(widen(file), TOKENS, len(TOKENS)), our_logits(file))
            tally.at_most(errors.max().item(), EXACT, f"{name}, every role in {form}")
            amount = ["--windows", 2, "--length", 64]
            latentq("quantize", source, "-o", file, "--force", "--uniform", "--format", form, *amount)
            errors = row_errors(engine.logits(file, TOKENS, len(TOKENS)), our_logits(file))
            tally.at_most(errors.median().item(), ROUNDED, f"{name}, solved in {form}")


def check_model(name: str, engine: LlamaCpp, tally: Tally, options: argparse.Namespace) -> None:
    model = Path(
        name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    )
    with scratch() as folder:
        file, tokenizer = options.gguf or folder / "model.gguf", Tokenizer.from_file(str(model / "tokenizer.json"))
        if not options.gguf:
            convert(model, file)
        text = "".join(path.read_text() for path in TEXTS)
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        tally.expect(engine.tokens(file, text) == ids, f"{name}: the same {len(ids)} tokens")

        ids = tokenizer.encode(options.text.read_text(), add_special_tokens=False).ids
        windows = torch.tensor(ids[: options.windows * options.length]).view(options.windows, -1)
        logits = engine.logits(file, windows.flatten().tolist(), options.length).view(*windows.shape, -1)
        theirs = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), windows[:, 1:].flatten()).exp().item()
        amount = ["--text", options.text, "--windows", options.windows, "--length", options.length]
        brief = ["--no-probes", "--context", options.length]
        ours = latentq("eval", model, file, *amount, *brief, "--device", "cpu")["perplexity"]
        tally.at_most(abs(theirs / ours - 1), 0.01, f"{name}: perplexity {theirs:.3f} against our {ours:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument(
        "--text", type=Path, default=ROOT / "calibration/evaluation/prose/glass-and-the-night-baker.txt"
    )
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--gguf", type=Path)
    options, tally = parser.parse_args(), Tally()
    with scratch() as folder:
        engine = LlamaCpp(options.prefix.resolve(), folder)
        for model in options.models:
            check_model(model, engine, tally, options)
        for name in [] if options.models else FAMILIES:
            if name == "kimi-k3" and not engine.has_k3:
                print("skipped kimi-k3, which this build does not have")
            else:
                check_family(name, engine, tally)
                if name in OWN_TYPES:
                    check_own_types(name, engine, tally)
    tally.finish()


if __name__ == "__main__":
    main()
