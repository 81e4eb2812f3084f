"""Look at a project, and propose its boundary, its families and the place of its checkpoints."""

import ast
import glob
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from pytest_ckptguard.files import bytes_if_readable, display_path
from pytest_ckptguard.guard.paths import sources_under
from pytest_ckptguard.guard.source import Source, Unreadable, decode, read_bytes

_READING_CALL = re.compile(
    r"(torch|np|numpy|mx|torch\.jit|safetensors(\.\w+)?)\.load"
    r"|(.*\.)?_?(safe_open|load_file|load_state_dict|GGUFReader|(load|open|read)_(safetensors|tensor|gguf|checkpoint))"
)
_READING_FUNCTION = re.compile(
    r"_?(from_(pretrained|checkpoint)"
    r"|(load|read|iter)_(\w+_)?(weights?|checkpoint|ckpt|state_dict|safetensors|gguf|tensors?))"
)
_HINT = re.compile(rb"load|safe_open|GGUFReader|from_pretrained|from_checkpoint|read|iter_|open_")
_FILE_NAME = re.compile(rb"""\.(safetensors|gguf|npz|ckpt)["']""")
_TESTS = re.compile(r"(.*/)?(tests?|testing)/.*|(.*/)?(test_[^/]*|[^/]*_test\.py|conftest\.py|setup\.py)")
_ASIDE = re.compile(r"(docs?|examples?|benchmarks?|scripts|tools|build|dist)/.*|(.*/)?(third_party|_?vendor(ed)?)/.*")
_CHECKPOINT_SUFFIXES = (".safetensors", ".gguf", ".npz", ".pt", ".pth", ".ckpt", ".bin")
_MIN_FOR_A_GLOB = 3


class Proposal(NamedTuple):
    """The settings that ``init`` proposes."""

    boundary: list[str]
    families: str | None
    checkpoints: str


def survey(root: Path, tests: str) -> Proposal:
    sources = [display_path(match.path, root) for match in sources_under(str(root))]
    sources = sorted(name for name in sources if not _TESTS.fullmatch(name))
    main = [name for name in sources if not _ASIDE.fullmatch(name)]
    readers = [name for name in main if _reads_checkpoints(root / name)]
    readers = readers or [name for name in sources if _reads_checkpoints(root / name)]
    boundary, families = [], None
    while group := _largest_group(readers, sources):
        pattern, members = group
        boundary.append(pattern)
        readers = [name for name in readers if name not in members]
        if families is None and _names_families(pattern):
            families = pattern
    boundary += readers
    return Proposal(sorted(boundary), families, _checkpoints(root, tests, families))


def ignored_suffixes(root: Path) -> list[str]:
    """List the kinds of checkpoint that .gitignore would keep out of a commit, unnoticed until CI runs."""
    lines = bytes_if_readable(root / ".gitignore").decode("utf-8-sig", "replace").splitlines()
    try:
        ignored = GitIgnoreSpec.from_lines(lines)
    except ValueError:  # git passes over a line that pathspec refuses
        return []
    return [f"*{suffix}" for suffix in _CHECKPOINT_SUFFIXES if ignored.match_file(f"tests/model{suffix}")]


def _reads_checkpoints(path: Path) -> bool:
    try:
        data = read_bytes(str(path))
        if not _HINT.search(data):
            return False
        tree = Source(decode(data)).tree
    except Unreadable:
        return False
    nodes = list(ast.walk(tree))
    functions = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    return (
        any(map(_READING_FUNCTION.fullmatch, functions))
        or any(isinstance(node, ast.Call) and _READING_CALL.fullmatch(ast.unparse(node.func)) for node in nodes)
        or (("load" in functions or "read" in functions) and _FILE_NAME.search(data) is not None)
    )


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
        and len(members) >= (2 if _names_families(pattern) else _MIN_FOR_A_GLOB)
    ]
    return max(groups, key=lambda group: len(group[1]), default=None)


def _names_families(pattern: str) -> bool:
    parent = pattern.partition("*")[0].rstrip("/").rpartition("/")[2]
    return bool(re.search(r"famil|model|arch|zoo", parent)) or "/*/" in pattern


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
