"""Fail a test that has a checkpoint marker and would load no checkpoint."""

from collections.abc import Generator

import pytest

from pytest_ckptguard.errors import HOW_TO_SKIP
from pytest_ckptguard.plugin import CHECKPOINT_MARKERS
from pytest_ckptguard.plugin.assignment import assignment_of


class CheckpointSafeguards:
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        mark = next((mark for mark in item.iter_markers() if mark.name in CHECKPOINT_MARKERS), None)
        if mark is None:
            return (yield)
        problem = (
            f"{mark.name} has no effect here, so no checkpoint was tested. Put it on a plain pytest function, "
            "class or module: not on a unittest class or a parameter, nor added after collection"
        )
        try:
            yield
            if assignment_of(item):
                return None
        except pytest.skip.Exception as skip:
            if str(skip).startswith("could not import"):  # the words of importorskip
                problem = f"a fixture {skip}, so nothing was checked. {HOW_TO_SKIP}"
            elif str(skip).startswith("got empty parameter set"):
                problem = f"the test has no case: it {skip}"
            else:
                raise
        pytest.fail(problem, pytrace=False)
