import re
from pathlib import Path

from guard_projects import findings_in, rewritten

from pytest_ckptguard.guard import source
from pytest_ckptguard.guard.fix.rewrite import MAX_DEPTH

PAGE = (Path(__file__).parents[2] / "docs/guard.md").read_text(encoding="utf-8")
WAIVED, BEFORE, AFTER = re.findall(r"(?s)```python\n(.*?)```", PAGE)


def test_the_waiver_waives(tmp_path):
    assert findings_in(tmp_path, WAIVED) == []


def test_the_fixer_writes_what_the_page_shows():
    assert rewritten(BEFORE).text == AFTER


def test_the_stated_limits_are_the_real_ones():
    limits = (
        f"{source.MAX_BYTES >> 20} MiB",
        f"{source.MAX_TOKENS:,}",
        f"{source.MAX_NEWER_TOKENS:,}",
        f"{MAX_DEPTH} levels",
    )
    assert [limit for limit in limits if limit not in PAGE] == []
