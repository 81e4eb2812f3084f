"""Compare a checkpoint item's findings with the baseline, and decide how the item ends."""

import os
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_ckptguard.checkpoints.faults.groups import group_named
from pytest_ckptguard.checkpoints.items.findings import CheckpointRequest, Conclusion, Findings
from pytest_ckptguard.checkpoints.items.item_spec import function_of, mode_of, spec_of
from pytest_ckptguard.session.records import ItemRecord, attach
from pytest_ckptguard.settings.baseline import Baseline, BaselineKey
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.files import display_path
from pytest_ckptguard.support.results import TWIN_SUFFIX, CaseResult, ItemResult, Run
from pytest_ckptguard.support.text import counted, printable
from pytest_ckptguard.support.verdicts import Verdict
from pytest_ckptguard.workers.protocol.addresses import Address

if TYPE_CHECKING:
    from pytest_ckptguard.checkpoints.engine.loads import LoadMonitor

_MAX_LISTED = 10
# Without these a rerun would not find, import or set up the same test in the same way.
_KEPT_WITH_VALUE = ("-c", "--config-file", "--rootdir", "--confcutdir", "--import-mode", "-o", "--override-ini", "-p")
_KEPT = ("--ckptguard-exhaustive", "--disable-plugin-autoload", "--noconftest")


class ItemConclusions:
    """Concludes each checkpoint item, and puts its record on its last report for the ResultCollector."""

    scratch: Path | None = None

    def __init__(self, run: RunConfig, baseline: Baseline) -> None:
        self._run = run
        self._baseline = baseline
        self._record: ItemRecord | None = None  # of the item that is running
        self._shows_detail = True

    def monitor(self, settings: Settings) -> AbstractContextManager["LoadMonitor"]:
        """Set no limits: an item runs in this process only under a debugger."""
        from pytest_ckptguard.checkpoints.engine.loads import LoadMonitor

        return nullcontext(LoadMonitor())

    def request_for(self, item: pytest.Item) -> CheckpointRequest:
        key = baseline_key(item, self._run, mode_of(item))
        return CheckpointRequest(list(self._baseline.gaps.get(key, ())) if key else ())

    def conclude(self, item: pytest.Item, findings: Findings) -> Conclusion:
        if self._record is None:
            return Conclusion("failed", "another plugin has run this test outside pytest's protocol")
        if findings.usage_error:
            return Conclusion("failed", findings.usage_error)
        known = findings.respelled(self._baseline.gaps.get(self._record.key, {}))
        known = {case: verdict for case, verdict in known.items() if case not in findings.untested}
        cases = [case._replace(test=item.nodeid) for case in findings.cases]  # a worker's id may differ
        cases, fixed = compare_with_baseline(cases, known, is_whole=not self._run.case_patterns)
        if group_named(self._record.key.group).is_recorded:
            cases, fixed = self._with_recorded_forms(cases, fixed, known)
        self._record = self._record._replace(findings=findings._replace(cases=cases), fixed=fixed)

        new = [case for case in cases if case.gap and not case.known]
        if (new or fixed) and not self._run.updates_baseline:
            reason, causes = _failure(cases, new, fixed), self._describe(new, self._record.shows_detail)
            if self._record.shows_detail:
                return Conclusion("failed", reason, [case.case for case in new], causes)
            reason += "".join(f"\n  {title}" for title, _ in causes[:_MAX_LISTED])
            return Conclusion("failed", reason, [case.case for case in new])
        gaps = sum(case.gap for case in cases)
        if gaps:
            return Conclusion("xfailed", f"{counted(gaps, 'known gap')} in {counted(len(cases), 'case')}")
        if all(case.verdict == Verdict.SKIPPED for case in cases):
            return Conclusion("skipped", printable(findings.why_no_case or cases[0].detail or "no case can be built"))
        return Conclusion("passed")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        items = {item.nodeid.removesuffix(TWIN_SUFFIX) for item in session.items if spec_of(item)}
        self._shows_detail = session.config.get_verbosity() > 0 or bool(self._run.case_patterns) or len(items) == 1

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        key, spec, self._record = baseline_key(item, self._run, mode_of(item)), spec_of(item), None
        if key and spec:
            errors = tuple(map(_class_name, spec.errors))
            self._record = ItemRecord(
                key,
                ItemResult(item.nodeid, key.family, key.group, key.mode, "passed", errors=errors),
                function_id=f"{item.nodeid.partition('::')[0]}::{key.function.partition('::')[2]}",
                address=Address.of(item),
                cases_option=spec.cases,
                shows_detail=self._shows_detail,
            )
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        record = self._record
        if record is None or pytest_internals.is_subtest(report):
            return
        is_judged = record.findings is not None
        if report.when == "call" or (not report.passed and record.result.outcome != "failed"):
            outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
            result = record.result._replace(outcome=outcome, reason=_reason(report, is_judged), checked=is_judged)
            self._record = record = record._replace(result=result)
        if report.when == "teardown":
            attach(report, record)

    @cached_property
    def _commands(self) -> Run:
        return run_for_commands(self._run, Run())

    def _with_recorded_forms(
        self, cases: list[CaseResult], fixed: list[str], known: Mapping[str, str]
    ) -> tuple[list[CaseResult], list[str]]:
        """Make a gap of each form that the baseline knows as loaded, and that is declined now."""
        if self._run.updates_baseline:
            return cases, fixed
        for index, case in enumerate(cases):
            # A control of `options` that the loader refuses is skipped, with the error.
            is_declined = case.verdict == Verdict.DECLINED or (case.verdict == Verdict.SKIPPED and case.error)
            if is_declined and known.get(case.case) == Verdict.LOADED:
                detail = "this form loaded when the baseline was recorded"
                cases[index] = case._replace(verdict=Verdict.DECLINED, gap=True, detail=detail)
        # What is on record of a form is no debt that could go stale, unless it is a gap.
        return cases, [case for case in fixed if known[case] in self._run.settings.failing_verdicts]

    def _describe(self, gaps: Sequence[CaseResult], in_full: bool) -> list[tuple[str, str]]:
        """Return the title of each cause of these gaps, with its whole text if that is wanted."""
        from pytest_ckptguard.reports.causes import group_by_cause
        from pytest_ckptguard.reports.failures import describe_cause

        causes = group_by_cause(gaps)
        return [(printable(cause.title), describe_cause(cause, self._commands) if in_full else "") for cause in causes]


def baseline_key(item: pytest.Item, run: RunConfig, mode: str) -> BaselineKey | None:
    """Return what the baseline knows a checkpoint item by, or None for any other item."""
    spec = spec_of(item)
    return spec and BaselineKey(function_of(item, spec, run.settings.root), spec.family, spec.group, mode)


def compare_with_baseline(
    cases: Sequence[CaseResult], known: Mapping[str, str], is_whole: bool
) -> tuple[list[CaseResult], list[str]]:
    """Mark the known gaps, and list the baseline's cases that are no gap any more.

    ``is_whole`` says that no case was filtered out, so that an entry with no case is stale.
    """
    # `unused` stands under the id of a tensor's first case, which a filter may have left out.
    unused = set() if is_whole else {_target(case) for case, verdict in known.items() if verdict == Verdict.UNUSED}
    marked = []
    for case in cases:
        is_known = known.get(case.case) == case.verdict or (
            case.verdict == Verdict.UNUSED and _target(case.case) in unused
        )
        marked.append(case._replace(known=True) if case.gap and is_known else case)
    by_id = {case.case: case for case in marked}

    def is_fixed(case_id: str) -> bool:
        case = by_id.get(case_id)
        return (
            is_whole
            if case is None
            else not case.gap and case.verdict not in (Verdict.SKIPPED, Verdict.LOADED_UNCHECKED)
        )

    return marked, sorted(filter(is_fixed, known))


def run_for_commands(run: RunConfig, result: Run) -> Run:
    """Give a result what a report needs to offer commands that repeat a part of this run."""
    from pytest_ckptguard.reports.commands import quote

    words = ["pytest", "-p", "ckptguard"]
    arguments = map(str, run.config.invocation_params.args)
    for argument in arguments:
        if argument in _KEPT or ("=" in argument and argument.partition("=")[0] in _KEPT_WITH_VALUE):
            words.append(argument)
        elif argument in _KEPT_WITH_VALUE and (value := next(arguments, "ckptguard")) != "ckptguard":
            words += [argument, value]
    if run.started_as_module:
        words[:1] = ["python", "-m", "pytest"]  # which also puts the working folder on the import path
    here = run.config.invocation_params.dir
    folder = display_path(run.config.rootpath, here)
    return result._replace(
        run_command=os.environ.get("CKPTGUARD_RUN_COMMAND", ""),
        contracts=run.settings.contracts,
        settings_folder="." if here.is_relative_to(run.settings.root) else display_path(run.settings.root, here),
        command=" ".join(map(quote, words)),
        test_prefix="" if folder == "." else f"{folder}/",
    )


def _class_name(error: str | type[BaseException]) -> str:
    return error if isinstance(error, str) else f"{error.__module__}.{error.__qualname__}".removeprefix("builtins.")


def _target(case_id: str) -> str:
    return case_id.partition(":")[2]


def _failure(cases: Sequence[CaseResult], new: Sequence[CaseResult], fixed: Sequence[str]) -> str:
    problems = []
    if new:
        tally = ", ".join(f"{count} {verdict}" for verdict, count in Counter(gap.verdict for gap in new).most_common())
        problems.append(f"{len(new)} of {counted(len(cases), 'case')} failed: {tally}")
    if fixed:
        listed = "".join(f"\n  {printable(case)}" for case in fixed[:_MAX_LISTED])
        problems.append(
            f"the baseline lists {counted(len(fixed), 'gap')} that this run found fixed or gone; "
            f"run with --ckptguard-update-baseline to take out:{listed}"
        )
    return "\n".join(problems)


def _reason(report: pytest.TestReport, is_judged: bool) -> str | None:
    if report.passed:
        return None
    if hasattr(report, "wasxfail") and is_judged:
        return report.wasxfail.removeprefix("reason: ") or None
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return crash.message.removeprefix("Failed: ") if crash else report.longreprtext
