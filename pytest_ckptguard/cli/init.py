"""``ckptguard init`` writes settings and a starter test."""

import argparse
import ast
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_ckptguard.cli.pytest_config import KEY, PLUGIN, PytestConfig, find_pytest_config, read_text, with_section
from pytest_ckptguard.cli.survey import Proposal, ignored_suffixes, survey
from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.guard.boundary import MODULE_LEVEL, Boundary
from pytest_ckptguard.guard.rules import ASSERT
from pytest_ckptguard.guard.scan import scan_boundary
from pytest_ckptguard.guard.source import read_source
from pytest_ckptguard.guard.statements import walk_statements
from pytest_ckptguard.guard.waivers import SPELLING
from pytest_ckptguard.settings.locate import OWN_FILE, PYPROJECT, parse_toml
from pytest_ckptguard.settings.parse import load_settings, read_settings
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support.files import bytes_if_readable, display_path, write_atomically
from pytest_ckptguard.support.results import Finding
from pytest_ckptguard.support.text import counted, printable

_MAX_FUNCTIONS_LISTED = 12
_STARTER = '''\
"""The loader must refuse every malformed checkpoint and load every valid one, also under python -O."""

import pytest


def load(family, checkpoint):
    """Call the real loader on the path `checkpoint`, and return what it loaded."""
    raise NotImplementedError("fill in load() in {name}: call your loader on the path `checkpoint`")


@pytest.mark.malformed_checkpoints
@pytest.mark.valid_variants
def test_loader(family, checkpoint):
    return load(family, checkpoint)


# For a language model or a text encoder, this test finds a loader that silently computes another model. It compares
# your output with that of transformers, for each option of the config. It needs pytest-ckptguard[transformers].
#
# @pytest.mark.valid_variants
# def test_outputs(family, checkpoint, token_ids):
#     model = load(family, checkpoint)
#     return model(token_ids)  # the logits, or an encoder's last hidden state
'''


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command takes no arguments."""


def run(options: argparse.Namespace) -> int:
    here = Path.cwd()
    settings = load_settings([], here)
    root = settings.root
    tests = _tests_folder(root, find_pytest_config(root))
    config = find_pytest_config(tests)
    starter = tests / _starter_name(config)
    if settings.file:
        print(f"Kept the settings in {display_path(settings.file, here)}.")
    else:
        settings = _write_settings(root, survey(root, display_path(tests, root)))
    _write_starter(starter, root)
    for start in (root, tests):  # `pytest` and `pytest tests` may read different files
        _require_plugin(start, is_first=start == root)
    print("\nNext:")
    for number, step in enumerate(_next_steps(settings, starter, here), 1):
        print(f"{number}. {step}")
    return 0


def _tests_folder(root: Path, config: PytestConfig | None) -> Path:
    """One that a plain ``pytest`` collects."""
    listed = [config.path.parent / name for name in config.values("testpaths")] if config else []
    inside = [Path(os.path.normpath(path)) for path in listed if path.is_relative_to(root) and path != root]
    return next((path for path in (*inside, root / "tests", root / "test") if path.is_dir()), root / "tests")


def _starter_name(config: PytestConfig | None) -> str:
    patterns = [name for name in config.values("python_files") if name.count("*") == 1] if config else []
    return Path(next(iter(patterns), "test_*.py").replace("*", "ckptguard")).name


def _write_settings(root: Path, proposal: Proposal) -> Settings:
    text = _settings_text(proposal)
    file = root / PYPROJECT
    extended = _extended_pyproject(file, text)
    if extended is not None:
        _write(file, extended)
    else:
        file = root / OWN_FILE
        _create(file, text)
    print(f"Wrote the settings to {file.name}:")
    print("".join(f"    {printable(line)}\n" for line in text.splitlines() if not line.startswith("#")), end="")
    return read_settings(file)


def _extended_pyproject(file: Path, settings: str) -> str | None:
    if not file.is_file():
        return None
    text = with_section(read_text(file), f"[tool.ckptguard]\n{settings}")
    try:
        parse_toml(file, text.removeprefix("\ufeff"))
    except SettingsError:  # `tool` is an inline table, which cannot be added to
        return None
    return text


def _settings_text(proposal: Proposal) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    lines = ["# The code that reads checkpoints. An entry is a function, a file, a folder or a glob."]
    if proposal.boundary:
        lines += ["boundary = [", *(f"  {quoted(entry)}," for entry in proposal.boundary), "]"]
    else:
        lines.append('# boundary = ["src/package/loader.py::load"]')
    if proposal.families:
        lines += ["# The first * matches the name of a family.", f"families = {quoted(proposal.families)}"]
    lines += ["# A small valid checkpoint, file or folder.", f"checkpoints = {quoted(proposal.checkpoints)}"]
    return "\n".join(lines) + "\n"


def _write_starter(file: Path, root: Path) -> None:
    name = display_path(file, Path.cwd())
    if os.path.lexists(file):
        print(f"Kept {name}, which was there already.")
    else:
        _create(file, _STARTER.format(name=display_path(file, root)))
        print(f"Wrote the starter test {name}.")


def _require_plugin(start: Path, is_first: bool) -> None:
    config = find_pytest_config(start)
    if config is None:
        # With no packaging, nothing else lets a test import the project.
        path_option = (
            "" if (start / "setup.py").exists() else f"pythonpath = {'src' if (start / 'src').is_dir() else '.'}\n"
        )
        _create(start / "pytest.ini", f"[pytest]\n{KEY} = {PLUGIN}\n{path_option}")
        print(f"Wrote pytest.ini, with {PLUGIN} in {KEY}.")
        return
    name = display_path(config.path, Path.cwd())
    if config.requires_plugin:
        if is_first:
            print(f"{name} has {PLUGIN} in {KEY} already.")
        return
    text = config.with_plugin()
    if text is not None:
        _write(config.path, text)
        print(f"Added {PLUGIN} to {KEY} in {name}.")
    else:
        print(f"warning: {name} was left alone; add {PLUGIN} to {KEY} there, or marked tests pass without the plugin.")


def _create(file: Path, text: str) -> None:
    if os.path.lexists(file):
        raise SettingsError(f"{display_path(file, Path.cwd())}: cannot be written: it is there already")
    _write(file, text)


def _write(file: Path, text: str) -> None:
    """Write the file whole or not at all."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, text.encode())
    except OSError as error:
        raise SettingsError(f"{display_path(file, Path.cwd())}: cannot be written: {error.strerror}") from None


def _next_steps(settings: Settings, starter: Path, here: Path) -> Iterator[str]:
    if settings.boundary:
        boundary = Boundary.resolve(settings)
        findings = scan_boundary(boundary).findings
        files = counted(len(boundary.files), "file")
        yield f"Review `boundary`: it has code in {files}, with {counted(len(findings), 'finding')}."
        narrowing = _narrowing_asserts(findings, settings.root)
        if narrowing:
            yield _describe_narrowing(narrowing)
        if findings:
            yield "See the findings with `ckptguard check`, and turn the asserts into raises with `ckptguard fix`."
    else:
        yield "Set `boundary` to the functions that read checkpoints. Until then no source is checked."
    step = _checkpoint_step(settings, here)
    if step:
        hidden = ignored_suffixes(settings.root)
        if hidden:
            step += f" .gitignore hides {', '.join(hidden)}, so commit such a file with `git add -f`."
        yield step
    text = bytes_if_readable(starter)
    if b"fill in load()" in text:
        yield f"Fill in load() in {display_path(starter, here)}. Its test fails until you do."
    if b"# def test_outputs" in text:
        yield (
            f"If the model takes token_ids, uncomment test_outputs in {display_path(starter, here)}, "
            "which compares what it computes with transformers."
        )
    yield "Run `python -m pytest`. To record today's gaps, so that only new ones fail, add --ckptguard-update-baseline."


def _narrowing_asserts(findings: Sequence[Finding], root: Path) -> list[Finding]:
    """Pick the asserts that seem to be there for a type checker: they test for None or a class, and give no message."""
    places = set()
    for path in {finding.path for finding in findings if finding.rule == ASSERT}:
        for statement, _ in walk_statements(read_source(str(root / path)).tree):
            if isinstance(statement, ast.Assert) and not statement.msg and _only_narrows(statement.test):
                places.add((path, statement.lineno))
    return [finding for finding in findings if finding.rule == ASSERT and (finding.path, finding.line) in places]


def _only_narrows(test: ast.expr) -> bool:
    match test:
        case ast.BoolOp(op=ast.And(), values=values):
            return all(map(_only_narrows, values))
        case ast.Compare(left=subject, ops=[ast.IsNot()], comparators=[ast.Constant(value=None)]):
            return isinstance(subject, ast.Name | ast.Attribute)
        case ast.Call(func=ast.Name(id="isinstance"), args=[subject, _]):
            return isinstance(subject, ast.Name | ast.Attribute)
    return False


def _describe_narrowing(findings: Sequence[Finding]) -> str:
    by_function: dict[str, list[str]] = {}
    for finding in findings:
        by_function.setdefault(f"{finding.path}::{finding.function or MODULE_LEVEL}", []).append(str(finding.line))
    lines = [
        f"Of those, {counted(len(findings), 'assert')} may only narrow a type, as `assert x is not None` does, "
        "and `fix` would rewrite them too.",
        f"   Waive each that checks no checkpoint data with `{SPELLING}`, or add its function to `exclude`:",
    ]
    for function, numbers in list(by_function.items())[:_MAX_FUNCTIONS_LISTED]:
        lines.append(f"     {printable(function)} (line{'s' if len(numbers) > 1 else ''} {', '.join(numbers)})")
    if len(by_function) > _MAX_FUNCTIONS_LISTED:
        lines.append(f"     and {counted(len(by_function) - _MAX_FUNCTIONS_LISTED, 'more function')}")
    return "\n".join(lines)


def _checkpoint_step(settings: Settings, here: Path) -> str | None:
    if not settings.checkpoints:
        return "Set `checkpoints` to the path of a small valid checkpoint."
    path = settings.root / settings.checkpoints
    name = display_path(path, here)
    if "{family}" in settings.checkpoints:
        return f'Give each family a small valid checkpoint at {name}, or per-family.NAME.skip = "why".'
    if path.exists():
        return None
    return f"Save a small valid checkpoint as the folder {name}, or set `checkpoints` to its file."
