"""Find the loader of ``ckptguard run``, and call it in a worker.

Only the workers import it, since that may crash, and takes seconds for a large library. So the command writes its test
from a look at the source. The first worker to import the loader answers with what it has found. If that is an error,
or a loader for which the test is wrong, the worker waits, and the command ends the run before it has tried a case.
"""

import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.guard.paths import SOURCE_FOLDERS, installed_name
from pytest_ckptguard.settings.parse import closest
from pytest_ckptguard.support.files import bytes_if_readable

TOKEN_IDS = "token_ids"
_ANSWER = "loader.json"
_IMPORTING = "importing-"  # and the process id
_CANNOT_IMPORT = "--loader: cannot import"
_POLL = 0.05


class ImportFailed(SettingsError):
    """The loader's module cannot be imported, perhaps only because another worker has imported it."""


class Loader(NamedTuple):
    """A Python function that loads a checkpoint."""

    module: str
    function: str  # may be dotted, as in Model.from_pretrained
    folders: list[str]  # to put on sys.path
    file: str | None = None  # where the function is written
    takes_token_ids: bool = False
    is_async: bool = False
    takes_str: bool = False

    def has_same_test(self, other: "Loader") -> bool:
        """Tell whether the test and the settings that were written for one loader suit the other."""
        packages = {installed_name(loader.file or "") for loader in (self, other)}
        return len(packages) == 1 and self.takes_token_ids == other.takes_token_ids


def guess_loader(text: str) -> Loader:
    """Describe the loader ``MODULE:FUNCTION`` as well as can be done without importing it."""
    module, _, function = text.replace("::", ":").rpartition(":")
    here = Path.cwd()
    if module.endswith(".py"):
        if not os.path.isfile(module):
            raise SettingsError(f"--loader: {module}: no such file")
        file = Path(os.path.abspath(module))
        top = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
        module, folders = ".".join(file.relative_to(top).with_suffix("").parts), [top, here]
    else:
        package = module.partition(".")[0]
        sources = (here / name for name in SOURCE_FOLDERS)
        folders = [here, *(top for top in sources if (top / package).is_dir() or (top / f"{package}.py").is_file())]
    if not all(name.isidentifier() for name in f"{module}.{function}".split(".")):
        raise SettingsError(f"--loader must be MODULE:FUNCTION, such as zoo.models:load, not {text!r}")

    places = (Path(folder, *module.split(".")) for folder in [*map(str, folders), *sys.path])
    files = (file for place in places for file in (f"{place}{os.sep}__init__.py", f"{place}.py"))
    source = next(filter(os.path.isfile, files), None)
    definition = rf"\bdef\s+{function.rpartition('.')[2]}\s*\([^)]*\b{TOKEN_IDS}\b"
    takes_token_ids = bool(source and re.search(definition.encode(), bytes_if_readable(source)))
    return Loader(module, function, list(map(str, folders)), source, takes_token_ids)


def await_answer(guess: Loader, folder: Path, pytest: "subprocess.Popen[Any]") -> Loader:
    """Return the loader as a worker has found it. Raise ``SettingsError`` if it or an error class cannot be used."""
    while True:
        is_over = pytest.poll() is not None
        importers = [int(file.name.removeprefix(_IMPORTING)) for file in folder.glob(f"{_IMPORTING}*")]
        has_died = not all(map(psutil.pid_exists, importers))
        with suppress(FileNotFoundError, ValueError):  # it is not written yet
            found = json.loads((folder / _ANSWER).read_bytes())
            if isinstance(found, str):
                raise (ImportFailed if found.startswith(_CANNOT_IMPORT) else SettingsError)(found)
            return Loader(*found)
        if has_died:
            raise ImportFailed(f"--loader: Python crashed, exited or hung while it imported {guess.module}")
        if is_over:
            return guess
        time.sleep(_POLL)


class ImportedLoader:
    """The loader in the generated test. It is imported when it is first needed, which is in a worker."""

    def __init__(self, fields: Sequence[Any], errors: Sequence[str], folder: str) -> None:
        self._guess = Loader(*fields)
        self._errors = errors
        self._folder = Path(folder)
        _prepare_imports(self._guess.folders)

    def answer(self) -> None:
        """Tell the command what the loader is, unless another worker has."""
        if (self._folder / _ANSWER).exists():
            return
        (self._folder / f"{_IMPORTING}{os.getpid()}").touch()
        found: Loader | str
        try:
            found = self._imported[1]
            for name in self._errors:
                _require_exception(name)
        except SettingsError as error:
            found = str(error)
        with suppress(FileExistsError):
            with open(self._folder / _ANSWER, "x", encoding="utf-8") as file:
                json.dump(found, file)
            while isinstance(found, str) or not found.has_same_test(self._guess):
                time.sleep(_POLL)

    def __call__(self, checkpoint: Path, **token_ids: list[int]) -> object:
        function, loader = self._imported
        return function(str(checkpoint) if loader.takes_str else checkpoint, **token_ids)

    @cached_property
    def _imported(self) -> tuple[Any, Loader]:
        function = _import(self._guess)
        return function, _describe(function, self._guess)


def _prepare_imports(folders: Sequence[str]) -> None:
    """Put ``folders`` on the path, and write no bytecode for the project's modules.

    Installed packages keep their cache, since compiling one such as torch for ``-O`` takes longer than most runs.
    """
    sys.path[:0] = folders
    write = SourceFileLoader.set_data

    def set_data(loader: SourceFileLoader, path: str, *arguments: Any, **options: Any) -> None:
        if installed_name(path) or not any(Path(path).is_relative_to(folder) for folder in folders):
            write(loader, path, *arguments, **options)

    setattr(SourceFileLoader, "set_data", set_data)  # noqa: B010


def _import(loader: Loader) -> Any:
    try:
        found: Any = import_module(loader.module)
    except BaseException as error:
        cause = str(error).strip().partition("\n")[0]
        raise SettingsError(f"{_CANNOT_IMPORT} {loader.module}: {type(error).__name__}: {cause}") from None
    for name in loader.function.split("."):
        if not hasattr(found, name):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise SettingsError(f"--loader: {loader.module} has no {loader.function!r}{closest(name, public)}")
        found = getattr(found, name)
    if not callable(found):
        raise SettingsError(f"--loader: {loader.module}:{loader.function} is not a function")
    return found


def _describe(function: Any, loader: Loader) -> Loader:
    try:
        signature = inspect.signature(function)
    except ValueError:  # a function written in C may have none
        return loader._replace(takes_token_ids=False)
    keywords = {TOKEN_IDS: [0]} if TOKEN_IDS in signature.parameters else {}
    try:
        first = next(iter(signature.bind("path", **keywords).arguments))
    except TypeError as error:
        rule = f"must take the checkpoint's path, and after it at most {TOKEN_IDS}"
        raise SettingsError(f"--loader: {loader.function} {rule}: {error}") from None
    home = sys.modules.get(getattr(inspect.unwrap(function), "__module__", loader.module))
    return loader._replace(
        file=getattr(home, "__file__", None),
        takes_token_ids=bool(keywords),
        is_async=inspect.iscoroutinefunction(function),
        takes_str=signature.parameters[first].annotation in (str, "str"),
    )


def _require_exception(name: str) -> None:
    try:
        found = pkgutil.resolve_name(name if "." in name else f"builtins.{name}")
    except Exception:
        found = None
    if not (isinstance(found, type) and issubclass(found, BaseException)):
        raise SettingsError(f"--error: {name!r} is no exception class; give a built-in one or MODULE.CLASS")
