"""Run this file as a script to bring docs/faults.md up to date."""

from pathlib import Path

from pytest_ckptguard.checkpoints.faults.table import faults_of, render_table
from pytest_ckptguard.formats.registry import BUILT_IN

PAGE = Path(__file__).parents[3] / "docs" / "faults.md"
MARK = "<!-- The rest is generated: python tests/checkpoints/faults/test_fault_table.py -->\n"


def current_page():
    return f"{PAGE.read_text('utf-8').partition(MARK)[0]}{MARK}\n{render_table(markdown=True)}"


def test_every_form_says_who_publishes_it():
    rules = [rule for known in BUILT_IN for rule in known.rules.get("forms", ())]
    assert [form.name for form in (*faults_of("forms"), *rules) if not form.published_by] == []


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == current_page(), "run: python tests/checkpoints/faults/test_fault_table.py"


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8", newline="\n")
