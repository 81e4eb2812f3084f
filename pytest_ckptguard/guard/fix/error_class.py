"""Find the class that ``--error`` names, and the import that a file needs for it."""

import ast
import builtins
import keyword
import os
from pathlib import Path
from typing import NamedTuple

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.guard.fix.names import ModuleNames
from pytest_ckptguard.guard.paths import find_module
from pytest_ckptguard.guard.source import Unreadable, read_source
from pytest_ckptguard.settings.parse import closest


class ErrorClass(NamedTuple):
    """The exception class that fixed code raises."""

    module: str
    name: str

    @classmethod
    def parse(cls, text: str) -> "ErrorClass":
        parts = text.replace(":", ".").split(".")
        module, name = ".".join(parts[:-1]) or "builtins", parts[-1]
        builtin = getattr(builtins, name, None)
        is_known = module != "builtins" or (isinstance(builtin, type) and issubclass(builtin, Exception))
        if not is_known or not all(part.isidentifier() and not keyword.iskeyword(part) for part in parts):
            raise SettingsError(
                f"--error must be a built-in exception or a dotted name such as zoo.errors.BadCheckpoint, not {text!r}"
            )
        return cls(module, name)

    def is_found(self, root: Path) -> bool:
        """Whether the class can be seen without an import. Raises where its module is there and lacks it."""
        if self.module == "builtins":
            return True
        for match in find_module(self.module, os.path.abspath(root)):
            if self._is_module(match.path):
                try:
                    names = ModuleNames(read_source(match.path).tree).bindings
                except Unreadable:
                    return False
                if not {self.name, "*", "__getattr__"} & names.keys():
                    raise SettingsError(f"--error: {match.path} has no {self.name!r}{closest(self.name, names)}")
                return True
        return False

    def spelling_in(self, path: str, tree: ast.Module, names: ModuleNames, first_use: int) -> tuple[str, str | None]:
        """What this file calls the class, and the import to add for that."""
        if self.module == "builtins" and names.is_builtin(self.name):
            return self.name, None
        if self._is_module(path) and self.name in names.bindings:
            return self.name, None
        for statement in tree.body:
            if isinstance(statement, ast.ImportFrom) and statement.lineno < first_use and self._feeds(statement, path):
                for local in (alias.asname or alias.name for alias in statement.names if alias.name == self.name):
                    if len(names.bindings[local]) == 1:
                        return local, None
        line = f"from {self.module} import {self.name}"
        if self.name not in names.used:
            return self.name, line
        alias = self.module.partition(".")[0].title().replace("_", "") + self.name
        while alias in names.used:
            alias += "_"
        return alias, f"{line} as {alias}"

    def _is_module(self, path: Path | str) -> bool:
        parts = Path(path).with_suffix("").parts
        wanted = tuple(self.module.split("."))
        return (parts[:-1] if parts[-1] == "__init__" else parts)[-len(wanted) :] == wanted

    def _feeds(self, statement: ast.ImportFrom, path: str) -> bool:
        if not statement.level:
            return statement.module == self.module
        package = Path(os.path.normpath(os.path.join(path, *[os.pardir] * statement.level)))
        return self._is_module(package.joinpath(*(statement.module or "").split("."), "__init__.py"))
