"""Finds the parts of a checkpoint for a loader, as the engine does, and runs their cases in this process."""

import contextlib
import json
import tempfile
from pathlib import Path

import numpy as np

from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.parts.discovery import discover
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.errors import CannotBuild
from pytest_ckptguard.formats.content import read_all
from pytest_ckptguard.formats.safetensors import Safetensors, encode_safetensors
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.support.patterns import matches

GROUPS = ("tensor-shape", "tensor-missing", "config", "file", "header", "training-state")


class PartRun:
    """The parts that ``loader`` uses. It returns arrays and plain values in dicts and lists, or nothing."""

    def __init__(self, checkpoint, loader, globs=()):
        self._scratch = Path(tempfile.mkdtemp(dir=checkpoint.parent))
        self._loader = loader
        self.workspace = CaseWorkspace.of(checkpoint, self._scratch, 1024)
        self.control = _comparable(loader(checkpoint))
        self.tried = []
        self.found = discover(self.workspace, self._try_load, globs)
        self.parts = {part.name: part for part in self.found.parts}
        self.reasons = self.found.reasons

    def structure(self, name):
        return self.workspace.with_layout(self.parts[name].layout).structure

    def cases(self, pattern="*"):
        plans = (plan(self.workspace, group, parts=self.found.parts) for group in GROUPS)
        cases = [case for planned in plans for case in planned.cases if matches(pattern, case.id)]
        # One wrong shape for each tensor keeps the tests quick, and the others do not depend on the part.
        return [case for case in cases if case.group != "tensor-shape" or case.fault == "grow-first"]

    def gaps(self, pattern="*"):
        """The ids of the malformed cases that the loader would be accused of taking."""
        cases = self.cases(pattern)
        assert cases, f"no case matches {pattern}"
        gaps = set()
        for case in cases:
            with contextlib.suppress(CannotBuild):
                loaded, is_same = self.load(case.write)
                if loaded and (is_same is False or not case.expected.needs_evidence):
                    gaps.add(case.id)
        return gaps

    def load(self, write):
        """Whether it loads, and whether the result is the control's."""
        with self.workspace.case_folder(self._scratch) as folder:
            path = write(folder)
            try:
                result = _comparable(self._loader(path))
            except Exception:
                return False, None
        return True, None if self.control is None else result == self.control

    def _try_load(self, name, write):
        self.tried.append(name)
        return self.load(write)


def _comparable(result):
    if isinstance(result, dict):
        return {key: _comparable(value) for key, value in result.items()}
    if isinstance(result, list | tuple):
        return [_comparable(value) for value in result]
    return (tuple(result.shape), repr(result.tolist())) if hasattr(result, "tolist") else result


def arrays(seed=0, **shapes):
    """Random arrays; a double underscore in a keyword stands for a dot."""
    random = np.random.default_rng(seed)
    return {name.replace("__", "."): random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def write_files(folder, files):
    """Write bytes and text as they are, a mapping of arrays as safetensors, and all else as JSON."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            content = read_all(encode_safetensors({key: Tensor.of(value) for key, value in content.items()}, None))
        elif not isinstance(content, bytes | str):
            content = json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def read_weights(file):
    return {name: tensor.array() for name, tensor in Safetensors(file).tensors.items()}


def read_json(file):
    return json.loads(file.read_bytes())
