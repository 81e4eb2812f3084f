"""`ckptguard check` beside ruff and bandit, on a copy of a tree and on the same copy after `ckptguard fix`.

    python tests/benchmarks/bench_guard.py [FOLDER] [--runs N] [--no-bandit]

The default tree is the installed transformers package. Needs Linux or macOS, for the use of each child process.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

COMMANDS = {
    "ckptguard": "ckptguard check tree",
    "ruff": "ruff check --no-cache --isolated --select S101 --no-respect-gitignore tree",
    "bandit": "bandit -q -r -t B101 tree",
}


class Cost(NamedTuple):
    cpu: float
    wall: float
    megabytes: float


def measure(command, folder, statuses):
    program, *arguments = command.split()
    # An installed package has its bytecode; a checkout must be allowed to write it.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    start = time.perf_counter()
    child = subprocess.Popen(
        [Path(sysconfig.get_path("scripts"), program), *arguments],
        cwd=folder,
        env=environment,
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(child.pid, 0)
    wall = time.perf_counter() - start
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in statuses:
        sys.exit(f"`{command}` ended with status {child.returncode}")
    return Cost(usage.ru_utime + usage.ru_stime, wall, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))


def compare(title, folder, statuses, options):
    samples = {"ckptguard": [], "ruff": []}
    for _ in range(options.runs):  # in turn, so that a busy moment hits both
        for name, costs in samples.items():
            costs.append(measure(COMMANDS[name], folder, statuses))
    if not options.no_bandit:
        samples["bandit"] = [measure(COMMANDS["bandit"], folder, (0, 1))]
    best = {name: Cost(*map(min, zip(*costs, strict=True))) for name, costs in samples.items()}
    print(f"\n{title}\n{'':10}{'CPU s':>8}{'wall s':>8}{'MB':>6}{'CPU/ruff':>10}{'wall/ruff':>11}")
    for name, (cpu, wall, megabytes) in best.items():
        ratios = f"{cpu / best['ruff'].cpu:10.2f}{wall / best['ruff'].wall:11.2f}"
        print(f"{name:10}{cpu:8.2f}{wall:8.2f}{megabytes:6.0f}{ratios}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--no-bandit", action="store_true", help="it takes minutes")
    options = parser.parse_args()
    source = options.folder or Path(importlib.util.find_spec("transformers").origin).parent
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copytree(source, folder / "tree", ignore=shutil.ignore_patterns("__pycache__"))
        sizes = [path.stat().st_size for path in folder.rglob("*.py")]
        print(f"{source.name}: {len(sizes):,} files, {sum(sizes) / 1e6:.0f} MB; the best of {options.runs} runs")
        compare("With asserts (target: CPU/ruff under 1, under 150 MB)", folder, (1,), options)
        print(f"\nckptguard fix took {measure('ckptguard fix tree', folder, (1,)).wall:.1f} s")
        compare("After the fix (target: CPU/ruff under 1)", folder, (0, 1), options)


if __name__ == "__main__":
    main()
