import re
from pathlib import Path

import pytest
from guard_projects import findings_in, rewritten

PAGE = (Path(__file__).parents[2] / "docs/guard.md").read_text(encoding="utf-8")
WAIVED, BEFORE, AFTER = re.findall(r"(?s)```python\n(.*?)```", PAGE)


def test_the_waiver_waives(tmp_path):
    assert findings_in(tmp_path, WAIVED) == []


def test_the_fixer_writes_what_the_page_shows():
    assert rewritten(BEFORE).text == AFTER


def stated(limit):
    """Return the number in the row of the page's table that has this name."""
    [number] = re.findall(rf"(?m)^\| {re.escape(limit)} \| ([\d,]+)", PAGE)
    return int(number.replace(",", ""))


def test_a_file_of_the_stated_size_is_read_and_a_larger_one_is_not(tmp_path):
    largest = b"assert x\n#".ljust(stated("size") * 2**20, b"-")
    assert [found.rule for found in findings_in(tmp_path, largest)] == ["assert"]
    assert [found.rule for found in findings_in(tmp_path, largest + b"-")] == ["unreadable"]


@pytest.mark.parametrize(
    ("limit", "opening"),
    [("tokens", b"assert x\n"), ("tokens, in syntax newer than the running Python", b"assert x\nnewer syntax\n")],
)
def test_a_file_past_the_stated_tokens_is_refused_for_that_limit(tmp_path, limit, opening):
    [found] = findings_in(tmp_path, opening + b"x," * (stated(limit) // 2))
    assert found.rule == "unreadable"
    assert f" {stated(limit):,} tokens" in found.detail


def test_the_fixer_stops_at_the_stated_depth():
    depth = stated("nesting of an assert that `fix` rewrites")
    assert rewritten(f"assert {'-' * (depth - 5)}x\n").fixed
    assert [reason for _, reason in rewritten(f"assert {'-' * depth}x\n").left] == [
        f"it is nested more than {depth} levels deep"
    ]
