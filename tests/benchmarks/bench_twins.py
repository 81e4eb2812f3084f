"""Twins beside one plain run followed by one ``python -O -m pytest`` run, and what the plugin costs when unused.

python tests/benchmarks/bench_twins.py [--runs N] [--no-peer]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from timing import best_of, print_table, python

SLOW_IMPORT = "import time\nstart = time.process_time()\nwhile time.process_time() < start + 1: pass\n"
PYTEST = ("-m", "pytest", "-q")
# Any -p makes pytest search the installed packages, as it always does when autoloading is on.
WITHOUT = (*PYTEST, "-p", "empty_plugin")
YARDSTICK = "python, then python -O"


def make_project(count, prelude=""):
    folder = Path(tempfile.mkdtemp(dir=scratch.name))
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = optimized_mode\n")
    (folder / "empty_plugin.py").touch()
    (folder / "tests").mkdir()
    tests = "".join(
        f"@pytest.mark.optimized_mode\ndef test_{number}(): assert {number} >= 0\n" for number in range(count)
    )
    (folder / "tests/test_many.py").write_text(f"import pytest\n{prelude}{tests}")
    return folder


def compare(title, folder, options):
    def plain():
        return python(*WITHOUT, folder=folder)

    costs = best_of(
        options.runs,
        {
            YARDSTICK: lambda: plain() + python("-O", *WITHOUT, folder=folder),
            "ckptguard": lambda: python(*PYTEST, "-p", "ckptguard", folder=folder),
        },
    )
    if not options.no_peer:  # it has no -O of its own, so it gets the variable
        peer = (*PYTEST, "-p", "pytest_isolated.plugin")
        (folder / "conftest.py").write_text(
            "def pytest_itemcollected(item):\n    import pytest\n    item.add_marker(pytest.mark.isolated(item.name))\n"
        )
        isolated = python(*peer, folder=folder, PYTHONOPTIMIZE="1", PYTEST_PLUGINS="pytest_isolated.plugin")
        (folder / "conftest.py").unlink()
        costs["python, then pytest-isolated"] = plain() + isolated
    print_table(f"{title} (target: CPU at most 1.25, wall at most 1.0)", costs)


def compare_sizes(small, large, rounds):
    """Over equal spans: the best of a short run catches a quiet moment that a long one never gets."""

    def seconds(folder, times=1):
        return statistics.mean(python(*PYTEST, "-p", "ckptguard", folder=folder).wall for _ in range(times))

    seconds(large)  # fills the bytecode cache
    ratios = [seconds(large) / seconds(small, times=10) for _ in range(rounds)]
    spread = f"from {min(ratios):.1f} to {max(ratios):.1f}"
    print(f"\nTen times the tests (target: at most 11): {statistics.median(ratios):.1f}, {spread}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--no-peer", action="store_true", help="a process for each test takes minutes")
    options = parser.parse_args()
    thousand = make_project(1000)
    compare("1,000 trivial tests", thousand, options)
    compare("50 tests in a module that takes a second to import", make_project(50, SLOW_IMPORT), options)

    compare_sizes(thousand, make_project(10_000), options.runs)

    unused = make_project(0, "def test_one(): pass\n")
    # The median of pairs, as one lucky run moves the best time by more than the plugin does.
    ratios = [
        python(*PYTEST, "-p", "ckptguard", folder=unused).wall / python(*WITHOUT, folder=unused).wall
        for _ in range(30 * options.runs)
    ]
    print(f"\nOne unmarked test, the plugin loaded and unused (target: under 1.03): {statistics.median(ratios):.3f}")


if __name__ == "__main__":
    scratch = tempfile.TemporaryDirectory()
    with scratch:
        main()
