"""The settings and the test of ``ckptguard run``: those that it runs, and those that it prints for the user to keep."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from pytest_ckptguard.checkpoints.faults.groups import GROUPS
from pytest_ckptguard.cli.loader_import import TOKEN_IDS, ImportedLoader, Loader
from pytest_ckptguard.settings.locate import OWN_FILE
from pytest_ckptguard.support.files import display_path, installed_module
from pytest_ckptguard.support.passwords import hide_passwords
from pytest_ckptguard.support.text import printable_block

PLACEHOLDER = "{checkpoint}"


class RunProject(NamedTuple):
    """One test of a Python loader or of a program."""

    checkpoint: Path
    settings: Mapping[str, Any]  # those that differ from the defaults
    groups: Sequence[str] | None  # None for the default ones
    loader: Loader | None
    program: Sequence[str]

    def write(self, folder: Path) -> list[str]:
        """Write the project into ``folder``, and return the arguments with which pytest runs it."""
        loader, settings = self.loader, dict(self.settings)
        lines = ["import pathlib", "import pytest"]
        fixture = ["@pytest.fixture", "def valid_checkpoint():", f"    return pathlib.Path({str(self.checkpoint)!a})"]
        if loader:
            lines += [f"from {ImportedLoader.__module__} import ImportedLoader"]
            lines += [f"load = ImportedLoader({tuple(loader)!a}, {settings.get('errors', ())!a}, {str(folder)!a})"]
            fixture.insert(2, "    load.answer()")
            body = f"return load(checkpoint{_keywords(loader)})"
            if loader.file and installed_module(loader.file):  # so that the package counts as the project's own code
                settings["boundary"] = [Path(loader.file).as_posix()]
        else:
            imports, body = _starting(self.program)
            lines += imports
        test, ini = folder / "test_ckptguard_run.py", folder / "pytest.ini"
        test.write_text("\n".join([*lines, *fixture, self._test_function(body), ""]), encoding="utf-8")
        ini.write_text("[pytest]\n", encoding="utf-8")
        (folder / OWN_FILE).write_text(tomlkit.dumps(settings), encoding="utf-8")
        return [str(test), "-c", str(ini), "--noconftest", "--import-mode=importlib", "-p", "ckptguard"]

    def as_permanent_test(self) -> str:
        """Return the text that tells the user how to keep this test."""
        here, loader = Path.cwd(), self.loader
        shown = {**self.settings, "checkpoints": display_path(self.checkpoint, here)}
        if loader and loader.file and loader.file.endswith(".py") and not installed_module(loader.file):
            shown["boundary"] = [display_path(loader.file, here)]
        imports, body = _calling(loader) if loader else _starting(list(map(hide_passwords, self.program)))
        blocks = [
            f"\nTo make this a permanent test, put this in {OWN_FILE}, best with a tiny checkpoint:\n",
            printable_block(tomlkit.dumps(shown)),
            "\nand this in tests/test_loader.py. Then run `python -m pytest -p ckptguard`.\n",
            printable_block("\n".join(["import pytest", *imports, "", "", self._test_function(body)])),
        ]
        return "\n".join(blocks)

    def _test_function(self, body: str) -> str:
        parameters = f"checkpoint, {TOKEN_IDS}" if self.loader and self.loader.takes_token_ids else "checkpoint"
        markers = _markers(self.groups, has_twin=bool(self.loader))
        return "\n".join([*markers, f"def test_loader({parameters}):", f"    {body}"])


def _keywords(loader: Loader) -> str:
    return f", {TOKEN_IDS}={TOKEN_IDS}" if loader.takes_token_ids else ""


def _calling(loader: Loader) -> tuple[list[str], str]:
    """Return the imports and the body of a test that calls the loader."""
    imports = [f"from {loader.module} import {loader.function.partition('.')[0]}"]
    call = f"{loader.function}({'str(checkpoint)' if loader.takes_str else 'checkpoint'}{_keywords(loader)})"
    if loader.is_async:
        return ["import asyncio", *imports], f"return asyncio.run({call})"
    return imports, f"return {call}"


def _starting(program: Sequence[str]) -> tuple[list[str], str]:
    """Return the imports and the body of a test that starts the program."""
    arguments = []
    for argument in program:
        if argument == PLACEHOLDER:
            arguments.append("checkpoint")
        elif PLACEHOLDER in argument:
            escaped = [text.replace("{", "{{").replace("}", "}}") for text in argument.split(PLACEHOLDER)]
            arguments.append("f" + _literal(PLACEHOLDER.join(escaped)))
        else:
            arguments.append(_literal(argument))
    return ["from pytest_ckptguard import run_program"], f"run_program([{', '.join(arguments)}])"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


def _markers(groups: Sequence[str] | None, has_twin: bool) -> list[str]:
    markers = []
    for marker, is_valid in (("malformed_checkpoints", False), ("valid_variants", True)):
        own = [name for name in groups or () if GROUPS[name].is_valid == is_valid]
        keywords = ([f"groups={json.dumps(own)}"] if own else []) + ([] if has_twin else ["optimized=False"])
        if own or groups is None:
            markers.append(f"@pytest.mark.{marker}" + (f"({', '.join(keywords)})" if keywords else ""))
    return markers
