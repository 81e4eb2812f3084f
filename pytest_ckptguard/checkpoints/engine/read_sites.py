"""Find the project's line that reads each tensor, config field and file, for the gaps that raise nothing.

One load of the valid checkpoint is traced. Before each of the project's lines runs, its operands are compared with the
checkpoint's names. So a read is seen at the line that asks for it, whether Python, C or Rust then does the reading:

    reader = safe_open(folder / "model.safetensors", "np")  # the site of model.safetensors
    for name in reader.keys():
        tensors[name] = reader.get_tensor(name)             # the site of every tensor...
    head = tensors["lm_head.weight"]                        # ...but this one, which has a line of its own
"""

import ast
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pytest_ckptguard.checkpoints.engine.operands import Operand, Use, operands_by_line, text_of
from pytest_ckptguard.checkpoints.faults.case import Case
from pytest_ckptguard.guard.project_code import ProjectCode

MAX_STEPS = 100_000  # lines and operands. Tracing then ends, so that it cannot take a load past its time limit
_ROOT = "."  # the checkpoint itself, among the names of its files


class _Mention(NamedTuple):
    """A line that names a tensor, a field or a file."""

    place: str
    function: str  # the place where its function begins
    is_in_body: bool  # the test's own
    use: Use


# For each name, its mentions in the order in which they first ran. A dict is an ordered set.
_Mentions = dict[str, dict[_Mention, None]]


class ReadSites:
    """The lines at which one loader reads one checkpoint."""

    def __init__(self, project: ProjectCode) -> None:
        self.project = project
        self.tensors: _Mentions = {}
        self.keys: _Mentions = {}
        self.attributes: _Mentions = {}  # a config's key, read as in `config.hidden_size`
        self.files: _Mentions = {}
        self.roles_at: dict[str, set[str]] = {}  # by place: the kinds of tensor that it names
        self.functions: dict[CodeType, str] = {}  # where each begins, in the order of their calls: the body first
        self.handovers: set[str] = set()  # the project's lines that hand the checkpoint to a library's loader
        self._file_sizes: dict[str, int] = {}
        self._tensor_count = 0

    def recording(self, path: Path, tensor_names: Iterable[str], config_keys: Iterable[str]) -> "_Recording":
        """Return a context manager for one call of the test's body on ``path``. Several recordings add up."""
        root = path if path.is_dir() else path.parent
        sizes = {file.relative_to(root).as_posix(): _size(file) for file in root.rglob("*")}
        tensors = set(tensor_names)
        keys = {spelling for key in config_keys for spelling in _spellings(key)}
        self._file_sizes |= sizes
        self._tensor_count = max(self._tensor_count, len(tensors))
        return _Recording(self, root, set(sizes), tensors, keys)

    def where(self, case: Case, site: str | None = None) -> str | None:
        """Return the line that read what ``case`` damages, else the loader's own, as path:line.

        ``site`` is the project's line at which the load died. It stands, unless it only calls a library's loader.
        """
        if site and site not in self.handovers:
            return site
        return self._tensor_site(case) or self._field_site(case) or self._file_site(case) or self._loader_site()

    def _tensor_site(self, case: Case) -> str | None:
        is_missing = case.group == "tensor-missing"
        name = case.tensor
        if is_missing and name is None:  # a whole layer
            name = next((name for name in self.tensors if name.startswith(f"{case.target}.")), None)
        if name is None:
            return None
        if name in self.tensors:
            # A line of its own beats a helper that reads them all. It is a test that lets a tensor be missing.
            return min(
                self.tensors[name],
                key=lambda found: (found.is_in_body, len(self.roles_at[found.place]), found.use.is_test != is_missing),
            ).place
        if 2 * len(self.tensors) > self._tensor_count:  # the loader asks for tensors by name, and never for this one
            return Counter(next(iter(found)).function for found in self.tensors.values()).most_common(1)[0][0]
        return None

    def _field_site(self, case: Case) -> str | None:
        if case.tensor is None and not case.group.startswith("tensor-") and case.role:
            for mentions in (self.keys, self.attributes):
                for key in _spellings(case.target):
                    if key in mentions:
                        return min(mentions[key], key=lambda found: (found.is_in_body, found.use.is_test)).place
        return None

    def _file_site(self, case: Case) -> str | None:
        file = PurePosixPath(self._damaged_file(case))
        # A library that is given a folder opens the files in it.
        folders = [str(folder) for folder in file.parents if folder.name]
        for name in (str(file), *folders, file.name, _ROOT):
            # The last of nested calls is the one that opens the file.
            mentions = list(reversed(self.files.get(name, {})))
            if name == _ROOT and len(self.functions) > 1:
                mentions = [found for found in mentions if not found.is_in_body]
            if mentions:
                return min(mentions, key=lambda found: (found.is_in_body, not found.use.opens)).place
        return None

    def _damaged_file(self, case: Case) -> str:
        for name in (case.target, case.part.partition("::")[0], *(case.refusal.names if case.refusal else ())):
            if name in self._file_sizes:
                return name
        if case.group.startswith("config") and "config.json" in self._file_sizes:
            return "config.json"
        if case.group == "index":
            return min((name for name in self._file_sizes if ".index." in name), default=_ROOT)
        if case.group.startswith("tensor-") or case.group == "header":
            return max(self._file_sizes, key=self._file_sizes.__getitem__, default=_ROOT)
        return _ROOT

    def _loader_site(self) -> str | None:
        """Prefer the first function outside the test's file, then one in it, and last the body."""
        if not self.functions:
            return None
        body, *others = self.functions
        outside = [code for code in others if code.co_filename != body.co_filename]
        return self.functions[(*outside, *others, body)[0]]


class _Recording:
    """Traces the project's lines in place of coverage.py or a debugger, and then gives their tracer back.

    It is a class and not a generator, because coverage.py must see as many returns as it has seen calls.
    """

    def __init__(self, sites: ReadSites, root: Path, files: set[str], tensors: set[str], keys: set[str]) -> None:
        self._sites = sites
        self._roots = {os.path.join(folder, "") for folder in (root, root.resolve())}
        self._files = files
        self._tensors = tensors
        self._keys = keys
        self._operands: dict[CodeType, dict[int, list[Operand]]] = {}
        self._steps_left = MAX_STEPS

    def __enter__(self) -> None:
        self._earlier = sys.gettrace(), threading.gettrace()
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def __exit__(self, *error: object) -> None:
        self._steps_left = 0
        threading.settrace(self._earlier[1])
        sys.settrace(self._earlier[0])

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        path = self._sites.project.path_of(code.co_filename)
        if path is None or code.co_name == "<module>":
            return None
        if code not in self._operands:
            self._operands[code] = operands_by_line(code)
            self._sites.functions[code] = f"{path}:{code.co_firstlineno}"
        if frame.f_back and frame.f_back.f_code in self._operands:
            self._note_arguments(frame, frame.f_back)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        if self._steps_left <= 0:
            sys.settrace(None)
        elif event == "line":
            operands = self._operands[frame.f_code].get(frame.f_lineno, [])
            self._steps_left -= 1 + len(operands)
            self._note(frame, operands)
        return self._on_line

    def _note_arguments(self, frame: FrameType, caller: FrameType) -> None:
        """A name that the caller computed, as in ``read(key_of(layer))``, shows only among the arguments."""
        operands = self._operands[caller.f_code].get(caller.f_lineno, [])
        is_test = any(use.is_test for _, use in operands)
        for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]:
            value = frame.f_locals.get(name)
            if type(value) is str and value in self._tensors:
                self._add_tensor(value, caller, Use(caller.f_lineno, is_test))

    def _note(self, frame: FrameType, operands: Iterable[Operand]) -> None:
        sites = self._sites
        files: dict[str, Use] = {}
        for node, use in operands:
            if isinstance(node, ast.Attribute) and node.attr in self._keys:
                self._add(sites.attributes, node.attr, frame, use._replace(line=node.lineno))
            text = text_of(node, frame) if use.line else None
            if text in self._tensors:
                self._add_tensor(text, frame, use)
            if text in self._keys:
                self._add(sites.keys, text, frame, use)
            if text:
                files.update(dict.fromkeys(self._files_named(text), use))
        if len(files) > 1:
            files.pop(_ROOT, None)  # as in `folder / "config.json"`, which reads no more than that file
        for name, use in files.items():
            self._add(sites.files, name, frame, use)

    def _files_named(self, text: str) -> Iterator[str]:
        if text in self._files:
            yield text
        for root in self._roots:
            if (text + os.sep).startswith(root):
                yield Path(text[len(root) :]).as_posix()

    def _add_tensor(self, name: str, frame: FrameType, use: Use) -> None:
        place = self._add(self._sites.tensors, name, frame, use)
        self._sites.roles_at.setdefault(place, set()).add(re.sub(r"\d+", "*", name))

    def _add(self, mentions: _Mentions, name: str, frame: FrameType, use: Use) -> str:
        functions = self._sites.functions
        place = f"{self._sites.project.path_of(frame.f_code.co_filename)}:{use.line}"
        is_in_body = frame.f_code is next(iter(functions))
        mentions.setdefault(name, {})[_Mention(place, functions[frame.f_code], is_in_body, use)] = None
        return place


def _spellings(key: str) -> tuple[str, str]:
    """A nested config is read one key at a time, and GGUF's metadata by the whole dotted key."""
    return key, key.rpartition(".")[2]


def _size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0
