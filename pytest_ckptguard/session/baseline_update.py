"""Record a run's findings and gaps in the baseline, for --ckptguard-update-baseline."""

from collections.abc import Sequence
from pathlib import Path

from pytest_ckptguard.checkpoints.faults.groups import group_named
from pytest_ckptguard.session.records import GuardRecord, ItemRecord
from pytest_ckptguard.settings.baseline import RECORDED_VERDICTS, Baseline, BaselineKey
from pytest_ckptguard.support.verdicts import Verdict


def update_baseline(
    path: Path, guard: GuardRecord | None, records: Sequence[ItemRecord], stale: Sequence[BaselineKey]
) -> None:
    """Change only what this run has tested. The file is read afresh, since another run may have updated it."""
    with Baseline.updating(path) as baseline:
        if guard and guard.is_whole:
            baseline.replace_findings(guard.findings)
        for key in stale:
            baseline.gaps.pop(key, None)
        for record in records:
            baseline.gaps[record.key] = _updated(baseline.gaps.get(record.key, {}), record)


def _updated(entries: dict[str, str], record: ItemRecord) -> dict[str, str]:
    """Return an item's entries in the baseline after this run. Forms are recorded whether or not they are gaps."""
    if record.findings is None:
        return entries
    updated = {
        case: verdict for case, verdict in record.findings.respelled(entries).items() if case not in record.fixed
    }
    for case in record.findings.cases:
        if case.gap:
            if not case.known:
                updated[case.case] = case.verdict
        elif group_named(case.group).is_recorded:
            if case.verdict in RECORDED_VERDICTS:
                updated[case.case] = case.verdict
            elif case.verdict == Verdict.LOADED_UNCHECKED and updated.get(case.case) in (None, Verdict.DECLINED):
                updated[case.case] = Verdict.LOADED  # a gap on record stays, since nothing shows that it is fixed
            elif case.error and updated.get(case.case) == Verdict.LOADED:  # a control that is now refused
                updated[case.case] = Verdict.DECLINED
    return updated
