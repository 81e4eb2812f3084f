"""``ckptguard vendor``: copy the validator into a project, as a package that needs only the standard library.

The first line of each copied file marks it as ours and holds a checksum of the rest. So a later run can tell a file
that it may replace from one that the project wrote or has edited.
"""

import argparse
import hashlib
import os
import re
import sys
from importlib.metadata import version
from pathlib import Path

from pytest_ckptguard import validator
from pytest_ckptguard.files import bytes_if_readable, write_atomically
from pytest_ckptguard.text import counted, printable

_MARK = "# Copied by `ckptguard vendor` from pytest-ckptguard {version} (MIT licence). Do not edit. [{checksum}]\n"
_MARK_PATTERN = re.compile(rb"# Copied by `ckptguard vendor` .*\[([0-9a-f]+)\]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="the package to write, such as src/zoo/_validator")


def run(options: argparse.Namespace) -> int:
    """Return 1, having changed nothing, if a file that is not an untouched copy would be overwritten."""
    folder: Path = options.folder
    copies = {folder / source.name: _marked(source) for source in sorted(Path(validator.__file__).parent.glob("*.py"))}
    in_the_way = [path for path in copies if os.path.lexists(path) and not _is_untouched_copy(path)]
    if in_the_way:
        for path in in_the_way:
            cause = "was edited since it was copied" if _stated_checksum(path) else "is not a copy of the validator"
            print(printable(f"ckptguard: error: {path} {cause}, and would be overwritten"), file=sys.stderr)
        print("Nothing was changed. Move or delete what is in the way, or choose a new folder.", file=sys.stderr)
        return 1
    changed = [path for path, data in copies.items() if bytes_if_readable(path) != data]
    outdated = [path for path in folder.glob("*.py") if path not in copies and _is_untouched_copy(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in changed:
            write_atomically(path, copies[path])
        for path in outdated:
            path.unlink()
    except OSError as error:
        print(printable(f"ckptguard: error: cannot write to {folder}: {error}"), file=sys.stderr)
        return 1
    if not changed and not outdated:
        print(printable(f"{folder} is up to date."))
        return 0
    removed = f", and removed {len(outdated)} that it no longer has" if outdated else ""
    print(printable(f"Copied {counted(len(changed), 'file')} of the validator to {folder}{removed}. Use it with:"))
    print(printable(f"    from {_package_name(folder)} import validate"))
    return 0


def _marked(source: Path) -> bytes:
    code = source.read_text(encoding="utf-8").encode()
    return _MARK.format(version=version("pytest-ckptguard"), checksum=_checksum(code)).encode() + code


def _checksum(code: bytes) -> str:
    """Of the code's words and comments, so that other line ends, quotes or line breaks from a formatter are no edit."""
    words = re.findall(rb"[^\s\"'(),\\]+", code)
    return hashlib.sha256(b"".join(words)).hexdigest()[:12]


def _stated_checksum(path: Path) -> str | None:
    match = _MARK_PATTERN.search(bytes_if_readable(path).partition(b"\n")[0])
    return match[1].decode() if match else None


def _is_untouched_copy(path: Path) -> bool:
    return not path.is_symlink() and _stated_checksum(path) == _checksum(bytes_if_readable(path).partition(b"\n")[2])


def _package_name(folder: Path) -> str:
    folder = Path(os.path.abspath(folder))
    names = [folder.name]
    for parent in folder.parents:
        if not (parent / "__init__.py").is_file():
            break
        names.insert(0, parent.name)
    return ".".join(names)
