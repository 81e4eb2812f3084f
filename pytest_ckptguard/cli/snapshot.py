"""``ckptguard snapshot``: record the configs, names, dtypes and shapes of a real model."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from pytest_ckptguard.checkpoints.snapshots import Recording, hub, is_snapshot, take_snapshot
from pytest_ckptguard.checkpoints.snapshots.snapshot import is_snapshot_text
from pytest_ckptguard.errors import CannotBuild, CheckpointError, SettingsError
from pytest_ckptguard.support.files import write_atomically
from pytest_ckptguard.support.outputs import check_output_file
from pytest_ckptguard.support.text import counted, printable

_SOURCES = "a file, a folder, or hf://org/name[@revision][/path]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=_SOURCES)
    parser.add_argument("out", metavar="OUT.json", type=Path, help="the snapshot to write")
    parser.add_argument(
        "--include",
        metavar="GLOB",
        action="append",
        default=[],
        help="also record these text files of the model, such as 'tokenizer*'; may be repeated",
    )


def run(options: argparse.Namespace) -> int:
    """Return 1 if the model cannot be read, or the snapshot cannot be written."""
    source: str = options.source
    out: Path = options.out
    if not is_snapshot(out):
        raise SettingsError(f"a snapshot is a file whose name ends in .json and is no index's, and {out} is not")
    is_remote = source.startswith(hub.SCHEME)
    check_output_file(out, "a snapshot", is_snapshot_text, inputs=[] if is_remote else [Path(source)])
    if not is_remote and re.match(r"[\w+]{2,}://", source):
        return _fail(f"cannot take a snapshot of {source}: the source must be {_SOURCES}")
    try:
        recording = take_snapshot(source, options.include)
    except (CheckpointError, CannotBuild) as error:
        return _fail(f"cannot take a snapshot of {source}: {error}")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, recording.text.encode())
    except OSError as error:
        return _fail(f"cannot write {out}: {error.strerror or error}")
    print(*map(printable, _summary(recording, out)), sep="\n")
    return 0


def _summary(recording: Recording, out: Path) -> Iterator[str]:
    yield f"Wrote {out} ({len(recording.text) / 1000:,.1f} kB). It records these, and no tensor's values:"
    for name, removed in recording.files.items():
        yield f"    {name} (credentials removed: {', '.join(removed)})" if removed else f"    {name}"
    if recording.not_text:
        yield f"Not recorded, as they are not text in UTF-8 or UTF-16: {', '.join(recording.not_text)}"
    if recording.left_out:
        others = counted(len(recording.left_out), "other file or folder", "other files and folders")
        yield f"Its `left_out` names {others}. Add a text file that the loader needs with --include GLOB."
    yield "Read it through, commit it, and name it in the setting `references`."


def _fail(message: str) -> int:
    print(printable(f"ckptguard: error: {message}"), file=sys.stderr)
    return 1
