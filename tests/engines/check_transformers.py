"""Loads our outputs through transformers' `from_pretrained`, and holds it against what our load rules predict."""

from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM

from harness import FAMILIES, TOKENS, Tally, latentq, our_logits, quantize, random_model, recipe, row_errors, scratch

# compressed-tensors decodes FP4 through BF16, so NVFP4's weights are rounded to 8 bits. Other formats are exact.
LIMITS = {"nvfp4": 2e-2}
EXACT = 1e-4
MIXES = [
    {"experts": "int4", "mixer": "int8"},
    {"experts": "int4", "last": "int8"},
    {"experts": "mxfp4", "last": "source"},
    {"experts": "source", "mixer": "int8"},
    {"experts": "fp8", "head": "int8"},
]


@torch.no_grad()
def their_error(folder: Path) -> tuple[float, str]:
    """The median distance from our logits, and the keys that the loader complained of."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    if quantizer := getattr(model, "hf_quantizer", None):
        # Left to the first forward pass, FP4 would come out as BF16 in this F32 model.
        quantizer.compressor.decompress_model(model)
    for module in torch.nn.Module.float(model).modules():
        # transformers 5.21 floors Mamba's step at `time_step_min`, which only seeds training.
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = (0.0, torch.inf)
    logits = model(torch.tensor([TOKENS]), use_cache=False).logits[0]
    complaints = {kind: sorted(keys)[:2] for kind, keys in report.items() if keys}
    return row_errors(logits, our_logits(folder)).median().item(), str(complaints or "")


def check(folder: Path, what: str, limit: float, tally: Tally) -> None:
    predicted = latentq("validate", folder, "--engine", "transformers", codes=(0, 1))["engine"]["status"]
    try:
        error, complaints = their_error(folder)
    except (RuntimeError, ValueError, KeyError, AttributeError) as failure:
        tally.expect(predicted != "loads", f"{what}: predicted `{predicted}`, and it raised {str(failure)[:200]!r}")
        return
    is_right = error <= limit and not complaints
    tally.expect(is_right == (predicted == "loads"), f"{what}: predicted `{predicted}`, error {error:.1e} {complaints}")


def main() -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    tally = Tally()
    for name in (name for name in FAMILIES if name != "kimi-k3"):
        with scratch() as folder:
            source, packed, plain = (
                random_model(name, folder / "source", "float32"),
                folder / "packed",
                folder / "plain",
            )
            for form in ("nvfp4", "mxfp4", "int4"):
                quantize(source, packed, "--target", "native", "--uniform", "--format", form)
                check(packed, f"{name} {form}", LIMITS.get(form, EXACT), tally)
            if name in ("qwen3-moe", "qwen3-5-moe", "nemotron-3-super"):
                for formats in MIXES:
                    quantize(source, packed, "--target", "native", "--edge-layers", 0, *recipe(folder, **formats))
                    check(packed, f"{name} {formats}", EXACT, tally)
            latentq("convert", packed, "--to", "bf16", "-o", plain, "--allow-lossy")
            check(plain, f"{name} back in bf16", EXACT, tally)
            target = ["--method", "nearest", "--force", "--target", "transformers", "--edge-layers", 0]
            # Where transformers can load no format, the planner must say so.
            if latentq("quantize", source, "-o", packed, *target, codes=(0, 2)):
                tally.expect(latentq("validate", packed, "--engine", "transformers")["ok"], f"{name} is planned for it")
                check(packed, f"{name} --target transformers", LIMITS["nvfp4"], tally)
            else:
                tally.expect(name in ("granitemoe", "kimi-linear"), f"{name} cannot be planned for it")
    tally.finish()


if __name__ == "__main__":
    main()
