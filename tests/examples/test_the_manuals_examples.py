import re
from pathlib import Path

import pytest

from pytest_ckptguard.settings.baseline import Baseline
from pytest_ckptguard.settings.parse import KEYS, read_settings
from pytest_ckptguard.settings.values import Settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(("page", "tests"), [("optimized-mode.md", 4), ("checkpoint-tests.md", 8)])
def test_the_tests_of_a_page_pass(project, page, tests):
    [code] = blocks(f"docs/{page}", "python")
    project.write({"tests/test_page.py": code})
    result = project.run()
    assert (result.code, len(result.named("passed"))) == (0, tests)


@pytest.mark.parametrize("page", ["README.md", "docs/adopting.md", "docs/settings.md", "docs/guard.md"])
def test_the_settings_of_a_page_are_valid(tmp_path, page):
    texts = blocks(page, "toml")
    assert texts
    for text in texts:
        (tmp_path / "pyproject.toml").write_text(text)
        assert read_settings(tmp_path / "pyproject.toml") != Settings(tmp_path, tmp_path / "pyproject.toml")


def test_the_baseline_is_shown_as_it_is_written(tmp_path):
    [text] = blocks("docs/baseline.md", "json")[:1]
    (tmp_path / "shown.json").write_text(text)
    Baseline.read(tmp_path / "shown.json").write(tmp_path / "written.json")
    assert (tmp_path / "written.json").read_text() == text


def test_every_key_and_flag_is_in_the_manual(project):
    flags = set(re.findall(r"--ckptguard-[\w-]+", project.run("--help").output))
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    assert len(flags) == 8
    assert [name for name in (*KEYS, *flags) if f"| `{name}" not in page] == []


def test_the_readme_shows_real_output_and_the_command_that_ci_runs():
    [shown], [checked] = blocks("README.md", "text"), blocks("docs/reports.md", "text")
    assert shown in checked  # which a test of the examples compares with a run
    assert blocks("README.md", "sh")[1].strip() in (ROOT / ".ci/run").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
