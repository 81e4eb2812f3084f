"""Time a command together with every process that it starts. Needs Linux or macOS."""

import os
import resource
import subprocess
import sys
import time
from typing import NamedTuple


class Cost(NamedTuple):
    cpu: float
    wall: float

    def __add__(self, other):
        return Cost(self.cpu + other.cpu, self.wall + other.wall)


def python(*arguments, folder, statuses=(0,), **variables):
    """With no plugin but those that the arguments name, and with bytecode caching on."""
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": ""} | variables
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode not in statuses:
        sys.exit(f"{arguments} ended with status {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return Cost(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, wall)


def best_of(runs, commands):
    """The commands run in turn, so that a busy moment hits them all."""
    samples = [{name: command() for name, command in commands.items()} for _ in range(runs)]
    return {name: Cost(*map(min, zip(*(sample[name] for sample in samples), strict=True))) for name in commands}


def print_table(title, costs):
    """As ratios to the first row."""
    yardstick = next(iter(costs.values()))
    print(f"\n{title}\n{'':34}{'CPU s':>8}{'wall s':>8}{'CPU ratio':>11}{'wall ratio':>12}")
    for name, (cpu, wall) in costs.items():
        print(f"{name:34}{cpu:8.2f}{wall:8.2f}{cpu / yardstick.cpu:11.2f}{wall / yardstick.wall:12.2f}", flush=True)
