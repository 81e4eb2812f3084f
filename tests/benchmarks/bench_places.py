"""What finding the gaps' places adds to a run, how many gaps get one, and how many causes they have.

    python tests/benchmarks/bench_places.py [--families N]
    python tests/benchmarks/bench_places.py --project DIR -- PYTEST ARGUMENTS

One run is timed. A plugin in each of its processes adds up the CPU time of the traced loads, with the writing of their
checkpoints, and of looking up each gap's place. That is compared with the CPU time of the rest of the same run.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from bench_families import PYTEST, make_project
from timing import python

TIMER = """
import os, time
from pytest_ckptguard.checkpoints.engine.read_sites import ReadSites
from pytest_ckptguard.checkpoints.engine.runner import CaseRunner

log = open(os.environ["PLACES_LOG"], "a", buffering=1)

def timed(method):
    def wrapper(*arguments):
        start = time.process_time()
        result = method(*arguments)
        log.write(f"{time.process_time() - start}\\n")
        return result
    return wrapper

CaseRunner.read_sites = timed(CaseRunner.read_sites)
ReadSites.where = timed(ReadSites.where)
"""


def measure(project, arguments, scratch):
    (scratch / "place_timer.py").write_text(TIMER)
    log, report = scratch / "seconds", scratch / "report.json"
    flags = ("-p", "place_timer", f"--ckptguard-report={report}", *arguments)
    path = os.pathsep.join(filter(None, (str(scratch), os.environ.get("PYTHONPATH"))))
    whole = python(*PYTEST, *flags, folder=project, statuses=(1,), PLACES_LOG=str(log), PYTHONPATH=path).cpu
    spent = sum(map(float, log.read_text().split()))
    print(f"places take {spent:.1f} of {whole:.1f} CPU s, and add {spent / (whole - spent):.1%} (target: at most 10%)")
    found = json.loads(report.read_bytes())
    gaps = [case for case in found["cases"] if case["gap"]]
    placed = sum(case["where"] is not None for case in gaps)
    print(f"{placed:,} of {len(gaps):,} gaps have a place, counting both modes (target: at least 95%)")
    print(f"{len(found['causes'])} causes (target: at most 20)")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", type=int, default=20)
    parser.add_argument("--project", type=Path)
    parser.add_argument("arguments", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        project = options.project or make_project(Path(scratch, "project"), options.families)
        measure(project, options.arguments, Path(scratch))


if __name__ == "__main__":
    main()
