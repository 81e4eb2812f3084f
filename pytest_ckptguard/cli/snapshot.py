"""``ckptguard snapshot``: record the configs, names, dtypes and shapes of a real model."""

import argparse
import sys
from pathlib import Path

from pytest_ckptguard.checkpoints.snapshots import is_snapshot, take_snapshot
from pytest_ckptguard.checkpoints.snapshots.snapshot import FORMAT
from pytest_ckptguard.errors import CannotBuild, CheckpointError, SettingsError
from pytest_ckptguard.support.files import bytes_if_readable, write_atomically
from pytest_ckptguard.support.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a file, a folder, or hf://org/name[@revision][/path]")
    parser.add_argument("out", metavar="OUT.json", type=Path, help="the snapshot to write")


def run(options: argparse.Namespace) -> int:
    """Return 1 if the model cannot be read, or the snapshot cannot be written."""
    out: Path = options.out
    if not is_snapshot(out):
        raise SettingsError(f"a snapshot is a file whose name ends in .json and is no index's, and {out} is not")
    if out.exists() and out.stat().st_size and FORMAT.encode() not in bytes_if_readable(out).replace(b"\0", b""):
        raise SettingsError(f"{out} exists and is not a snapshot; choose another name")
    try:
        data = take_snapshot(options.source).encode()
    except (CheckpointError, CannotBuild) as error:
        return _fail(f"cannot take a snapshot of {options.source}: {error}")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, data)
    except OSError as error:
        return _fail(f"cannot write {out}: {error.strerror or error}")
    print(printable(f"Wrote {out} ({len(data) / 1000:,.1f} kB). Commit it, and name it in the setting `references`."))
    return 0


def _fail(message: str) -> int:
    print(printable(f"ckptguard: error: {message}"), file=sys.stderr)
    return 1
