"""Times every command through the command line, and then through the library, and prints a table.

Usage: commands.py MODEL WORK

WORK is a folder for outputs. The programs are found as compare.py finds them.
"""

import argparse
import json
import shutil
from pathlib import Path

from compare import PROGRAMS, fresh, measure


def commands(model: Path, work: Path) -> dict[str, list[object]]:
    """The same jobs as in crates/latentq/examples/jobs.rs."""
    packed, report, tokens = work / "packed", work / "report.json", work / "tokens.json"
    tokens.write_text(json.dumps(list(range(256))))
    (work / "policy.toml").write_text("[limits]\nmax-kl = 100")
    return {
        "inspect": ["inspect", model],
        "nearest": ["quantize", model, "-o", work / "nearest", "--method", "nearest"],
        "quantize": ["quantize", model, "-o", packed],
        "analyze": ["analyze", model],
        "validate": ["validate", packed],
        "convert": ["convert", packed, "--to", "modelopt", "-o", work / "converted"],
        "eval": ["eval", model, packed, "-o", report],
        "gate": ["gate", report, "--policy", work / "policy.toml"],
        "logits": ["logits", packed, "--tokens", tokens, "-o", work / "logits.safetensors"],
        "run": ["run", packed, "--prompt", "Once upon a time", "--max-tokens", 64, "--ignore-end"],
        "bench": ["bench", packed, "--batch", 8, "--context", 128],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("work", type=Path)
    a = parser.parse_args()
    work = fresh(a.work / "commands")
    work.mkdir(parents=True)
    program = {job: measure(PROGRAMS / "latentq", *words) for job, words in commands(a.model, work).items()}
    library = measure(PROGRAMS / "examples/jobs", a.model, fresh(work))
    shutil.rmtree(work)
    for line in library.lines:
        print(f"{line['job']:9} program {program[line['job']]}; library {line['seconds']:8.3f} s")
