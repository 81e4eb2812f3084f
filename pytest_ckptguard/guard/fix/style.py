"""Make fixed code pass the project's own formatter and linter, by running them on it."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from pytest_ckptguard.support.files import bytes_if_readable

DEFAULT_WIDTH = 88
_CONFIG_FILES = (".ruff.toml", "ruff.toml", "pyproject.toml", ".flake8", "setup.cfg", "tox.ini")
_TOOL_SECONDS = 120


class ProjectStyle:
    """The line length, formatter and linter of the project in which a file lies."""

    def __init__(self, path: str) -> None:
        self._path = path
        configs = [(name, bytes_if_readable(folder / name)) for folder in Path(path).parents for name in _CONFIG_FILES]
        text = b"\n".join(data for _, data in configs)  # the nearest comes first
        width = re.search(rb"(?m)^(?:max-)?line[-_]length\s*=\s*(\d{2,3})\b", text)
        self.width = int(width[1]) if width else DEFAULT_WIDTH
        self._tools = ["black"] if b"[tool.black" in text else []
        if b"[tool.ruff" in text or any(data for name, data in configs if "ruff" in name):
            self._tools.append("ruff")

    @property
    def missing_tools(self) -> list[str]:
        """The tools that the project has settings for, and that are not installed."""
        return [name for name in self._tools if not _command(name)]

    def applied(self, before: bytes, after: bytes) -> bytes:
        """Return ``after`` as clean as ``before`` was.

        Only a formatter that leaves ``before`` as it is may run, and only lint rules that found nothing in it are
        heeded. So no line changes but the new ones.
        """
        formatter = next(
            (name for name in self._tools or ("ruff", "black") if self._format(name, before) == before), ""
        )
        after = self._format(formatter, after) or after
        if "ruff" not in self._tools:
            return after
        old_rules = {rule for _, rule in self._lint(before)}
        new_rules = {rule for _, rule in self._lint(after)} - old_rules
        if not new_rules:
            return after
        after = self._ruff_check(after, "--fix-only", "--no-unsafe-fixes", "--fixable", ",".join(new_rules)) or after
        after = self._format(formatter, after) or after
        lines = after.splitlines(keepends=True)
        for number, rule in self._lint(after):
            if rule not in old_rules:
                lines[number - 1] = _with_noqa(lines[number - 1], rule.encode())
        return b"".join(lines)

    def _format(self, name: str, source: bytes) -> bytes | None:
        options = ["format", "--no-cache", "--force-exclude"] if name == "ruff" else []
        if name not in self._tools:
            options.append(f"--line-length={self.width}")
        return self._run(name, options, source)

    def _lint(self, source: bytes) -> list[tuple[int, str]]:
        """Return each broken rule, with the line on which a ``noqa`` would silence it."""
        messages = json.loads(self._ruff_check(source, "--no-fix", "--no-fix-only", "--output-format=json") or "[]")
        return sorted({(found["noqa_row"], found["code"]) for found in messages if found["noqa_row"] and found["code"]})

    def _ruff_check(self, source: bytes, *options: str) -> bytes | None:
        return self._run("ruff", ["check", "--no-cache", "--force-exclude", "--exit-zero", *options], source)

    def _run(self, name: str, options: list[str], source: bytes) -> bytes | None:
        """Return what the tool prints, or None if it is absent or fails."""
        command = _command(name) if name else []
        if not command:
            return None
        command += [*options, "--quiet", "--stdin-filename", self._path, "-"]
        try:
            return subprocess.run(command, input=source, capture_output=True, check=True, timeout=_TOOL_SECONDS).stdout
        except (OSError, subprocess.SubprocessError):
            return None


def _command(name: str) -> list[str]:
    """Find a tool. The one in this environment comes first, as it has the version that the project asks for."""
    program = shutil.which(name, path=sysconfig.get_path("scripts"))
    if not program and find_spec(name):
        return [sys.executable, "-m", name]
    program = program or shutil.which(name)
    return [program] if program else []


def _with_noqa(line: bytes, rule: bytes) -> bytes:
    if b"# noqa: " in line:
        return line.replace(b"# noqa: ", b"# noqa: " + rule + b", ", 1)
    code = line.rstrip(b"\r\n")
    return line if code.endswith(b"\\") else code + b"  # noqa: " + rule + line[len(code) :]
