"""Compare what the valid checkpoint loads as under ``python`` and under ``python -O``.

Within one mode every result is compared with the control's, so an assert with a side effect would go unnoticed. The
two items of a pair may run in different xdist workers, so this happens when the run ends.
"""

import time
from collections.abc import Iterator, Sequence

from pytest_ckptguard.checkpoints.faults.groups import BOTH_MODES
from pytest_ckptguard.checkpoints.items.findings import CheckpointRequest, Conclusion, Findings
from pytest_ckptguard.session.conclusions import compare_with_baseline
from pytest_ckptguard.session.records import SAME_RESULT, ItemRecord
from pytest_ckptguard.settings.baseline import Baseline
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support.patterns import matches_any
from pytest_ckptguard.support.results import NORMAL, OPTIMIZED, CaseResult, ItemResult
from pytest_ckptguard.support.text import printable
from pytest_ckptguard.support.verdicts import Verdict
from pytest_ckptguard.workers.parent.controller import POLL, WorkerController, WorkerUnavailable
from pytest_ckptguard.workers.parent.launcher import Launcher
from pytest_ckptguard.workers.parent.process import WorkerDied
from pytest_ckptguard.workers.protocol import messages

_SECONDS_TO_PREPARE = 120


class ModeComparison:
    """Pairs the controls' results by test and family, and makes a record of each pair that differs."""

    def __init__(self, run: RunConfig, baseline: Baseline, first_path: Sequence[str]) -> None:
        self.not_compared: dict[str, set[str]] = {}  # families, by the reason
        self._run = run
        self._baseline = baseline
        self._first_path = first_path

    def records(self, records: Sequence[ItemRecord]) -> Iterator[ItemRecord]:
        """Give a record for each pair that differs, or that the baseline lists and that no longer does."""
        pairs: dict[tuple[str, str], dict[str, ItemRecord]] = {}
        for record in records:
            if record.findings and (record.findings.control_digest or record.findings.why_no_digest):
                pairs.setdefault((record.key.function, record.key.family), {}).setdefault(record.key.mode, record)
        programs = {
            record.key.function
            for record in records
            if record.findings and any(case.error == "ProgramRefused" for case in record.findings.cases)
        }
        for (function, family), pair in pairs.items():
            if self._run.case_patterns or matches_any(self._run.settings.ignore_for(family), SAME_RESULT):
                continue
            if len(pair) == 1:
                if function not in programs:  # a program has no second mode
                    self.not_compared.setdefault("only one mode ran", set()).add(family)
                continue
            difference = self._compare(pair[NORMAL], pair[OPTIMIZED])
            if difference:
                yield difference

    def _compare(self, normal: ItemRecord, twin: ItemRecord) -> ItemRecord | None:
        first, second = (record.findings or Findings() for record in (normal, twin))
        why = first.why_no_digest or second.why_no_digest
        key = twin.key._replace(group=BOTH_MODES)
        test = f"{normal.result.test.partition('[')[0]}[{printable(key.family)}-{BOTH_MODES}]"
        cases = []
        if not why and first.control_digest != second.control_digest:
            again = self._load_in_new_worker(normal)
            if again and again.control_digest == first.control_digest:
                cases = [self._changed(test, key.family, again)]
            else:
                why = "the result differs between processes, as it does with a checkpoint of unseeded random values"
        if why:
            self.not_compared.setdefault(why, set()).add(key.family)
            return None

        cases, fixed = compare_with_baseline(cases, self._baseline.gaps.get(key, {}), is_whole=True)
        if not cases and not fixed:
            return None
        outcome, reason = "xfailed" if any(case.gap for case in cases) else "passed", None
        if fixed and not self._run.updates_baseline:
            outcome, reason = (
                "failed",
                f"the baseline lists {SAME_RESULT}, which is fixed; run with --ckptguard-update-baseline",
            )
        elif cases and cases[0].gap and not cases[0].known and not self._run.updates_baseline:
            outcome, reason = "failed", printable(f"{cases[0].description}: {cases[0].detail}")
        result = ItemResult(test, key.family, BOTH_MODES, OPTIMIZED, outcome, reason)
        return ItemRecord(key, result, Findings(cases), fixed)

    def _changed(self, test: str, family: str, findings: Findings) -> CaseResult:
        places = [f"{path}:{line}" for path, line in findings.suspects]
        detail = "look for an assert with a side effect, or code that reads __debug__"
        if places:
            detail = f"python -O removes the assert at {', '.join(places[:3])}, and with it the call in its condition"
        return CaseResult(
            test=test,
            family=family,
            group=BOTH_MODES,
            case=SAME_RESULT,
            mode=OPTIMIZED,
            verdict=Verdict.CHANGED,
            description="the valid checkpoint loads with another result under python -O",
            subject=SAME_RESULT,
            site=places[0] if places else None,
            where=places[0] if places else None,
            detail=detail,
            difference="the result is not the same under python and python -O",
            gap=Verdict.CHANGED in self._run.settings.failing_verdicts,
        )

    def _load_in_new_worker(self, record: ItemRecord) -> Findings | None:
        """Load the control once more in the normal mode, to tell a difference of modes from one of processes."""
        if record.address is None:
            return None
        file = record.address.function[0]
        task = messages.Task(record.address, (file, None, ""), None, CheckpointRequest(only_control=True))
        seconds = _SECONDS_TO_PREPARE + 2 * self._run.settings.timeout
        launcher = Launcher(self._run, [], self._first_path)
        worker = WorkerController(launcher, NORMAL, [file], seconds)
        findings = None
        try:
            process = worker.begin(task, (), {}, may_pause=False)
            deadline = time.monotonic() + seconds
            while not isinstance(message := process.receive(POLL), messages.Done) and time.monotonic() < deadline:
                if isinstance(message, Findings):
                    findings = message
                    process.send(Conclusion("passed"))
                elif isinstance(message, messages.NeedParameters):
                    process.send(messages.Parameters(None))
        except (WorkerDied, WorkerUnavailable):
            pass
        finally:
            worker.replace()
            launcher.close()
        return findings
