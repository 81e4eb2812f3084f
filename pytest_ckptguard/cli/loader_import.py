"""Import the loader of ``ckptguard run`` and describe it. That happens in a process of its own, as it may crash."""

import inspect
import json
import os
import pkgutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.guard.paths import SOURCE_FOLDERS, installed_name
from pytest_ckptguard.settings.parse import closest

_SECONDS_TO_IMPORT = 300


class Loader(NamedTuple):
    """A Python function that loads a checkpoint."""

    module: str
    function: str  # may be dotted, as in Model.from_pretrained
    folders: list[str]  # to put on sys.path
    file: str | None = None  # where the function is written
    is_async: bool = False
    takes_str: bool = False


def find_loader(text: str, errors: Sequence[str], scratch: Path, environment: Mapping[str, str]) -> Loader:
    """Describe the loader ``MODULE:FUNCTION``. Raise ``SettingsError`` if it or one of ``errors`` cannot be used."""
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

    answer = scratch / "loader.json"
    question = json.dumps([Loader(module, function, list(map(str, folders))), errors, str(answer)])
    command = [sys.executable, "-m", __name__, question]
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS_TO_IMPORT
        )
    except subprocess.TimeoutExpired:
        raise SettingsError(f"--loader: importing {module} took more than {_SECONDS_TO_IMPORT} seconds") from None
    if not answer.exists():
        raise SettingsError(f"--loader: Python ended with status {done.returncode} while it imported {module}")
    found = json.loads(answer.read_bytes())
    if isinstance(found, str):
        raise SettingsError(found)
    return Loader(*found)


def prepare_imports(folders: Sequence[str]) -> None:
    """Put ``folders`` on the path, and write no bytecode for the project's modules.

    Installed packages keep their cache, since compiling one such as torch for ``-O`` takes longer than most runs.
    """
    sys.path[:0] = folders
    write = SourceFileLoader.set_data

    def set_data(loader: SourceFileLoader, path: str, *arguments: Any, **options: Any) -> None:
        if installed_name(path) or not any(Path(path).is_relative_to(folder) for folder in folders):
            write(loader, path, *arguments, **options)

    setattr(SourceFileLoader, "set_data", set_data)  # noqa: B010


def _describe(loader: Loader, errors: Sequence[str]) -> Loader:
    try:
        found: Any = import_module(loader.module)
    except BaseException as error:
        cause = str(error).strip().partition("\n")[0]
        raise SettingsError(f"--loader: cannot import {loader.module}: {type(error).__name__}: {cause}") from None
    for name in loader.function.split("."):
        if not hasattr(found, name):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise SettingsError(f"--loader: {loader.module} has no {loader.function!r}{closest(name, public)}")
        found = getattr(found, name)
    if not callable(found):
        raise SettingsError(f"--loader: {loader.module}:{loader.function} is not a function")
    for name in errors:
        _require_exception(name)
    try:
        signature = inspect.signature(found)
    except ValueError:  # a function written in C may have none
        return loader
    try:
        first = next(iter(signature.bind("path").arguments))
    except TypeError as error:
        raise SettingsError(f"--loader: {loader.function} must take the checkpoint's path alone: {error}") from None
    home = sys.modules.get(getattr(inspect.unwrap(found), "__module__", loader.module))
    return loader._replace(
        file=getattr(home, "__file__", None),
        is_async=inspect.iscoroutinefunction(found),
        takes_str=signature.parameters[first].annotation in (str, "str"),
    )


def _require_exception(name: str) -> None:
    try:
        found = pkgutil.resolve_name(name if "." in name else f"builtins.{name}")
    except Exception:
        found = None
    if not (isinstance(found, type) and issubclass(found, BaseException)):
        raise SettingsError(f"--error: {name!r} is no exception class; give a built-in one or MODULE.CLASS")


def _answer(fields: list[Any], errors: Sequence[str], file: str) -> None:
    loader = Loader(*fields)
    prepare_imports(loader.folders)
    try:
        answer: Loader | str = _describe(loader, errors)
    except SettingsError as error:
        answer = str(error)
    Path(file).write_text(json.dumps(answer))
    os._exit(0)  # a thread that the import has started must not keep the process alive


if __name__ == "__main__":
    _answer(*json.loads(sys.argv.pop()))
