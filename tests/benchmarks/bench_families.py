"""A whole run beside a bare script that writes the same cases and calls the same loader, once in each mode.

    python tests/benchmarks/bench_families.py [--families N] [--runs N]
    python tests/benchmarks/bench_families.py --project DIR --test FILE::FUNCTION -- PYTEST ARGUMENTS

The second form measures a real project, whose test takes `family` and `checkpoint` and no other fixture.
"""

import argparse
import tempfile
from pathlib import Path

from timing import best_of, print_table, python

from pytest_ckptguard import Checkpoint

PYTEST = ("-m", "pytest", "-q", "-p", "ckptguard")
# Like most real loaders, it checks the embedding with an assert and takes the rest on trust.
LOADER = """
import json
from safetensors.numpy import load_file

def load(checkpoint):
    config = json.loads((checkpoint / "config.json").read_text())
    index = checkpoint / "model.safetensors.index.json"
    files = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else ["model.safetensors"]
    tensors = {name: array for file in files for name, array in load_file(checkpoint / file).items()}
    assert tensors["embed.weight"].shape == (config["vocab_size"], config["hidden_size"])
    return {name: array.astype("float16") for name, array in tensors.items()}
"""
TEST = """
import pytest
from loader import load

@pytest.mark.malformed_checkpoints
@pytest.mark.valid_variants
def test_load(family, checkpoint):
    return load(checkpoint)
"""
BARE = """
import runpy, shutil, sys, tempfile
from pathlib import Path
from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.faults.groups import GROUPS
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.settings.parse import load_settings

file, name = sys.argv[1].split("::")
load, settings = runpy.run_path(str(Path(file).resolve()))[name], load_settings([], Path.cwd())
groups = [name for name, group in GROUPS.items() if group.is_default]
for valid in sorted(settings.checkpoint_path("x").parent.iterdir()):
    with tempfile.TemporaryDirectory() as scratch:
        copy = CaseWorkspace.of(valid, Path(tempfile.mkdtemp(dir=scratch)), 1024)
        for group in groups:
            for case in plan(copy, group).cases:
                folder = tempfile.mkdtemp(dir=scratch)
                try:
                    load(valid.name, case.write(Path(folder)))
                except Exception:
                    pass
                shutil.rmtree(folder)
"""
MEMORY = """
import resource, sys, pytest
pytest.main(sys.argv[2:])
open(sys.argv[1], "w").write(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
"""


def make_project(folder, families):
    (folder / "tests").mkdir(parents=True)
    (folder / "tests/test_load.py").write_text(TEST)
    (folder / "loader.py").write_text(LOADER)
    (folder / "pyproject.toml").write_text("[tool.ckptguard]\ncheckpoints = 'checkpoints/{family}'\n")
    parts = {f"{part}_proj": (16, 16) for part in "qkvo"} | {"up": (28, 16), "down": (16, 28), "norm": (16,)}
    tensors = {f"layers.{layer}.{part}.weight": shape for layer in range(2) for part, shape in parts.items()}
    config = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 28, "num_hidden_layers": 2}
    for number in range(families):
        checkpoint = Checkpoint.synthetic(config, {"embed.weight": (37, 16), **tensors}, seed=number)
        checkpoint.write(folder / "checkpoints" / f"family{number}")
    return folder


def peak_megabytes(folder, *arguments):
    with tempfile.NamedTemporaryFile() as file:
        python("-c", MEMORY, file.name, *PYTEST[2:], *arguments, folder=folder)
        return int(file.read()) / 1000  # Linux counts kilobytes


def compare(folder, test, arguments, runs):
    def bare(*flags):
        return python(*flags, "-c", BARE, test, folder=folder)

    def whole_run(*flags):
        return lambda: python(*PYTEST, *arguments, *flags, folder=folder, statuses=(0, 1))

    commands = {
        "the bare script, in each mode": lambda: bare() + bare("-O"),
        "ckptguard": whole_run(),
        "ckptguard, -n2": whole_run("-p", "xdist", "-n2"),
    }
    print_table("A whole run (target: wall at most 1.3; with -n2, at most 0.9)", best_of(runs, commands))
    grown = peak_megabytes(folder, *arguments) - peak_megabytes(folder, *arguments, "--collect-only")
    print(f"pytest's own process grows by {grown:.0f} MB after collection (target: under 300)")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", type=int, default=50)
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--project", type=Path)
    parser.add_argument("--test", default="tests/test_load.py::test_load")
    parser.add_argument("arguments", nargs="*")
    options = parser.parse_args()
    if options.project:
        compare(options.project, options.test, options.arguments, options.runs)
        return
    with tempfile.TemporaryDirectory() as scratch:
        sizes = (max(options.families // 10, 1), options.families)
        projects = {f"{size} families": make_project(Path(scratch, str(size)), size) for size in sizes}
        compare(projects[f"{options.families} families"], options.test, (), options.runs)
        runs = {name: lambda each=each: python(*PYTEST, folder=each, statuses=(1,)) for name, each in projects.items()}
        print_table("Ten times the families (target: at most 11)", best_of(options.runs, runs))


if __name__ == "__main__":
    main()
