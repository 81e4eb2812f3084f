"""A whole run on a checkpoint of real size, beside copying its weights once for each case.

python tests/benchmarks/bench_cases.py [CHECKPOINT]

The test's body only opens the files. Without CHECKPOINT, distilbert/distilgpt2 is fetched with huggingface_hub.
Aims: at most 1/3 of the time of the copies, and at most 3 times the checkpoint's size in scratch space.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path

from timing import Cost, print_table, python

from pytest_ckptguard.formats.layout import Layout

TEST = """
from pathlib import Path

import pytest


@pytest.fixture
def valid_checkpoint():
    return Path({checkpoint!r})


def open_files(checkpoint):
    for file in checkpoint.iterdir() if checkpoint.is_dir() else [checkpoint]:
        if file.is_file():
            file.open("rb").close()


@pytest.mark.malformed_checkpoints
def test_malformed(checkpoint):
    open_files(checkpoint)


@pytest.mark.valid_variants
def test_valid(checkpoint):
    open_files(checkpoint)
"""


def distilgpt2(folder):
    """Link the weights and the config alone, whatever else of the model is in the cache."""
    from huggingface_hub import hf_hub_download

    folder.mkdir()
    for name in ("model.safetensors", "config.json"):
        (folder / name).symlink_to(hf_hub_download("distilbert/distilgpt2", name))
    return folder


def cost_of_a_copy(files, folder):
    """The median of seven. Removing the copies is not counted."""
    samples = []
    for _ in range(7):
        with tempfile.TemporaryDirectory(dir=folder) as target:
            cpu, wall = time.process_time(), time.perf_counter()
            for file in files:
                shutil.copyfile(file, Path(target, file.name))
            samples.append((time.process_time() - cpu, time.perf_counter() - wall))
    return Cost(*map(statistics.median, zip(*samples, strict=True)))


def size_of(folder):
    sizes = {}  # by inode, so that a file which is moved meanwhile counts once
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                status = os.lstat(os.path.join(parent, name))
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


@contextlib.contextmanager
def sampled_sizes(folder):
    sizes, done = [], threading.Event()

    def sample():
        while not done.wait(0.02):
            sizes.append(size_of(folder))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()


def main(checkpoint, folder):
    layout = Layout.read(checkpoint)
    scratch = folder / "scratch"
    scratch.mkdir()
    (folder / "test_open.py").write_text(TEST.format(checkpoint=str(checkpoint)))
    (folder / "pyproject.toml").write_text("[tool.ckptguard]\nsize-limit = 100_000\n")
    copy = cost_of_a_copy([layout.format.folder / name for name in layout.format.files], folder)
    with sampled_sizes(scratch) as sizes:
        arguments = ["-m", "pytest", "-p", "pytest_ckptguard", "-q", "--ckptguard-report=report.json"]
        run = python(*arguments, folder=folder, statuses=(0, 1), TMPDIR=str(scratch))
    count = len(json.loads((folder / "report.json").read_text())["cases"])
    costs = {"a copy for each case": Cost(copy.cpu * count, copy.wall * count), "the run": run}
    print_table(f"{count} cases, in both modes together", costs)
    size = sum((layout.root / name).stat().st_size for name in layout.names)
    print(f"scratch space at its peak: {max(sizes) / size:.2f} times the checkpoint's {size / 2**20:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoint", nargs="?")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(options.checkpoint or distilgpt2(Path(temporary, "distilgpt2"))).absolute(), Path(temporary))
