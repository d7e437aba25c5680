"""What the engine checks share: the program, random models of widths that engines take, and a tally."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from configs import CONFIGS, VOCABULARY
from weights import random_tensors

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.environ.get("LATENTQ_PROGRAM", ROOT / "target/release/latentq")
TOKENS = torch.randint(VOCABULARY, (77,), generator=torch.Generator().manual_seed(0)).tolist()

# The fixtures' awkward widths and rare options, replaced by what kernels and llama.cpp's graphs have.
USUAL = {
    "hidden_size": 128,
    "head_dim": 32,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 64,
    "moe_latent_size": 128,
    "routed_expert_hidden_size": 128,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "mamba_head_dim": 32,
    "mamba_num_heads": 6,
    "ssm_state_size": 16,
    "num_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 64,
    "v_head_dim": 16,
    "partial_rotary_factor": 0.25,
    "norm_topk_prob": True,
    "mlp_only_layers": [],
    "time_step_limit": [0.0, float("inf")],
    # llama.cpp uses this one for every norm, also where the source has a fixed 1e-6.
    "rms_norm_eps": 1e-6,
}
FAMILIES = [name for name in CONFIGS if name not in ("qwen3-mobe", "value-residual", "layer-scale")]


def with_usual_widths(config: dict, dtype: str) -> dict:
    changes = USUAL | {"torch_dtype": dtype, "dtype": dtype}
    nested = {key: with_usual_widths(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    nested.pop("vision_config", None)
    return config | nested | {key: value for key, value in changes.items() if config.get(key) is not None}


def random_model(name: str, folder: Path, dtype: str = "bfloat16", quantized: bool = True, **widths: int) -> Path:
    """A checkpoint like the fixture `name`, of usual widths or of those given."""
    config = with_usual_widths(deepcopy(CONFIGS[name]), dtype)
    text = config.get("text_config", config)
    text |= {key: width for key, width in widths.items() if text.get(key)}
    if text["model_type"] in ("llama", "granitemoe"):
        text["num_attention_heads"], text["num_key_value_heads"] = 4, 2
    if not quantized:
        del text["quantization_config"]
    torch.manual_seed(zlib.crc32(name.encode()))
    folder.mkdir()
    save_file(random_tensors(config), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(ROOT / "tests/fixtures/families/tokenizer.json", folder)
    return folder


def latentq(*arguments: object, codes: tuple[int, ...] = (0,)) -> dict:
    """The JSON of a command, which is empty if it could not run."""
    ran = subprocess.run([PROGRAM, *map(str, arguments), "--json"], capture_output=True, text=True)
    if ran.returncode not in codes:
        raise RuntimeError(f"latentq {arguments} ended with {ran.returncode}:\n{ran.stdout}{ran.stderr}")
    return json.loads(ran.stdout or "{}")


def quantize(source: Path, output: Path, *options: object) -> Path:
    latentq("quantize", source, "-o", output, "--method", "nearest", "--force", *options)
    return output


def recipe(folder: Path, **formats: str) -> list:
    """Options that give each role a format. With `last`, the last layer has that one."""
    special = {"last": "layers = [-1]\nrole = 'experts'", "shared-basis": "tensors = '*_proj'\nrole = 'shared-basis'"}
    scopes = {key: special.get(key, f"role = '{key}'") for key in formats}
    rules = (f"[[rule]]\n{scopes[key]}\nformat = '{form}'\n" for key, form in formats.items())
    (folder / "recipe.toml").write_text("".join(rules))
    return ["--recipe", folder / "recipe.toml"]


def our_logits(model: Path, tokens: list[int] = TOKENS) -> Tensor:
    with scratch() as folder:
        (folder / "ids.json").write_text(json.dumps(tokens))
        latentq("logits", model, "--tokens", folder / "ids.json", "-o", folder / "out", "--device", "cpu")
        return load_file(folder / "out")["logits"].clone()


def row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """The relative distance at each position. NaN gives infinity."""
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(nan=torch.inf)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


class Tally:
    """Prints each result, and fails at the end if any did."""

    def __init__(self) -> None:
        self.results: list[bool] = []

    def expect(self, passed: bool, what: str) -> None:
        print(f"{'ok    ' if passed else 'FAILED'} {what}", flush=True)
        self.results.append(passed)

    def at_most(self, value: float, limit: float, what: str) -> None:
        self.expect(value <= limit, f"{what}: {value:.1e} (at most {limit:.0e})")

    def finish(self) -> None:
        sys.exit(0 if self.results and all(self.results) else 1)
