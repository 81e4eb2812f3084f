"""Get valid checkpoints from a project's ``valid_checkpoint`` fixture.

Only pytest can call a fixture. So pytest is started with this module as a plugin, sets up one checkpoint test of each
family without running it, and the hooks below write what the fixture returned into a folder.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.checkpoint import Checkpoint
from pytest_ckptguard.support.tied_pytest import tied_pytest

_FOLDERS = "CKPTGUARD_LEARN_FOLDERS"  # a JSON object: the folder for each family that is wanted
_FIXTURE = "valid_checkpoint"
_SHOWN_LINES = 12


class FixtureCheckpoints:
    """The fixture's checkpoints for some families, written into ``scratch`` when the first is asked for."""

    def __init__(self, root: Path, families: Sequence[str], scratch: Path) -> None:
        self._root = root
        self._folders = {family: str(scratch / str(number)) for number, family in enumerate(families)}
        self._output: str | None = None

    def path(self, family: str) -> Path:
        """What a loader takes. Raises CheckpointError, with the end of pytest's output, if the fixture gave nothing."""
        if self._output is None:
            self._output = self._run_pytest()
        folder = Path(self._folders[family])
        if not folder.is_dir():
            ending = "\n".join(self._output.strip().splitlines()[-_SHOWN_LINES:])
            raise CheckpointError(f"neither `checkpoints` nor a fixture `{_FIXTURE}` gives a checkpoint:\n{ending}")
        entries = list(folder.iterdir())
        return entries[0] if len(entries) == 1 else folder

    def _run_pytest(self) -> str:
        options = ["-p", "ckptguard", "-p", __name__, "--setup-only", "--ckptguard-mode=normal", "-qq", "--tb=line"]
        with tied_pytest(
            options,
            cwd=self._root,
            env={**os.environ, _FOLDERS: json.dumps(self._folders), "PYTHONIOENCODING": "utf-8"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process:
            output: str = process.communicate()[0]
        return output


def pytest_collection_modifyitems(items: list[Any]) -> None:
    chosen: dict[str, Any] = {}
    for item in items:
        if _folder_for(item) and not item.get_closest_marker("skip"):
            chosen.setdefault(item.callspec.params["family"], item)
    items[:] = chosen.values()
    for item in items:
        item.fixturenames = [*item.fixturenames, _FIXTURE]


def pytest_runtest_teardown(item: Any) -> None:
    folder = _folder_for(item)
    valid = item.funcargs.get(_FIXTURE) if folder else None
    if folder is None or valid is None:
        return
    if isinstance(valid, Checkpoint):
        valid.write(folder)
    elif os.path.isdir(valid):
        shutil.copytree(valid, Path(folder, "checkpoint"))
    else:
        os.mkdir(folder)
        shutil.copy(valid, folder)


def _folder_for(item: Any) -> str | None:
    """Where the item's checkpoint goes, if it is a checkpoint test of a family that is wanted."""
    is_marked = item.get_closest_marker("malformed_checkpoints") or item.get_closest_marker("valid_variants")
    family = item.callspec.params.get("family") if is_marked and hasattr(item, "callspec") else None
    folder: str | None = json.loads(os.environ[_FOLDERS]).get(family)
    return folder
