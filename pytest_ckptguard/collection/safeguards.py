"""Fail a marked test that would otherwise pass, or be skipped, without having checked anything."""

from collections.abc import Generator

import pytest

from pytest_ckptguard import pytest_internals
from pytest_ckptguard.collection.item_spec import spec_of
from pytest_ckptguard.collection.run_config import RunConfig
from pytest_ckptguard.collection.twins import can_run_optimized, is_twin
from pytest_ckptguard.errors import HOW_TO_SKIP
from pytest_ckptguard.markers import CHECKPOINT_MARKERS


class Safeguards:
    """The hooks that look at twins and checkpoint items as they are set up."""

    def __init__(self, run: RunConfig, is_worker: bool) -> None:
        self._run = run
        self._is_worker = is_worker

    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_in_parent(self, item: pytest.Item) -> None:
        spec = spec_of(item)
        if self._is_worker or self._run.lists_only or (spec and spec.skip):
            return
        if is_twin(item) and not can_run_optimized(item):
            pytest.skip(f"not run under python -O, where the checks of a {type(item).__name__} could be removed")
        if is_twin(item):
            pytest.fail("another plugin has taken over this twin, so it would not run under python -O", pytrace=False)
        if spec and not self._run.has_debugger:
            pytest.fail("another plugin has taken over this test, so its cases would not run", pytrace=False)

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
            if spec_of(item):
                return None
        except pytest.skip.Exception as skip:
            if pytest_internals.is_importorskip(skip):
                problem = f"a fixture {skip}, so nothing was checked. {HOW_TO_SKIP}"
            elif pytest_internals.has_empty_parameter_set(item):
                problem = f"the test has no case: it {skip}"
            else:
                raise
        pytest.fail(problem, pytrace=False)
