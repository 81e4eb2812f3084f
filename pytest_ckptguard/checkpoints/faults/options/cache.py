"""Gets the siblings of a checkpoint from the cache, or else from a process that runs transformers.

That process is started on the first miss, and serves the later ones. So a test's own process never imports
transformers, and nothing that it has patched or optimized away reaches the reference.
"""

import atexit
import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from pytest_ckptguard.checkpoints.model.outputs import Inputs
from pytest_ckptguard.checkpoints.model.siblings import Siblings
from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.tensor import Shape
from pytest_ckptguard.support.processes import describe_exit

FOLDER = ".ckptguard_cache"
FOLDER_VARIABLE = "CKPTGUARD_CACHE_DIR"
_LIBRARIES = ("transformers", "torch")
_UNUSED_SECONDS = 30 * 24 * 3600
_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {0}; {0}.serve()"
# Threads only slow a tiny model down, and transformers checks some configs with asserts.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "PYTHONOPTIMIZE": ""}
_HOW_TO_INSTALL = "Install it with: pip install 'pytest-ckptguard[transformers]'"


def require_transformers() -> None:
    """Raise CkptguardError unless the libraries of the reference are installed. Neither is imported."""
    for name in _LIBRARIES:
        try:
            is_absent = sys.modules.get(name) is None and importlib.util.find_spec(name) is None
        except ImportError:
            is_absent = True
        if is_absent:
            raise CkptguardError(
                f"the group `options` needs transformers as its reference, and {name} is not installed. "
                + _HOW_TO_INSTALL
            )


def siblings_of(config: Config, shapes: Mapping[str, Shape], inputs: Inputs, root: Path | None) -> Siblings:
    """Return the siblings of the checkpoint with this config and these tensors. ``root`` is the project's folder."""
    from filelock import FileLock

    request = json.dumps([config, shapes, inputs])
    key = hashlib.sha256(_versions() + request.encode()).hexdigest()[:32]
    file = _folder(os.environ.get(FOLDER_VARIABLE) or (root and root / FOLDER)) / f"{key}.npz"
    try:
        with FileLock(file.with_suffix(".lock")):
            with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                os.utime(file)
                return Siblings.read(file)
            _remove_unused(file.parent)
            _reference().compute(request, file)
            return Siblings.read(file)
    except OSError as error:
        raise CkptguardError(f"the cache {file.parent} cannot be used ({error}); set {FOLDER_VARIABLE}") from None


class _ReferenceProcess:
    """The process that runs ``server.serve``. It ends when its input is closed."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the process)
        command = [sys.executable, "-c", _START.format(f"{__package__}.server"), json.dumps(sys.path, default=str)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._log, env=os.environ | _ENVIRONMENT
        )
        atexit.register(self._close)

    def compute(self, request: str, file: Path) -> None:
        requests, answers = self._process.stdin, self._process.stdout
        with contextlib.suppress(OSError):
            if requests and answers:
                requests.write(f"[{json.dumps(str(file))}, {request}]\n".encode())
                requests.flush()
                if any(line.rstrip().endswith(file.name.encode()) for line in answers):
                    return
        _reference.cache_clear()
        ending = describe_exit(self._process.wait())
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        self._close()
        advice = f". {_HOW_TO_INSTALL}" if said.startswith(("ImportError", "ModuleNotFoundError")) else ""
        raise CkptguardError(f"the reference of the group `options`, which is transformers, {ending}: {said}{advice}")

    def _close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError), self._log, self._process:
            pass


_reference = cache(_ReferenceProcess)


@cache
def _versions() -> bytes:
    """Return all that decides the siblings, beside the checkpoint: the libraries' versions, and our own code."""
    checkpoints = Path(__file__).parents[2]
    sources = (
        path for folder in ("builders", "faults/options", "model") for path in (checkpoints / folder).glob("*.py")
    )
    found = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources)))
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.update(importlib.metadata.version(name).encode())
    return found.digest()


def _folder(wanted: str | Path | None) -> Path:
    """Make the cache's folder. If there is none that can be written, one that lasts for this process stands in."""
    if wanted:
        folder = Path(wanted).expanduser().absolute()
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True)
            (folder / ".gitignore").write_text("*\n", "utf-8")
        if os.path.isdir(folder) and os.access(folder, os.W_OK):
            return folder
    return _spare_folder()


@cache
def _spare_folder() -> Path:
    spare = tempfile.TemporaryDirectory(prefix="ckptguard-")
    atexit.register(spare.cleanup)
    return Path(spare.name)


def _remove_unused(folder: Path) -> None:
    for file in folder.glob(f"{'[0-9a-f]' * 32}.npz"):
        with contextlib.suppress(OSError):
            if file.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                file.unlink()
                file.with_suffix(".lock").unlink()
