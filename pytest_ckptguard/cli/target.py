"""Turn the paths that ``check`` and ``fix`` are given into settings and a part of the boundary."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.guard.boundary import Boundary
from pytest_ckptguard.guard.scan import Scan, scan_boundary
from pytest_ckptguard.settings.parse import load_settings
from pytest_ckptguard.support.files import display_path, installed_module
from pytest_ckptguard.support.results import Finding

PATHS_HELP = "with settings, these narrow the boundary; with none, they are the boundary"


class Target:
    """The settings, and the part of the boundary that a command works on."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.working_folder = Path.cwd()
        self.paths = [path for argument in arguments for path in self._expand(argument)]
        self.settings = load_settings(self.paths, self.working_folder)
        if self.settings.boundary:
            if selector := next((argument for argument in arguments if "::" in argument), None):
                raise SettingsError(
                    f"{selector}: a path narrows the boundary by file; select functions in the settings"
                )
            self.boundary = Boundary.resolve(self.settings)
            self.regions = self.boundary.regions_in(self.paths) if self.paths else self.boundary.regions
        elif arguments:
            entries = tuple(
                "".join((display_path(path, self.settings.root), *argument.partition("::")[1:]))
                for argument in arguments
                for path in self._expand(argument)
            )
            self.boundary = Boundary.resolve(self.settings._replace(boundary=entries))
            self.regions = self.boundary.regions
        else:
            lack = f"{self.settings.file} has no `boundary`" if self.settings.file else "no settings were found"
            raise SettingsError(f"{lack}, so there is nothing to check; give paths, or run `ckptguard init`")

    def scan(self) -> Scan:
        """The findings, with those of the baseline marked as known."""
        scan = scan_boundary(self.boundary, self.regions)
        if not self.settings.boundary or not os.path.lexists(self.settings.baseline_path):
            return scan
        from pytest_ckptguard.settings.baseline import Baseline

        scanned = {display_path(region.path, self.settings.root) for region in self.regions}
        scanned = {installed_module(name) or name for name in scanned}

        def was_scanned(name: str) -> bool:
            path = Path(os.path.normpath(self.settings.root / name))  # the file itself may be gone
            return not self.paths or name in scanned or any(map(path.is_relative_to, self.paths))

        findings, gone = Baseline.read(self.settings.baseline_path).compare_findings(scan.findings, was_scanned)
        return Scan(findings, scan.problems + gone)

    def seen_from(self, folder: Path, findings: Sequence[Finding]) -> list[Finding]:
        return [found._replace(path=display_path(self.settings.root / found.path, folder)) for found in findings]

    def _expand(self, argument: str) -> list[Path]:
        name = argument.partition("::")[0]
        # Shells on Windows leave patterns to the program.
        names = [name] if os.path.lexists(name) else sorted(glob.glob(name, recursive=True))
        if not names:
            raise SettingsError(f"{name}: no such file or folder")
        return [Path(os.path.abspath(name)) for name in names]
