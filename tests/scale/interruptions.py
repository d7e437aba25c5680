"""Stops `quantize` from outside at random moments, reruns it, and compares the bytes with those of one run.

Usage: interruptions.py [KILLS]     The program is target/release/latentq, or the one in LATENTQ_PROGRAM. Unix only.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.environ.get("LATENTQ_PROGRAM", ROOT / "target/release/latentq")
FAMILIES = ROOT / "tests/fixtures/families"
OPTIONS = ["--windows", "32", "--length", "128", "--text", "held-out.txt", "--device", "cpu", "--json"]
JOBS = {"out": ["k3", "--shard-size", "1MB"], "out.gguf": ["granite"]}


def start(output):
    command = [PROGRAM, "quantize", "-o", output, *JOBS[output], *OPTIONS]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(output):
    process = start(output)
    result, messages = process.communicate()
    assert process.returncode == 0, messages
    return json.loads(result)


def contents(path):
    return path.read_bytes() if path.is_file() else {file.name: file.read_bytes() for file in path.iterdir()}


def weights(path):
    """What a valid output holds, without the canary that a GGUF file's header gets last."""
    return contents(path) if path.is_dir() else contents(path)[-path.stat().st_size // 2 :]


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def is_valid(path):
    return subprocess.run([PROGRAM, "validate", path], capture_output=True).returncode == 0


def stop_midway(output, action):
    """Does `action` to a run once it has finished a layer, and gives its exit status and what it said."""
    for _ in range(10):
        process = start(output)
        while process.poll() is None and not any(Path(f"{output}.latentq-work").glob("written/*")):
            time.sleep(0.001)
        if process.poll() is None:
            action(process)
        messages = process.communicate()[1]
        if not Path(output).exists():
            return process.returncode, messages
        remove(Path(output))
    sys.exit("every run ended before it could be stopped")


def main(kills):
    shutil.copytree(ROOT / "tests/fixtures/k3-nano", "k3")
    shutil.copytree(FAMILIES / "granitemoe", "granite")
    shutil.copy(FAMILIES / "tokenizer.json", "granite")
    Path("held-out.txt").write_text("The score is taken on this sentence, over and over again. " * 99)
    seconds, expected = {}, {}
    for output in JOBS:
        began = time.perf_counter()
        finish(output)
        seconds[output], expected[output] = time.perf_counter() - began, Path(output).rename(f"whole-{output}")

    def assert_same_and_remove(output):
        assert contents(Path(output)) == contents(expected[output]), f"{output} differs"
        remove(Path(output))

    generator, killed, resumed = random.Random(0), 0, 0
    while killed < kills:
        output = "out.gguf" if killed % 3 == 2 else "out"
        process, unfinished = start(output), Path(f"{output}.latentq-work/new")
        time.sleep(generator.uniform(0, seconds[output]))
        process.kill()
        process.communicate()
        if not Path(output).exists():
            assert not is_valid(unfinished) or weights(unfinished) == weights(expected[output]), "valid too soon"
            killed, resumed = killed + 1, resumed + (finish(output)["reused_layers"] > 0)
            assert not unfinished.parent.exists()
        assert_same_and_remove(output)
    print(f"{killed} kills, each followed by a rerun with the same bytes; {resumed} reruns reused layers")

    for number in (signal.SIGINT, signal.SIGTERM):
        status, messages = stop_midway("out", lambda process, number=number: process.send_signal(number))
        assert status == -number and "the same command goes on" in messages, messages
        finish("out")
        assert_same_and_remove("out")

    status, messages = stop_midway("out", lambda _: os.truncate("k3/model.safetensors", 0))
    assert status == 2 and "changed" in messages, messages
    print("Ctrl-C, a request to terminate and a source that shrinks all end with a message")


if __name__ == "__main__":
    PROGRAM = Path(PROGRAM).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(int(sys.argv[1]) if sys.argv[1:] else 50)
