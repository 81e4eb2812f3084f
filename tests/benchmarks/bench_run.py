"""``ckptguard run`` with two jobs beside one, and its CPU time beside that of its loads alone.

python tests/benchmarks/bench_run.py [--runs N] [jobs] [transformers] [mlx-lm]
"""

import argparse
import tempfile
from pathlib import Path

from timing import best_of, print_table, python

from pytest_ckptguard import Checkpoint

BUSY = """
import time
from safetensors.numpy import load_file

def load(path):
    start = time.process_time()
    while time.process_time() < start + 0.02:
        pass
    return (path / "config.json").read_text(), load_file(path / "model.safetensors")
"""
LIBRARIES = {
    "transformers": ("from transformers import AutoModelForCausalLM", "AutoModelForCausalLM.from_pretrained(path)"),
    "mlx-lm": ("from mlx_lm.utils import load_model", "load_model(path)[0].parameters()"),
}
# "The loads alone" are the import, the first load, which imports more, and one load of each case. The rest is ours.
TIMED = """
import sys, time

def note(kind, start):
    with open("seconds.log", "a") as log:
        print(kind, time.process_time() - start, file=log)

start = time.process_time()
{imports}
note("import", start)

def load(path):
    frame = sys._getframe()
    while frame.f_code.co_name != "_load":
        frame = frame.f_back
    start = time.process_time()
    try:
        return {call}
    finally:
        note("case" if frame.f_locals["case"] else "other", start)
"""


def run(folder, *flags):
    arguments = ["-m", "pytest_ckptguard", "run", "model", "--loader", "zoo:load", "--mode", "normal", *flags]
    return python(*arguments, folder=folder, statuses=(0, 1))


def compare_jobs(folder, runs):
    (folder / "zoo.py").write_text(BUSY)
    costs = best_of(runs, {f"--jobs {jobs}": lambda jobs=jobs: run(folder, f"--jobs={jobs}") for jobs in (1, 2)})
    print_table("A loader that computes for 20 ms, in one mode (target: wall at most 0.65)", costs)


def compare_with_loads(folder, library):
    imports, call = LIBRARIES[library]
    (folder / "zoo.py").write_text(TIMED.format(imports=imports, call=call))
    log = folder / "seconds.log"
    log.unlink(missing_ok=True)
    cpu = run(folder, "--jobs=1").cpu
    seconds = {"import": [], "case": [], "other": []}
    for kind, number in map(str.split, log.read_text().splitlines()):
        seconds[kind].append(float(number))
    seconds["import"][0] += seconds["other"].pop(0)
    alone = seconds["import"][0] + sum(seconds["case"])
    print(f"\n{library} with one job, in one mode: {cpu:.1f} s of CPU")
    for kind, label in (
        ("import", "import and first load"),
        ("case", "cases"),
        ("other", "controls and probes"),
    ):
        print(f"  {len(seconds[kind]):4} {label:28}{sum(seconds[kind]):6.1f} s")
    print(f"  ratio to one import and the cases (target: at most 1.2): {cpu / alone:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("parts", nargs="*", default=["jobs", *LIBRARIES])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        Checkpoint.from_transformers("llama").write(folder / "model")
        for part in options.parts:
            if part == "jobs":
                compare_jobs(folder, options.runs)
            else:
                compare_with_loads(folder, part)


if __name__ == "__main__":
    main()
