"""What writing cases costs, beside copying the checkpoint's folder once for each.

python tests/benchmarks/bench_cases.py [CHECKPOINT [CASES_PER_GROUP]]
"""

import shutil
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.faults.catalogue import plan
from pytest_ckptguard.faults.groups import DEFAULT_GROUPS, VALID_GROUP
from pytest_ckptguard.workspace import CaseWorkspace

MIB = 1 << 20


def timed(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def unshared_bytes(folder):
    statuses = (path.lstat() for path in folder.rglob("*") if path.is_file())
    return sum(status.st_size for status in statuses if status.st_nlink == 1)


def main(scratch, path=None, limit=None):
    tensors = {f"layers.{layer}.part_{part}.weight": (28, 16) for layer in range(2) for part in "abcdefghij"}
    valid = Path(path) if path else Checkpoint.synthetic({"hidden_size": 16, "num_hidden_layers": 2}, tensors)
    copy = CaseWorkspace.of(valid, Path(tempfile.mkdtemp(dir=scratch)), size_limit=1024)
    print(f"{'group':16}{'cases':>6}{'ms a case':>11}{'of a copy':>11}{'disk MiB':>10}{'memory MiB':>12}")
    for group in (*DEFAULT_GROUPS, VALID_GROUP):
        cases = plan(copy, group).cases[: limit and int(limit)]
        ours = plain = disk = 0
        for case in cases:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            ours += timed(case.write, folder) + timed(copy.restore)
            disk = max(disk, unshared_bytes(folder))
            plain += timed(shutil.copytree, copy.layout.root, folder / "plain")
            shutil.rmtree(folder)
        if cases:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                tracemalloc.start()
                cases[0].write(Path(folder))
                memory = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
            times = f"{1000 * ours / len(cases):11.2f}{ours / plain:11.2f}"
            print(f"{group:16}{len(cases):6}{times}{disk / MIB:10.1f}{memory / MIB:12.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), *sys.argv[1:])
