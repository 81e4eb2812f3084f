"""``ckptguard vendor``: copy the validator into a project, as a package that needs only the standard library.

A manifest in the folder lists the copied files with their checksums. From it a later run knows which files it may
replace, and which of those were edited and must be kept under another name.
"""

import argparse
import hashlib
import itertools
import os
import re
import sys
from importlib.metadata import version
from pathlib import Path

from pytest_ckptguard import validator
from pytest_ckptguard.guard.paths import VENDOR_MANIFEST
from pytest_ckptguard.support.files import bytes_if_readable, write_atomically
from pytest_ckptguard.support.outputs import check_place
from pytest_ckptguard.support.text import counted, printable

_MARK = "These files were copied by `ckptguard vendor`"
_ENTRY = re.compile(r"^([0-9a-f]{16})  (\w+\.py)\s*$", re.MULTILINE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="the package to write, such as src/zoo/_validator")


def run(options: argparse.Namespace) -> int:
    """Return 1, having changed nothing, if a file that is not of the copy would be overwritten."""
    folder: Path = options.folder
    check_place(folder / VENDOR_MANIFEST, ())
    sources = {path.name: path.read_bytes() for path in sorted(Path(validator.__file__).parent.glob("*.py"))}
    old_manifest = bytes_if_readable(folder / VENDOR_MANIFEST).decode(errors="replace")
    is_copy = _MARK in old_manifest
    copied = {name: checksum for checksum, name in _ENTRY.findall(old_manifest)} if is_copy else {}
    changed = [name for name, code in sources.items() if _checksum(bytes_if_readable(folder / name)) != _checksum(code)]
    others = [name for name in changed if name not in copied] + ([] if is_copy else [VENDOR_MANIFEST])
    in_the_way = [name for name in others if os.path.lexists(folder / name)]
    if in_the_way:
        return _fail(
            f"{folder} has {', '.join(in_the_way)}, which `ckptguard vendor` did not write and would overwrite. "
            "Nothing was changed; give the validator a folder of its own"
        )
    dropped = [name for name in copied if name not in sources]
    manifest = _manifest(sources)
    if not changed and old_manifest.split() == manifest.split():
        print(printable(f"{folder} is up to date."))
        return 0
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in (*changed, *dropped):
            _remove(folder / name, copied.get(name))
        for name in changed:
            write_atomically(folder / name, sources[name])
        write_atomically(folder / VENDOR_MANIFEST, manifest.encode())
    except OSError as error:
        return _fail(f"cannot write to {folder}: {error}")
    print(printable(f"Copied {counted(len(changed), 'file')} of the validator to {folder}. Use it with:"))
    print(printable(f"    from {_package_name(folder)} import validate"))
    return 0


def _fail(message: str) -> int:
    print(printable(f"ckptguard: error: {message}"), file=sys.stderr)
    return 1


def _checksum(code: bytes) -> str:
    """Git may change the line ends, and that is no edit."""
    return hashlib.sha256(code.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _manifest(sources: dict[str, bytes]) -> str:
    lines = [
        f"{_MARK} from pytest-ckptguard {version('pytest-ckptguard')}, under the MIT licence.",
        "Do not edit them. Run that command again to update them.",
        "",
        *(f"{_checksum(code)}  {name}" for name, code in sources.items()),
    ]
    return "\n".join(lines) + "\n"


def _remove(path: Path, copied_checksum: str | None) -> None:
    """Take a file of the old copy away. One that was edited is only renamed."""
    if not os.path.lexists(path):
        return
    if _checksum(bytes_if_readable(path)) == copied_checksum:
        path.unlink()
        return
    backups = (path.with_name(f"{path.name}.orig{number or ''}") for number in itertools.count())
    backup = next(each for each in backups if not os.path.lexists(each))
    path.rename(backup)
    print(printable(f"{path} was edited since it was copied; it is kept as {backup.name}."))


def _package_name(folder: Path) -> str:
    folder = Path(os.path.abspath(folder))
    names = [folder.name]
    for parent in folder.parents:
        if not (parent / "__init__.py").is_file():
            break
        names.insert(0, parent.name)
    return ".".join(names)
