"""Find the source files that a glob, a folder or a dotted module name stands for."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from typing import NamedTuple

SUFFIXES = (".py", ".pyw")
VENDOR_MANIFEST = "VENDORED.txt"  # lies in a copy of the validator
SOURCE_FOLDERS = ("src", "python", "lib")
_NEVER_SOURCE = ("__pycache__", "node_modules")


class SourcePath(NamedTuple):
    """The path of a source file, or of a folder that might hold some and cannot be listed."""

    path: str
    real: str  # with links resolved; kept along the walk, since resolving each file costs more than scanning it

    @classmethod
    def of(cls, path: str) -> "SourcePath":
        return cls(path, os.path.realpath(path))


def installed_name(path: str) -> str | None:
    """Return the package or module that ``path`` belongs to, if it lies in a folder of installed ones."""
    match = re.match(r"(?:.*[/\\])?(?:site|dist)-packages[/\\]([^/\\]+)", path)
    return match[1] if match else None


def find_sources(pattern: str, root: str) -> list[SourcePath]:
    """Resolve a path, else a glob, else a module name."""
    path = os.path.normpath(os.path.join(root, pattern))
    if os.path.lexists(path):
        return sources_under(path) if os.path.isdir(path) else [SourcePath.of(path)]
    drive, rest = os.path.splitdrive(pattern)
    start = drive + os.sep if rest.startswith("/") else root
    return _glob(start, rest.split("/")) or find_module(pattern, root)


def sources_under(folder: str) -> list[SourcePath]:
    """List the source files below a folder, but for those in hidden folders and virtual environments."""
    return [found for _, files in _walk(SourcePath.of(folder)) for found in files]


def find_module(name: str, root: str) -> list[SourcePath]:
    """List the files of a module or package. The project's own copy comes before an installed one."""
    parts = name.split(".")
    if not all(part.replace("*", "_").replace("?", "_").isidentifier() for part in parts):
        return []
    for folder in _import_roots(parts[0], root):
        found = _glob(folder, parts) + _glob(folder, [*parts[:-1], parts[-1] + ".py"])
        if found:
            return found
    return []


def _import_roots(package: str, root: str) -> Iterator[str]:
    yield root
    yield from (os.path.join(root, name) for name in SOURCE_FOLDERS)
    # Asking the finders imports nothing, and also finds editable installs that are on no path.
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and not type(finder).__module__.startswith("_pytest"):
            spec = finder.find_spec(package, None)
            if spec:
                places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
                yield from (os.path.dirname(os.path.abspath(place)) for place in places)


def _glob(start: str, parts: Sequence[str]) -> list[SourcePath]:
    """Unlike ``glob.glob``, this survives link loops and reports a folder that cannot be listed."""
    if not parts:
        return sources_under(start)
    part, rest = parts[0], parts[1:]
    if not re.search(r"[*?[]", part):
        path = os.path.normpath(os.path.join(start, part))
        if os.path.isdir(path):
            return _glob(path, rest)
        return [SourcePath.of(path)] if not rest and part.endswith(SUFFIXES) and os.path.lexists(path) else []
    found: list[SourcePath] = []
    if part == "**":
        folders = [folder for folder, _ in _walk(SourcePath.of(start))] if rest else [SourcePath.of(start)]
    else:
        folders, files = _list(SourcePath.of(start), part)
        found = [file for file in files if not rest or file.path == start]  # the latter cannot be listed
    for folder in folders:
        found += _glob(folder.path, rest)
    return list(dict.fromkeys(found))


def _walk(start: SourcePath) -> Iterator[tuple[SourcePath, list[SourcePath]]]:
    """Yield each folder once, with its source files."""
    pending, seen = [start], set()
    while pending:
        folder = pending.pop()
        if folder.real not in seen:
            seen.add(folder.real)
            folders, files = _list(folder, "*")
            pending += reversed(folders)
            yield folder, files


def _list(folder: SourcePath, pattern: str) -> tuple[list[SourcePath], list[SourcePath]]:
    """Return the matching folders and source files. Links come last, so that a file goes by its own name."""
    try:
        with os.scandir(folder.path) as listing:
            entries = sorted(listing, key=lambda entry: (entry.is_symlink(), entry.name))
    except (FileNotFoundError, NotADirectoryError):
        return [], []
    except OSError:
        return [], [folder]
    folders, files = [], []
    for entry in entries:
        is_hidden = entry.name.startswith(".") and not pattern.startswith(".")
        if is_hidden or (pattern != "*" and not fnmatch(entry.name, pattern)):
            continue
        is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
        if entry.is_symlink() or (os.name == "nt" and is_folder):  # a Windows junction is no symbolic link
            found = SourcePath.of(entry.path)
        else:
            found = SourcePath(entry.path, folder.real.rstrip(os.sep) + os.sep + entry.name)
        if not is_folder and entry.name.endswith(SUFFIXES):
            files.append(found)
        elif is_folder and entry.name not in _NEVER_SOURCE and not os.path.exists(entry.path + "/pyvenv.cfg"):
            folders.append(found)
    return folders, files
