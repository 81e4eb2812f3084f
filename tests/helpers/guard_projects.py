"""Small projects for the tests of the guard, the fixer and the commands."""

import io
import os
import textwrap
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from pytest_ckptguard.cli import main
from pytest_ckptguard.guard.boundary import Boundary, Region
from pytest_ckptguard.guard.fix.error_class import ErrorClass
from pytest_ckptguard.guard.fix.rewrite import rewrite
from pytest_ckptguard.guard.scan import scan_boundary
from pytest_ckptguard.guard.source import Source
from pytest_ckptguard.settings.values import Settings

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs links, modes and pipes as POSIX has them")


def write(root, files):
    """Bytes are written as they are; text is dedented."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())


def scan(root, boundary, exclude=()):
    return scan_boundary(Boundary.resolve(Settings(root, boundary=tuple(boundary), exclude=tuple(exclude))))


def findings_in(root, source):
    write(root, {"loader.py": source})
    return scan(root, ["loader.py"]).findings


def rewritten(text, error="ValueError", path="/project/zoo/loader.py"):
    return rewrite(Source(text), Region(path, [None], []), ErrorClass.parse(error), 88)


class Result(NamedTuple):
    status: int
    output: str
    errors: str


def run_command(folder, *arguments):
    output, errors = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", newline="") for _ in range(2))
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(output), redirect_stderr(errors):
        patch.chdir(folder)
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
    return Result(status, *(stream.detach().getvalue().decode() for stream in (output, errors)))
