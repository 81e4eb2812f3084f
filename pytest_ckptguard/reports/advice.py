"""What to do about a whole run: the remedy that comes before all others, hints, and the one next command."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from pytest_ckptguard.checkpoints.faults.groups import REFERENCES_GROUP
from pytest_ckptguard.reports.cases import TENSOR_GROUPS, grouped, has_role, new_gaps
from pytest_ckptguard.reports.causes import Cause, unread_families
from pytest_ckptguard.reports.commands import on_folder, quote, rerun, with_options
from pytest_ckptguard.reports.remedies import ASSERT, WITH_CONTRACT, WITHOUT_CONTRACT
from pytest_ckptguard.reports.words import families
from pytest_ckptguard.support.results import CaseResult, Run
from pytest_ckptguard.support.verdicts import Verdict

_READER_GROUPS = ("file", "header", "index")


class Advice(NamedTuple):
    """A sentence, and the commands or lines of code that it leads to."""

    text: str
    lines: Sequence[str] = ()


def first_remedies(run: Run, causes: Sequence[Cause]) -> list[Advice]:
    """Return what stands before the list of ``causes``: add a reference, and then the validator where it helps."""
    if not causes:
        return []
    names = {family for cause in causes for family in cause.families}
    advice = [_reference(run, names)]
    covered = [cause for cause in causes if cause.suits_validator(run)]
    if covered:
        share = "every cause below" if covered == list(causes) else f"{len(covered)} of the run's {len(causes)} causes"
        advice.append(_validator(run, names, share, _needs_contract(run, covered)))
    return advice


def _reference(run: Run, names: set[str]) -> Advice:
    if run.run_command or names <= unread_families(run):  # there are no settings, or no snapshots of the format
        return Advice("Add a reference first: a published model that you load again after every fix.")
    if names <= {case.family for case in run.cases if case.group == REFERENCES_GROUP}:
        return Advice("Add a reference first for any published model that must go on loading and has none yet.")
    setting = '`references = "tests/references/{family}/*"`'
    folder = f"tests/references/{min(names) if len(names) == 1 else 'FAMILY'}"
    return Advice(
        f"Add a reference first: a published model that must still load after every fix. Set {setting}, and run:",
        [f"ckptguard snapshot hf://ORG/NAME {quote(f'{folder}/NAME.json')}"],
    )


def _validator(run: Run, names: set[str], share: str, needs_contract: bool) -> Advice:
    opening = f"Then use the validator, which is made for {share}."
    import_line = "from pytest_ckptguard.validator import validate  # or: ckptguard vendor"
    if not needs_contract:
        return Advice(f"{opening} Begin the loader with:", [import_line, WITHOUT_CONTRACT])
    contract = json.dumps(run.contracts.replace("{family}", min(names)), ensure_ascii=False)
    if len(names) > 1 and "{family}" in run.contracts:
        contract = f'f"{run.contracts}"'
    commands = "`ckptguard init` and `ckptguard learn`" if run.run_command else "`ckptguard learn`"
    text = f"{opening} Run {commands}, and begin the loader with:"
    return Advice(text, [import_line, f"validate(path, {contract})"])


def _needs_contract(run: Run, causes: Sequence[Cause]) -> bool:
    return any(cause.defect.validator == WITH_CONTRACT and cause.suits_validator(run) for cause in causes)


def reader_hint(run: Run) -> Advice | None:
    """Name the groups that suit a loader which accepted every tensor and config case."""
    model_cases = (case for case in run.cases if case.group in (*TENSOR_GROUPS, "config") and has_role(case))
    by_loader = grouped(model_cases, lambda case: (case.test.partition("[")[0], case.family))
    readers = [family for (_, family), cases in by_loader.items() if _accepts_everything(cases)]
    if not readers:
        return None
    names = families(readers)
    text = (
        f"The loader{f' of {names}' if names else ''} accepts every tensor and config case. "
        "If it is a reader that knows no model, these groups suit it:"
    )
    if run.run_command:
        return Advice(text, [with_options(run, " ".join(f"--group {name}" for name in (*_READER_GROUPS, "contents")))])
    malformed = ", ".join(f'"{name}"' for name in _READER_GROUPS)
    return Advice(
        text,
        [
            f"@pytest.mark.malformed_checkpoints(groups=[{malformed}])",
            '@pytest.mark.valid_variants(groups=["valid", "contents"])',
        ],
    )


def _accepts_everything(cases: Sequence[CaseResult]) -> bool:
    """A selection of one group or case says too little about the loader."""
    is_whole = {case.group for case in cases} >= TENSOR_GROUPS
    return (
        is_whole and bool(new_gaps(cases)) and all(case.verdict in (Verdict.ACCEPTED, Verdict.UNUSED) for case in cases)
    )


def next_command(run: Run, causes: Sequence[Cause]) -> Advice | None:
    """Choose the one command to run next, or None where there is nothing new to mend."""
    if any(finding.rule == "assert" and not finding.known for finding in run.guard):
        return Advice("Next, turn the asserts into raises:", [on_folder("ckptguard fix", run.settings_folder)])
    has_asserts = any(cause.defect is ASSERT for cause in causes)
    if has_asserts and run.guard_ran and not (run.guard or run.coverage_ran or run.run_command):
        command = with_options(run, "--ckptguard-coverage")
        return Advice("Next, find the asserts that lie outside the boundary:", [command])
    if not run.run_command and _needs_contract(run, causes):
        return Advice("Next, write the contracts that the validator needs:", ["ckptguard learn"])
    if causes:
        return Advice("Next, look at one case of the largest cause:", [rerun(causes[0].example(), run)])
    failed = sorted(item.test for item in run.items if item.outcome == "failed")
    if failed and len(run.items) > 1 and not run.run_command:
        return Advice("Next, look at one test that failed:", [f"{run.command} {quote(run.test_prefix + failed[0])}"])
    return None
