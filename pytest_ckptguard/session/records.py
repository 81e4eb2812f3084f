"""What the guard and each checkpoint item found. It travels on a report, as only those reach xdist's controller."""

import pickle
from collections.abc import Sequence
from typing import NamedTuple

import pytest

from pytest_ckptguard.checkpoints.faults.groups import BOTH_MODES
from pytest_ckptguard.checkpoints.items.findings import Findings
from pytest_ckptguard.settings.baseline import BaselineKey
from pytest_ckptguard.support.results import Finding, ItemResult
from pytest_ckptguard.workers.protocol.addresses import Address

SAME_RESULT = f"{BOTH_MODES}/same-result"
_ATTRIBUTE = "ckptguard_record"


class ItemRecord(NamedTuple):
    """The result of one checkpoint item."""

    key: BaselineKey
    result: ItemResult
    findings: Findings | None = None  # None where the cases were not judged
    fixed: Sequence[str] = ()  # the baseline's cases that are no gap any more
    function_id: str = ""  # the node id without the plugin's parameters
    address: Address | None = None
    cases_option: Sequence[str] = ()  # the marker's `cases`
    shows_detail: bool = True  # the run is small or verbose enough to show each failure


class GuardRecord(NamedTuple):
    """The result of the source guard."""

    findings: list[Finding]
    problems: list[str]
    is_whole: bool  # every entry of the boundary matched


def attach(report: pytest.TestReport, record: ItemRecord | GuardRecord) -> None:
    # As text, since other plugins write reports out as JSON.
    setattr(report, _ATTRIBUTE, pickle.dumps(record).decode("latin-1"))


def detach(report: pytest.TestReport) -> ItemRecord | GuardRecord | None:
    """Take the record off a report, which the terminal keeps to the end of the run."""
    text = vars(report).pop(_ATTRIBUTE, None)
    return pickle.loads(text.encode("latin-1")) if text else None
