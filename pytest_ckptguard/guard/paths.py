"""Find the source files that a glob, a folder or a dotted module name stands for."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from typing import NamedTuple

SUFFIXES = (".py", ".pyw")
SOURCE_FOLDERS = ("src", "python", "lib")
_NEVER_SOURCE = ("__pycache__", "node_modules")


class Match(NamedTuple):
    """A source file, or a folder that might hold some and cannot be listed."""

    path: str
    real: str  # with links resolved; kept along the walk, since resolving each file costs more than scanning it

    @classmethod
    def of(cls, path: str) -> "Match":
        return cls(path, os.path.realpath(path))


def installed_name(path: str) -> str | None:
    """The package or module that ``path`` belongs to, if it lies in a folder of installed ones."""
    match = re.match(r"(?:.*[/\\])?(?:site|dist)-packages[/\\]([^/\\]+)", path)
    return match[1] if match else None


def find_sources(pattern: str, root: str) -> list[Match]:
    path = os.path.normpath(os.path.join(root, pattern))
    if os.path.isdir(path):
        return list(sources_under(path))
    if os.path.lexists(path):
        return [Match.of(path)]
    drive, rest = os.path.splitdrive(pattern)
    start = drive + os.sep if rest.startswith("/") else root
    return _glob(start, rest.split("/")) or find_module(pattern, root)


def sources_under(folder: str) -> Iterator[Match]:
    return _expand(Match.of(folder), ("**", "*"))


def find_module(name: str, root: str) -> list[Match]:
    """The files of a module or package. The project's own copy comes before an installed one."""
    parts = name.split(".")
    if not all(part.replace("*", "_").replace("?", "_").isidentifier() for part in parts):
        return []
    for folder in _import_roots(parts[0], root):
        if found := _glob(folder, parts) + _glob(folder, [*parts[:-1], parts[-1] + ".py"]):
            return found
    return []


def _import_roots(package: str, root: str) -> Iterator[str]:
    yield root
    yield from (os.path.join(root, name) for name in SOURCE_FOLDERS)
    # Asking the finders imports nothing, and also finds editable installs that are on no path.
    for finder in sys.meta_path:
        is_pytest_hook = type(finder).__module__.startswith("_pytest")
        if is_pytest_hook or not hasattr(finder, "find_spec") or not (spec := finder.find_spec(package, None)):
            continue
        places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
        yield from (os.path.dirname(os.path.abspath(place)) for place in places)


def _glob(start: str, parts: Sequence[str]) -> list[Match]:
    parts = [part for part in parts if part not in ("", ".")]
    found: list[Match] = []
    for match in _expand(Match.of(start), parts, folders_too=True):
        found.extend(_expand(match, ("**", "*")) if os.path.isdir(match.path) else [match])
    return found


def _expand(start: Match, parts: Sequence[str], folders_too: bool = False) -> Iterator[Match]:
    pending = [(start, 0)]
    seen = set()
    while pending:
        folder, index = pending.pop()
        if (folder.real, index) in seen:  # a link loop, or two ways to one folder
            continue
        seen.add((folder.real, index))
        if index == len(parts):
            yield folder
            continue
        part, is_last = parts[index], index == len(parts) - 1
        if not any(character in part for character in "*?["):
            path = os.path.normpath(os.path.join(folder.path, part))
            if os.path.isdir(path):
                pending.append((Match.of(path), index + 1))
            elif is_last and part.endswith(SUFFIXES) and os.path.lexists(path):
                yield Match.of(path)
            continue
        try:
            entries = _list(folder.path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            yield folder
            continue
        if part == "**":
            pending.append((folder, index + 1))
        for entry, is_folder in entries:
            if entry.name.startswith(".") and not part.startswith("."):
                continue
            if part not in ("*", "**") and not fnmatch(entry.name, part):
                continue
            if not is_folder:
                if is_last and part != "**" and entry.name.endswith(SUFFIXES):
                    yield _child(folder, entry)
            elif (folders_too or part == "**" or not is_last) and _may_hold_source(entry):
                pending.append((_child(folder, entry), index if part == "**" else index + 1))


def _list(folder: str) -> list[tuple[os.DirEntry[str], bool]]:
    """Links come first, so they are walked last and a file goes by its own name where it can."""
    with os.scandir(folder) as entries:
        ordered = sorted(entries, key=lambda entry: (entry.is_symlink(), entry.name), reverse=True)
    return [(entry, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()) for entry in ordered]


def _child(folder: Match, entry: os.DirEntry[str]) -> Match:
    # A Windows junction is no symbolic link, and can make a loop all the same.
    if entry.is_symlink() or (os.name == "nt" and entry.is_dir()):
        return Match.of(entry.path)
    return Match(entry.path, folder.real.rstrip(os.sep) + os.sep + entry.name)


def _may_hold_source(folder: os.DirEntry[str]) -> bool:
    return folder.name not in _NEVER_SOURCE and not os.path.exists(folder.path + os.sep + "pyvenv.cfg")
