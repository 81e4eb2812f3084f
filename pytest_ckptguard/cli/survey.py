"""Look at a project, and propose its boundary, its families and the place of its checkpoints."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from pytest_ckptguard.cli.loader_search import find_loaders, is_test
from pytest_ckptguard.guard.paths import sources_under
from pytest_ckptguard.support.files import bytes_if_readable, display_path

_CHECKPOINT_SUFFIXES = (".safetensors", ".gguf", ".npz", ".pt", ".pth", ".ckpt", ".bin")
_MIN_FOR_A_GLOB = 3


class Proposal(NamedTuple):
    """The settings that ``init`` proposes."""

    boundary: list[str]
    families: str | None
    checkpoints: str


def survey(root: Path, tests: str) -> Proposal:
    sources = [display_path(match.path, root) for match in sources_under(str(root))]
    sources = sorted(name for name in sources if not is_test(name))
    functions = find_loaders(root, sources)
    readers = list(functions)
    boundary: list[str] = []
    families = None
    while group := _largest_group(readers, sources):
        pattern, members = group
        boundary += _entries(pattern, {name: functions[name] for name in members})
        readers = [name for name in readers if name not in members]
        if families is None and _names_families(pattern, len(members), sources):
            families = pattern
    boundary += (f"{name}::{function}" for name in readers for function in functions[name])
    return Proposal(sorted(boundary), families, _checkpoints(root, tests, families))


def ignored_suffixes(root: Path) -> list[str]:
    """List the kinds of checkpoint that .gitignore would keep out of a commit, unnoticed until CI runs."""
    lines = bytes_if_readable(root / ".gitignore").decode("utf-8-sig", "replace").splitlines()
    try:
        ignored = GitIgnoreSpec.from_lines(lines)
    except ValueError:  # git passes over a line that pathspec refuses
        return []
    return [f"*{suffix}" for suffix in _CHECKPOINT_SUFFIXES if ignored.match_file(f"tests/model{suffix}")]


def _entries(pattern: str, functions: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Name a function by the glob where several of its files have it, so that the next family's is taken in too."""
    alike = defaultdict(list)  # each family may have its own name for the class
    for file, names in functions.items():
        for name in names:
            alike[re.sub(r".*\.", "*.", name)].append((file, name))
    for selector, found in alike.items():
        files, spellings = map(set, zip(*found, strict=True))
        yield f"{pattern if len(files) > 1 else min(files)}::{selector if len(spellings) > 1 else min(spellings)}"


def _groups(names: list[str]) -> dict[str, set[str]]:
    """The files by each pattern that has a ``*`` in place of one part of their path."""
    groups = defaultdict(set)
    for name in names:
        parts = [glob.escape(part) for part in name.split("/")]
        for index in range(len(parts)):
            star = "*.py" if index == len(parts) - 1 else "*"
            groups["/".join([*parts[:index], star, *parts[index + 1 :]])].add(name)
    return groups


def _largest_group(readers: list[str], sources: list[str]) -> tuple[str, set[str]] | None:
    """A glob also takes in the next family that is added. Most of what it matches must be readers."""
    matched = _groups(sources)
    groups = [
        (pattern, members)
        for pattern, members in sorted(_groups(readers).items())
        if not pattern.startswith("*")
        and len(members) * 2 > len(matched[pattern])
        and len(members) >= (2 if _names_families(pattern, len(members), sources) else _MIN_FOR_A_GLOB)
    ]
    return max(groups, key=lambda group: len(group[1]), default=None)


def _names_families(pattern: str, count: int, sources: list[str]) -> bool:
    """Whether the star stands in a folder of models, or for folders of which most have this file."""
    before, _, after = pattern.partition("*")
    if re.search(r"famil|model|arch|zoo", before.rstrip("/").rpartition("/")[2]):
        return True
    below = [name.removeprefix(before) for name in sources if name.startswith(before)]
    folders = {name.partition("/")[0] for name in below if "/" in name}
    return after.startswith("/") and count * 2 > len(folders)


def _checkpoints(root: Path, tests: str, families: str | None) -> str:
    """Where the project already keeps checkpoints for its tests, else where they would go."""
    found = sorted(
        path
        for suffix in _CHECKPOINT_SUFFIXES
        for path in (root / tests).rglob("*" + suffix)
        if re.search(r"checkpoint|ckpt|model", display_path(path, root / tests))
    )
    if families:
        before = families.partition("*")[0]
        for path in found:
            if any(os.path.exists(root / before / (path.parent.name + suffix)) for suffix in ("", ".py")):
                return display_path(path.parent.parent / "{family}", root)
        return f"{tests}/checkpoints/{{family}}"
    if len({path.parent for path in found}) == 1 and (found[0].parent / "config.json").exists():
        return display_path(found[0].parent, root)
    return display_path(found[0], root) if len(found) == 1 else f"{tests}/checkpoint"
