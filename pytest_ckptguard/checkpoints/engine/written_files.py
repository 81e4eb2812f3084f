"""Note the files that Python code writes anew, to find a loader that passes each checkpoint through one fixed path."""

import builtins
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def written_files() -> Iterator[set[str]]:
    """Collect the path of each file that is opened for writing, or that another is renamed or linked to.

    An audit hook would see these too, but it could not be taken out again, and would slow every later load.
    """
    paths: set[str] = set()

    def of_open(file: Any = None, mode: str = "r", *_: Any, **__: Any) -> Any:
        return file if "w" in mode else None

    def of_rename(_source: Any = None, target: Any = None, *_: Any, **__: Any) -> Any:
        return target

    def watch(module: Any, name: str, target_of: Callable[..., Any]) -> None:
        function = getattr(module, name)

        def watched(*args: Any, **keywords: Any) -> Any:
            target = target_of(*args, **keywords)
            if isinstance(target, str | os.PathLike) and target != os.devnull:
                paths.add(os.path.abspath(target))
            return function(*args, **keywords)

        setattr(module, name, watched)
        restore.callback(setattr, module, name, function)

    with ExitStack() as restore:
        for module in (builtins, io):
            watch(module, "open", of_open)
        for name in ("rename", "replace", "symlink", "link"):
            watch(os, name, of_rename)
        yield paths
