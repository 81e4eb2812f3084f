"""Tell what part an installed library has in a load: whether it is the real loader, and which errors are its refusals.

A test often wraps a library, as in ``return AutoModel.from_pretrained(checkpoint)``. The line to change is then the
library's. A library counts as the loader if it is handed a path in the checkpoint and knows models.
"""

import dis
import os
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePath
from types import FrameType, ModuleType, TracebackType
from typing import cast

from pytest_ckptguard.guard.paths import installed_name
from pytest_ckptguard.guard.project_code import ProjectCode

# These read containers or compute with arrays. They know no model, so a check that is missing belongs to their caller.
_KNOW_NO_MODEL = {
    *("numpy", "torch", "jax", "mlx", "tensorflow", "paddle", "scipy", "safetensors", "gguf", "onnx", "h5py", "zarr"),
    *("joblib", "msgpack", "yaml", "fsspec", "etils", "huggingface_hub", "_pytest", "pytest_ckptguard"),
}
# Python raises these for a slip in any code, so counting one as a refusal would pass accidents off as checks.
_SLIPS = (LookupError, AttributeError, TypeError, ArithmeticError, NameError, ImportError, RecursionError)
_RAISE = dis.opmap["RAISE_VARARGS"]


@cache
def library_of(file: str) -> str | None:
    """Return the installed package that has this file, unless it is one that knows no model."""
    name = installed_name(file)
    return None if name in _KNOW_NO_MODEL else name


def holds_path(frame: FrameType, folder: Path) -> bool:
    """Tell whether one of the frame's variables, such as an argument, is ``folder`` or a path in it."""
    paths = (
        value for value in list(frame.f_locals.values()) if type(value) is str or issubclass(type(value), PurePath)
    )
    return any((str(path) + os.sep).startswith(os.path.join(folder, "")) for path in paths)


def library_line(steps: Sequence[TracebackType], folder: Path, project: ProjectCode) -> str | None:
    """Return a traceback's innermost line in a library that was handed the checkpoint, which is in ``folder``.

    Return None if a line of the project comes after it.
    """
    loaders, line = set(), None
    for step in steps:
        file = step.tb_frame.f_code.co_filename
        library = library_of(file)
        if project.path_of(file):
            line = None
        elif library and (library in loaders or holds_path(step.tb_frame, folder)):
            loaders.add(library)
            line = f"{project.shown(file)}:{step.tb_lineno}"
    return line


def refusal_class(error: BaseException, last_step: TracebackType) -> str | None:
    """Return the name under which the setting ``errors`` could list this error, if it is a deliberate refusal."""
    kind = type(error)
    if kind is Exception or not isinstance(error, Exception):
        return None
    is_own_class = kind.__module__.partition(".")[0] not in sys.stdlib_module_names
    is_raised = last_step.tb_frame.f_code.co_code[last_step.tb_lasti] == _RAISE  # by a statement, and not by chance
    is_meant = (is_own_class and is_raised) if isinstance(error, _SLIPS) else (is_own_class or is_raised)
    return _importable_name(cast(type, kind)) if is_meant else None


@cache
def _importable_name(kind: type) -> str | None:
    """Prefer a short, public name. A class that is written in Rust or C may name a module that cannot be imported."""
    if kind.__module__ == "builtins" and getattr(sys.modules["builtins"], kind.__name__, None) is kind:
        return str(kind.__name__)
    # Reading a module's dict runs none of its code, as getattr would in a lazy one.
    homes = [
        name
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType)
        and object.__getattribute__(module, "__dict__").get(kind.__name__) is kind
    ]
    homes.sort(key=lambda name: (not kind.__module__.startswith(name), "._" in f".{name}", len(name), name))
    return f"{homes[0]}.{kind.__name__}" if homes else None
