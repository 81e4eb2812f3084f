import re
from pathlib import Path

import pytest

from pytest_ckptguard.cli import COMMANDS, main
from pytest_ckptguard.settings.baseline import Baseline
from pytest_ckptguard.settings.parse import KEYS, read_settings
from pytest_ckptguard.settings.values import Settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(("page", "tests"), [("optimized-mode.md", 2), ("checkpoint-tests.md", 8)])
def test_the_tests_of_a_page_pass(project, page, tests):
    [code] = blocks(f"docs/{page}", "python")
    project.write({"tests/test_page.py": code})
    result = project.run()
    assert (result.code, len(result.named("passed"))) == (0, tests)


def test_the_settings_that_the_manual_shows_are_valid(tmp_path):
    texts = [text for page in PAGES for text in blocks(page, "toml") if "[tool.ckptguard" in text]
    assert len(texts) > 3
    for text in texts:
        (tmp_path / "pyproject.toml").write_text(text)
        assert read_settings(tmp_path / "pyproject.toml") != Settings(tmp_path, tmp_path / "pyproject.toml")


def test_the_baseline_is_shown_as_it_is_written(tmp_path):
    [text] = blocks("docs/ci.md", "json")[:1]
    (tmp_path / "shown.json").write_text(text)
    Baseline.read(tmp_path / "shown.json").write(tmp_path / "written.json")
    assert (tmp_path / "written.json").read_text() == text


def test_every_key_and_flag_is_in_the_manual(project, capsys):
    flags = set(re.findall(r"--ckptguard-[\w-]+", project.run("--help").output))
    capsys.readouterr()
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        flags.update(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert {"--ckptguard-mode", "--include"} <= flags
    settings, commands = ((ROOT / "docs" / page).read_text("utf-8") for page in ("settings.md", "commands.md"))
    assert [key for key in KEYS if f"| `{key}`" not in settings and key != "edition"] == []
    assert [flag for flag in sorted(flags) if not re.search(f"{flag}(?![\\w-])", commands)] == []


def test_the_readme_has_the_command_that_ci_runs():
    [command] = [text.strip() for text in blocks("README.md", "sh") if '".[test]"' in text]
    assert command in (ROOT / ".ci/run").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
