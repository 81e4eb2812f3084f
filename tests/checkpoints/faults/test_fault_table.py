"""Run this file as a script to bring docs/faults.md up to date."""

from pathlib import Path

from case_runner import cases_of, copy_of
from reference_loader import small_model

from pytest_ckptguard.checkpoints.faults.groups import GROUPS
from pytest_ckptguard.checkpoints.faults.table import render_table

PAGE = Path(__file__).parents[3] / "docs" / "faults.md"
MARK = "<!-- The rest is generated: python tests/checkpoints/faults/test_fault_table.py -->\n"


def current_page():
    return f"{PAGE.read_text('utf-8').partition(MARK)[0]}{MARK}\n{render_table(markdown=True)}"


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == current_page(), "run: python tests/checkpoints/faults/test_fault_table.py"


def test_the_plain_table_lists_every_fault_that_runs_under_its_group(tmp_path):
    sections = [section.splitlines() for section in render_table().split("\n\n")]
    listed = {(title.split()[0].rstrip(":"), row.split()[0]) for title, *rows in sections for row in rows}
    cases = cases_of(copy_of(small_model(), tmp_path), *GROUPS)
    assert {(case.group, case.fault) for case in cases.values()} <= listed


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8", newline="\n")
