"""Tell the project's own source files from those of libraries."""

import os
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from pytest_ckptguard.guard.boundary import Boundary
from pytest_ckptguard.guard.paths import SOURCE_FOLDERS, installed_name
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support.files import display_path

_OWN_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_STANDARD_LIBRARY = tuple(
    {os.path.join(folder, "") for folder in (sysconfig.get_path("stdlib"), os.path.dirname(os.__file__))}
)
_projects: dict[int, tuple[Settings, "ProjectCode"]] = {}  # by the id of the settings, which the entry keeps alive


def project_code(settings: Settings) -> "ProjectCode":
    """Return the code of the project that has these settings. Its boundary is resolved once."""
    if id(settings) not in _projects:
        root, boundary = settings.root, Boundary.resolve(settings)
        # `ckptguard run` has its settings and its test in a temporary folder, and names the user's.
        users_root = os.environ.get("CKPTGUARD_PROJECT_ROOT")
        code = ProjectCode(Path(users_root), boundary, generated=root) if users_root else ProjectCode(root, boundary)
        _projects[id(settings)] = settings, code
    return _projects[id(settings)][1]


class ProjectCode:
    """The project's own source files, also where it is tested as an installed wheel."""

    def __init__(self, root: Path, boundary: Boundary, generated: Path | None = None) -> None:
        """``generated`` is a folder of files that we wrote, as `ckptguard run` does its test."""
        self._not_included = (_OWN_PACKAGE, os.path.join(generated, "")) if generated else (_OWN_PACKAGE,)
        self.has_generated_test = generated is not None
        self.root = root
        self.boundary = boundary
        self._installed = {name for file in boundary.files if (name := installed_name(str(file)))}
        self.is_installed = bool(self._installed)
        self._paths: dict[str, str | None] = {}
        self._shown: dict[str, str] = {}

    def path_of(self, file: str) -> str | None:
        """Return the path that reports give for a file, or None if the file is not the project's."""
        if file not in self._paths:
            self._paths[file] = self.shown(file) if self._includes(file) else None
        return self._paths[file]

    def site(self, frames: Iterable[tuple[str, int]]) -> str | None:
        """Return the first of ``frames`` that is the project's, as path:line."""
        return next((f"{path}:{line}" for file, line in frames if (path := self.path_of(file))), None)

    def _includes(self, file: str) -> bool:
        if not os.path.isabs(file) or file.startswith(
            self._not_included
        ):  # "<string>", and the sources of Cython modules
            return False
        if self.boundary.touches(file):
            return True
        if installed := installed_name(file):
            copies = (self.root / folder / installed for folder in ("", *SOURCE_FOLDERS))
            return installed in self._installed or any(copy.is_file() or any(copy.glob("*.py")) for copy in copies)
        return not file.startswith(_STANDARD_LIBRARY)

    def shown(self, file: str) -> str:
        """Return the path that reports give for any file."""
        if file not in self._shown:
            path = display_path(file, self.root)
            resolved = display_path(os.path.realpath(file), Path(os.path.realpath(self.root)))
            self._shown[file] = resolved if path.startswith("../") and not resolved.startswith("../") else path
        return self._shown[file]
