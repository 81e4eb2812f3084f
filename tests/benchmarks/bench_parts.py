"""How the time of a run grows with the parts of a checkpoint.

    python tests/benchmarks/bench_parts.py [--parts N] [--runs N]

It runs the default groups in one mode on pipelines of N and of ten times N components, each a config and a weights
file. Every case makes the loader read every part, so the loader's own time grows with the square of the parts. That
time is measured inside the test, and taken off.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from timing import Cost, best_of, print_table, python

TEST = """
import os, time
import pytest

@pytest.fixture(scope="session")
def spent():
    seconds = [0.0, 0.0]
    yield seconds
    with open("spent", "w") as file:
        print(*seconds, file=file)

@pytest.mark.malformed_checkpoints(optimized=False)
@pytest.mark.valid_variants(optimized=False)
def test_load(checkpoint, spent):
    cpu, wall = time.process_time(), time.perf_counter()
    try:
        for number in range({parts}):
            for name, first in (("config.json", b"{{"), ("model.safetensors", b"{{")):
                with open(f"{{checkpoint}}/part{{number}}/{{name}}", "rb", buffering=0) as file:
                    if first not in (start := file.read(9))[:1] + start[8:]:
                        raise ValueError(name)
    finally:
        spent[0] += time.process_time() - cpu
        spent[1] += time.perf_counter() - wall
"""


def make_project(folder, parts):
    random = np.random.default_rng(0)
    for number in range(parts):
        part = folder / "valid" / f"part{number}"
        part.mkdir(parents=True)
        (part / "config.json").write_text(json.dumps({"hidden_size": 7}))
        shapes = {"proj.weight": (12, 7), "proj.bias": (12,)}
        save_file(
            {name: random.random(shape, np.float32) for name, shape in shapes.items()}, part / "model.safetensors"
        )
    (folder / "ckptguard.toml").write_text('checkpoints = "valid"\n')
    (folder / "test_parts.py").write_text(TEST.format(parts=parts))
    return folder


def cost_without_the_loader(folder):
    whole = python("-m", "pytest", "-p", "ckptguard", "-q", folder=folder, statuses=(1,))
    return whole + Cost(*(-float(seconds) for seconds in (folder / "spent").read_text().split()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--parts", type=int, default=10)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        counts = (options.parts, 10 * options.parts)
        projects = {f"{count} parts": make_project(Path(scratch, str(count)), count) for count in counts}
        runs = {name: partial(cost_without_the_loader, folder) for name, folder in projects.items()}
        print_table("A run, less the loader's own time", best_of(options.runs, runs))
