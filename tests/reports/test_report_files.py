import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from sample_runs import AWKWARD, both, case, crowded_run, day_one_run, harmful_run, item, run_of

from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.reports.families import rank_families
from pytest_ckptguard.reports.json_report import render_json
from pytest_ckptguard.reports.markdown import render_markdown
from pytest_ckptguard.reports.write import SUFFIXES, is_report, write_report
from pytest_ckptguard.support.results import Run
from pytest_ckptguard.support.text import printable


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("run", [Run(), crowded_run(2, name=AWKWARD)], ids=["empty", "awkward"])
def test_a_report_is_written_into_a_new_folder(tmp_path, suffix, run):
    path = tmp_path / "new" / "folder" / f"report{suffix.upper()}"
    write_report(run, path)
    text = path.read_text("utf-8")
    assert text.startswith({".json": "{", ".md": "## ckptguard", ".html": "<!doctype html>"}[suffix])
    assert text.replace("\n", "").isprintable()
    assert os.listdir(path.parent) == [path.name]
    assert is_report(path.read_bytes())
    assert is_report(text.replace("\n", "\r\n").encode("utf-8-sig"))


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"## ckptguard\n\nWe run it in CI.\n",
        b"# Notes\n\n## ckptguard\n\n2 cases in 1 family.\n",
        b'{"version": 2, "guard": {}, "cases": {}}',
        b'["version", "complete", "items", "guard", "cases", "problems"]',
        b"{ not json",
        b"<!doctype html>\n<html><title>ckptguard: a tutorial</title>",
        b"\xff\x00",
    ],
)
def test_a_users_file_is_not_taken_for_a_report(data):
    assert not is_report(data)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_no_report_has_the_password_of_a_url(tmp_path, suffix):
    cases = both("refused", error="OSError", message="cannot reach https://me:made-up@localhost/x")
    write_report(run_of(cases), tmp_path / f"r{suffix}")
    text = (tmp_path / f"r{suffix}").read_text("utf-8")
    assert "@localhost/x" in text
    assert "made-up" not in text


def test_markdown_says_what_differs_and_gives_its_advice_after_the_causes():
    text = render_markdown(harmful_run())
    assert "- Difference: `result['eps'] is 1e-05, not 1e-06`" in text
    assert text.index("#### 10. ") < text.index("\n    errors = [") < text.index("Add a reference first")


def test_json_keeps_names_exactly(tmp_path):
    write_report(run_of([case("rejected", message=AWKWARD)]), tmp_path / "r.json")
    assert json.loads((tmp_path / "r.json").read_bytes())["cases"][0]["message"] == AWKWARD


@pytest.mark.parametrize("name", ["file/report.md", "folder.md", "report.txt"])
def test_a_path_that_will_not_do_is_named(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "folder.md").mkdir()
    with pytest.raises(CkptguardError) as raised:
        write_report(Run(), tmp_path / name)
    assert str(tmp_path / name) in str(raised.value)
    assert sorted(os.listdir(tmp_path)) == ["file", "folder.md"]


def test_only_the_page_needs_jinja2():
    code = "import sys, pytest_ckptguard.reports.write, pytest_ckptguard.reports.terminal; print(*sys.modules)"
    assert "jinja2" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_markdown_opens_with_the_causes_and_has_their_places_and_commands():
    text = render_markdown(day_one_run())
    assert text.splitlines()[4:12] == [
        "- Accepted: 2 broken checkpoints load, and 1 more is stopped only by an assert.",
        "",
        "### 3 gaps, from 2 causes",
        "",
        "| # | harm | cause | cases | families |",
        "| --: | --- | --- | --: | --: |",
        "| 1 | accepted | a check is an assert, which python -O removes | 1 | 1 |",
        "| 2 | accepted | a missing tensor goes unnoticed | 2 | 2 |",
    ]
    assert "| 2 | `zoo/io.py:7` | `norm.weight` |" in text
    assert "| `accepted` | 2 | 3 |" in text
    assert "| `llama` | 2 | 2 accepted | 2 |\n| `bert` | 1 | 1 accepted | 2 |" in text
    assert "[llama-tensor-shape]' --ckptguard-case=" in text.replace('"', "'")
    assert "\n    ckptguard fix\n" in text
    assert "| known |" in render_markdown(day_one_run(known=True))


@pytest.mark.parametrize("name", [AWKWARD, "`a``b`", "a\\|b\\", "![x](y) <img src=x> @name"], ids=ascii)
def test_names_stay_text_in_markdown(name):
    parser = pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable("table")
    run = run_of(both("accepted", target=name, group=name, where="a.py:1"), problems=[name])
    page = ElementTree.fromstring(f"<div>{parser.render(render_markdown(run))}</div>")
    assert [cell.text for cell in page.iterfind(".//td/code")].count(printable(name)) >= 2
    layout = {"div", "h2", "h3", "h4", "ul", "li", "p", "pre", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert {element.tag for element in page.iter()} <= layout


def test_a_family_with_a_wrong_model_ranks_above_one_with_more_gaps():
    poor = [case("wrong-error", family="bert", target=name) for name in "abc"]
    assert [family.name for family in rank_families(run_of([*poor, *both("changed", family="t5")]))] == ["t5", "bert"]


def test_markdown_stays_under_githubs_limit():
    run = crowded_run(families=60, name="模" * 400)
    text = render_markdown(run._replace(problems=run.problems * 50, guard=run.guard * 50, checks=run.checks * 50))
    assert len(text.encode()) < 2**20
    assert "This leaves out" in text
    assert "\nNext, " in text


def test_markdown_names_the_families_that_were_not_checked():
    run = run_of([], [item(family, outcome="skipped", reason="too large") for family in "abcd"])
    assert "| `4 families` | `tensor-shape skipped under python: too large` | `a, b, c, d` |" in render_markdown(run)


def test_the_docs_list_every_key_of_the_json_report():
    page = (Path(__file__).parents[2] / "docs" / "reports.md").read_text("utf-8")
    report = json.loads(render_json(crowded_run(families=1)))
    entries = [value[0] for value in report.values() if isinstance(value, list) and isinstance(value[0], dict)]
    keys = {key for entry in (report, *entries) for key in entry}
    assert {key for key in keys if f"`{key}`" not in page.partition("## JSON")[2]} == set()


@pytest.mark.parametrize(
    ("cases", "items", "labels"),
    [
        (both("rejected"), [], ["ok", "ok"]),
        ([case("rejected")], [], ["ok", "\N{EN DASH}"]),
        ([*both("accepted"), *both("rejected", target="b")], [], ["1/2", "1/2"]),
        (both("accepted", known=True), [], ["(1/1)", "(1/1)"]),
        ([*both("loaded-unchecked"), *both("loaded", target="b")], [], ["~", "~"]),
        (both("accepted", gap=False), [], ["~", "~"]),
        (both("rejected"), [item(outcome="failed", checked=False)], ["?", "ok"]),
        (both("accepted"), [item(outcome="failed", checked=False)], ["1/1?", "1/1"]),
        (both("rejected"), [item(outcome="failed")], ["!", "ok"]),
        ([], [item(outcome="skipped")], ["\N{EN DASH}", "\N{EN DASH}"]),
    ],
)
def test_a_tile_says_ok_only_when_every_case_was_checked(cases, items, labels):
    [family] = rank_families(run_of(cases, items))
    [cell] = family.cells
    assert [tile.label for tile in cell.tiles] == labels
