"""Find the project's line that reads each tensor, config field and file, for the gaps that raise nothing.

One load of the valid checkpoint is traced. Before each of the project's lines runs, its operands are compared with the
checkpoint's names. So a read is seen at the line that asks for it, whether Python, C or Rust then does the reading:

    reader = safe_open(folder / "model.safetensors", "np")  # the site of model.safetensors
    for name in reader.keys():
        tensors[name] = reader.get_tensor(name)             # the site of every tensor...
    head = tensors["lm_head.weight"]                        # ...but this one, which has a line of its own

Where the project only hands the checkpoint to an installed library that loads it, the library's lines are the sites.
"""

import ast
import os
import re
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pytest_ckptguard.checkpoints.engine.libraries import holds_path, library_of
from pytest_ckptguard.checkpoints.engine.operands import Operand, Use, operands_by_line, text_of
from pytest_ckptguard.checkpoints.faults.case import Case
from pytest_ckptguard.guard.paths import VENDOR_MANIFEST
from pytest_ckptguard.guard.project_code import ProjectCode

MAX_STEPS = 100_000  # lines and operands. Tracing then ends, so that it cannot take a load past its time limit
_ROOT = "."  # the checkpoint itself, among the names of its files
_NO_SITES = {"<module>", "__setattr__", "__getattr__", "__getattribute__"}  # the methods among them see every key alike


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
        self.own = _Reads(has_body=not project.has_generated_test)
        self.library = _Reads(has_body=False)
        self.handovers: set[str] = set()  # the project's lines that hand the checkpoint to a library

    def recording(self, path: Path, tensor_names: Iterable[str], config_keys: Iterable[str]) -> "_Recording":
        """Return a context manager for one call of the test's body on ``path``. Several recordings add up."""
        root = path if path.is_dir() else path.parent
        sizes = {file.relative_to(root).as_posix(): _size(file) for file in root.rglob("*")}
        tensors = set(tensor_names)
        keys = {spelling for key in config_keys for spelling in _spellings(key)}
        for reads in (self.own, self.library):
            reads.file_sizes |= sizes
            reads.tensor_count = max(reads.tensor_count, len(tensors))
        return _Recording(self, root, set(sizes), tensors, keys)

    def where(self, case: Case, site: str | None = None) -> str | None:
        """Return the line that read what ``case`` damages, else the loader's own, as path:line.

        ``site`` is the project's line at which the load died. It stands, unless it only calls a library's loader.
        """
        # A library that is asked only for a config or a tokenizer does not take the loader's place.
        is_wrapper = self.library.functions and (self.library.has_weights or not self.own.has_weights)
        if site and not (is_wrapper and site in self.handovers):
            return site
        return (self.library if is_wrapper else self.own).where(case)


class _Reads:
    """What the lines of the project, or of the libraries that it hands the checkpoint to, have named."""

    def __init__(self, has_body: bool) -> None:
        self.has_body = has_body  # the first function is a test, and not the loader
        self.tensors: _Mentions = {}
        self.keys: _Mentions = {}
        self.attributes: _Mentions = {}  # a config's key, read as in `config.hidden_size`
        self.files: _Mentions = {}
        self.roles_at: dict[str, set[str]] = {}  # by place: the kinds of tensor that it names
        self.functions: dict[CodeType, str] = {}  # where each begins, in the order of their calls: the body first
        self.file_sizes: dict[str, int] = {}
        self.tensor_count = 0

    @property
    def has_weights(self) -> bool:
        """Whether some line names a tensor, or the file of the weights."""
        return bool(self.tensors) or self._largest_file() in self.files

    def where(self, case: Case) -> str | None:
        return self._tensor_site(case) or self._field_site(case) or self._file_site(case) or self._loader_site()

    def add(self, mentions: _Mentions, name: str, code: CodeType, use: Use) -> None:
        function = self.functions[code]
        place = f"{function.rpartition(':')[0]}:{use.line}"
        is_in_body = self.has_body and code is next(iter(self.functions))
        mentions.setdefault(name, {})[_Mention(place, function, is_in_body, use)] = None
        if mentions is self.tensors:
            self.roles_at.setdefault(place, set()).add(re.sub(r"\d+", "*", name))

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
        if 2 * len(self.tensors) > self.tensor_count:  # the loader asks for tensors by name, and never for this one
            return Counter(next(iter(found)).function for found in self.tensors.values()).most_common(1)[0][0]
        return None

    def _field_site(self, case: Case) -> str | None:
        if case.tensor is None and not case.group.startswith("tensor-"):
            for mentions in (self.keys, self.attributes):
                for key in (*_spellings(case.target), case.role or ""):  # an option's target is its value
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
            if name in self.file_sizes:
                return name
        if case.group.startswith("config") and "config.json" in self.file_sizes:
            return "config.json"
        if case.group == "index":
            return min((name for name in self.file_sizes if ".index." in name), default=_ROOT)
        if case.group.startswith("tensor-") or case.group == "header":
            return self._largest_file()
        return _ROOT

    def _largest_file(self) -> str:
        return max(self.file_sizes, key=self.file_sizes.__getitem__, default=_ROOT)

    def _loader_site(self) -> str | None:
        """Prefer the first function outside the test's file, then one in it, and last the body."""
        if not self.functions:
            return None
        body, *others = self.functions
        if not self.has_body:
            return self.functions[body]
        outside = [code for code in others if code.co_filename != body.co_filename]
        return self.functions[(*outside, *others, body)[0]]


class _Recording:
    """Traces the project's lines in place of coverage.py or a debugger, and then gives their tracer back.

    It is a class and not a generator, because coverage.py must see as many returns as it has seen calls.
    """

    def __init__(self, sites: ReadSites, root: Path, files: set[str], tensors: set[str], keys: set[str]) -> None:
        self._sites = sites
        self._root = root
        self._roots = {os.path.join(folder, "") for folder in (root, root.resolve())}
        self._files = files
        self._tensors = tensors
        self._keys = keys
        self._operands: dict[CodeType, dict[int, list[Operand]]] = {}
        self._reads: dict[CodeType, _Reads] = {}
        self._libraries: set[str] = set()  # those that were handed the checkpoint
        self._steps_left = {sites.own: MAX_STEPS, sites.library: MAX_STEPS}

    def __enter__(self) -> None:
        self._earlier = sys.gettrace(), threading.gettrace()
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def __exit__(self, *error: object) -> None:
        self._steps_left = dict.fromkeys(self._steps_left, 0)
        threading.settrace(self._earlier[1])
        sys.settrace(self._earlier[0])

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code, project = frame.f_code, self._sites.project
        if code not in self._reads:
            path = project.path_of(code.co_filename)
            if (
                code.co_name in _NO_SITES
                or _is_vendored(code.co_filename)
                or not (path or self._is_in_loading_library(frame))
            ):
                return None
            reads = self._sites.own if path else self._sites.library
            reads.functions[code] = f"{path or project.shown(code.co_filename)}:{code.co_firstlineno}"
            self._operands[code] = operands_by_line(code)
            self._reads[code] = reads  # last, since another thread may run the same function
        if frame.f_back and frame.f_back.f_code in self._reads:
            self._note_arguments(frame, frame.f_back)
        return self._on_line

    def _is_in_loading_library(self, frame: FrameType) -> bool:
        library = library_of(frame.f_code.co_filename)
        if library is None or self._steps_left[self._sites.library] <= 0:
            return False
        if library not in self._libraries and holds_path(frame, self._root):
            self._libraries.add(library)
            callers = ((caller.f_code.co_filename, line) for caller, line in traceback.walk_stack(frame))
            self._sites.handovers.add(self._sites.project.site(callers) or "")
        return library in self._libraries

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        reads = self._reads[frame.f_code]
        if self._steps_left[self._sites.own] <= 0:
            sys.settrace(None)
        elif self._steps_left[reads] <= 0:
            frame.f_trace_lines = False
        elif event == "line":
            operands = self._operands[frame.f_code].get(frame.f_lineno, [])
            self._steps_left[reads] -= 1 + len(operands)
            self._note(frame, operands)
        return self._on_line

    def _note_arguments(self, frame: FrameType, caller: FrameType) -> None:
        """A name that the caller computed, as in ``read(key_of(layer))``, shows only among the arguments."""
        reads, operands = self._reads[caller.f_code], self._operands[caller.f_code].get(caller.f_lineno, [])
        is_test = any(use.is_test for _, use in operands)
        for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]:
            value = frame.f_locals.get(name)
            if type(value) is str and value in self._tensors:
                reads.add(reads.tensors, value, caller.f_code, Use(caller.f_lineno, is_test))

    def _note(self, frame: FrameType, operands: Iterable[Operand]) -> None:
        code = frame.f_code
        reads = self._reads[code]
        files: dict[str, Use] = {}
        for node, use in operands:
            if isinstance(node, ast.Attribute) and node.attr in self._keys:
                reads.add(reads.attributes, node.attr, code, use._replace(line=node.lineno))
            text = text_of(node, frame) if use.line else None
            if text in self._tensors:
                reads.add(reads.tensors, text, code, use)
            if text in self._keys:
                reads.add(reads.keys, text, code, use)
            if text:
                files.update(dict.fromkeys(self._files_named(text), use))
        if len(files) > 1:
            files.pop(_ROOT, None)  # as in `folder / "config.json"`, which reads no more than that file
        for name, use in files.items():
            reads.add(reads.files, name, code, use)

    def _files_named(self, text: str) -> Iterator[str]:
        if text in self._files:
            yield text
        for root in self._roots:
            if (text + os.sep).startswith(root):
                yield Path(text[len(root) :]).as_posix()


@cache
def _is_vendored(file: str) -> bool:
    """Tell whether a file belongs to a copy of the validator, in which nobody makes a fix."""
    return os.path.isfile(os.path.join(os.path.dirname(file), VENDOR_MANIFEST))


def _spellings(key: str) -> tuple[str, str]:
    """A nested config is read one key at a time, and GGUF's metadata by the whole dotted key."""
    return key, key.rpartition(".")[2]


def _size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0
