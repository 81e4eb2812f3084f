"""What to do: each cause's remedy, the advice that follows the causes, and the one next command."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_ckptguard.checkpoints.faults.groups import REFERENCES_GROUP
from pytest_ckptguard.guard.paths import installed_name
from pytest_ckptguard.guard.rules import ASSERT as ASSERT_RULE
from pytest_ckptguard.reports.cases import TENSOR_GROUPS, distinct, grouped, has_role, is_of_program, new_gaps
from pytest_ckptguard.reports.causes import Cause
from pytest_ckptguard.reports.commands import on_folder, quote, rerun, with_options
from pytest_ckptguard.reports.remedies import ASSERT, WITH_CONTRACT, WITHOUT_CONTRACT
from pytest_ckptguard.reports.words import families
from pytest_ckptguard.support.results import CaseResult, Run
from pytest_ckptguard.support.text import counted
from pytest_ckptguard.support.verdicts import Verdict

_READER_GROUPS = ("file", "header", "index")
_READ_BY_VALIDATOR = (".safetensors", ".gguf", ".ftw")
_DEFAULT_ERRORS = ["ValueError"]


class Advice(NamedTuple):
    """A sentence, and the commands or lines of code that it leads to."""

    text: str
    lines: Sequence[str] = ()


class Adviser:
    """Gives the advice that fits one run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        read = {part.family for part in run.parts if part.path.endswith(_READ_BY_VALIDATOR)}
        self._unread = {part.family for part in run.parts} - read  # their weights are in a format such as ONNX
        # A program cannot call the validator, and a loader may be calling it already.
        self._no_use_for_validator = self._unread | {
            case.family
            for case in run.cases
            if is_of_program(case) or (case.error == "MalformedCheckpoint" and case.group in TENSOR_GROUPS)
        }
        self._validating = {case.family for case in run.cases if case.error == "MalformedCheckpoint"}
        self._with_references = {case.family for case in run.cases if case.group == REFERENCES_GROUP}

    def fix(self, cause: Cause) -> str:
        """Say what to change in the loader."""
        if cause.defect is not ASSERT:
            return cause.defect.remedy
        files = sorted({place.where.rpartition(":")[0] for place in cause.places()})
        own = [file for file in files if not installed_name(file)]
        if files and not own:
            return "The assert is an installed library's: report it there, and check before you call the library."
        if own and self._run.run_command:  # there are no settings that name the files
            return f"Run `ckptguard fix {' '.join(map(quote, own[:3]))}`, which turns asserts into raises."
        return cause.defect.remedy

    def remedy(self, cause: Cause) -> str:
        """Return the fix with its alternatives, for a reader who sees this cause alone."""
        sentences = [self.fix(cause)]
        if self._suits_validator(cause):
            sentences.append(f"Or call `{cause.defect.validator}` before the load.")
        refusals = _refusal_classes(cause.cases)
        if refusals:
            sentences.append(f"To count its errors as refusals, set `{self._errors_line(cause.cases, refusals)}`.")
        return " ".join(sentences)

    def on_errors(self, causes: Sequence[Cause]) -> Advice | None:
        """Offer the line that makes refusals of the errors which were raised on purpose."""
        gaps = [case for cause in causes for case in cause.cases]
        refusals = _refusal_classes(gaps)
        if not refusals:
            return None
        covered = [case for case in gaps if case.verdict == Verdict.WRONG_ERROR and case.refusal_class in refusals]
        line = self._errors_line(covered, refusals)
        text = f"{counted(distinct(covered), 'case')} raised a deliberate error. To count those as refusals, "
        if self._run.run_command:
            command = with_options(self._run, " ".join(f"--error {name}" for name in refusals))
            return Advice(f"{text}use this command, or this line in the settings:", [command, line])
        is_default = self._declared(covered) == _DEFAULT_ERRORS
        return Advice(text + ("set:" if is_default else "replace your `errors` with:"), [line])

    def after_causes(self, causes: Sequence[Cause]) -> list[Advice]:
        """Return what is said once for all of ``causes``."""
        return list(filter(None, (self._reader_hint(), self._reference(causes), self._validator(causes))))

    def next_command(self, causes: Sequence[Cause]) -> Advice | None:
        """Choose the one command to run next, or None where there is nothing new to mend."""
        run = self._run
        look = None
        if causes:
            look = Advice("Next, look at one case of the worst cause:", [rerun(causes[0].example(), run)])
            if causes[0].example().verdict == Verdict.CHANGED:
                return look
        if any(found.rule == ASSERT_RULE and not found.known and not installed_name(found.path) for found in run.guard):
            return Advice("Next, turn the asserts into raises:", [on_folder("ckptguard fix", run.settings_folder)])
        asserts = (place.where for cause in causes if cause.defect is ASSERT for place in cause.places())
        has_own_asserts = not all(map(installed_name, asserts))
        if has_own_asserts and run.guard_ran and not (run.guard or run.coverage_ran or run.run_command):
            command = with_options(run, "--ckptguard-coverage")
            return Advice("Next, find the asserts that lie outside the boundary:", [command])
        if not run.run_command and self._needs_contract(causes[:1]) and self._validating.isdisjoint(causes[0].families):
            return Advice("Next, write the contracts that the validator needs:", ["ckptguard learn"])
        failed = sorted(item.test for item in run.items if item.outcome == "failed")
        if not look and failed and len(run.items) > 1 and not run.run_command:
            command = f"{run.command} {quote(run.test_prefix + failed[0])}"
            return Advice("Next, look at one test that failed:", [command])
        return look

    def needs_reference(self, cause: Cause) -> bool:
        """Tell whether the fix could refuse a valid model: it adds a check where a checkpoint loads today."""
        loading = {case.family for case in cause.cases if case.verdict == Verdict.ACCEPTED}
        return bool(cause.defect.fault and loading - self._with_references)

    def _reference(self, causes: Sequence[Cause]) -> Advice | None:
        names = [name for cause in causes if self.needs_reference(cause) for name in cause.families]
        if not names:
            return None
        opening = "Add a reference first: a published model that must still load after each new check."
        names = [name for name in names if name not in self._unread and name not in self._with_references]
        if self._run.run_command or not names:  # there are no settings, or no snapshots of the format
            return Advice(opening)
        command = f"ckptguard snapshot hf://ORG/NAME {quote(f'tests/references/{names[0]}/NAME.json')}"
        if self._with_references:
            return Advice(f"{opening} Save it where the setting `references` finds it:", [command])
        return Advice(f'{opening} Set `references = "tests/references/{{family}}/*"`, and run:', [command])

    def _validator(self, causes: Sequence[Cause]) -> Advice | None:
        run, covered = self._run, [cause for cause in causes if self._suits_validator(cause)]
        if not covered:
            return None
        share = "every cause above" if len(covered) == len(causes) else f"{len(covered)} of the {len(causes)} causes"
        opening = f"The validator is made for {share}."
        import_line = "from pytest_ckptguard.validator import validate  # or: ckptguard vendor"
        if not self._needs_contract(covered):
            return Advice(f"{opening} Begin the loader with:", [import_line, WITHOUT_CONTRACT])
        names = {family for cause in covered for family in cause.families}
        if names <= self._validating:
            return Advice(
                f"{opening} The loader calls it, but no contract refuses a tensor. Pass one from `ckptguard learn`, "
                "and if that has proposals, review them and run `ckptguard learn --accept`."
            )
        contract = json.dumps(run.contracts.replace("{family}", min(names)), ensure_ascii=False)
        if len(names) > 1 and "{family}" in run.contracts:
            contract = f'f"{run.contracts}"'
        commands = "`ckptguard init` and `ckptguard learn`" if run.run_command else "`ckptguard learn`"
        text = f"{opening} Run {commands}, and begin the loader with:"
        return Advice(text, [import_line, f"validate(path, {contract})  # in a package, join it to __file__"])

    def _suits_validator(self, cause: Cause) -> bool:
        return bool(cause.defect.validator and set(cause.families) - self._no_use_for_validator)

    def _needs_contract(self, causes: Sequence[Cause]) -> bool:
        return any(cause.defect.validator == WITH_CONTRACT and self._suits_validator(cause) for cause in causes)

    def _declared(self, cases: Iterable[CaseResult]) -> list[str]:
        tests = {case.test for case in cases}
        names = (
            name
            for item in sorted(self._run.items, key=lambda item: item.test)
            if item.test in tests
            for name in item.errors
        )
        return list(dict.fromkeys(names)) or _DEFAULT_ERRORS

    def _errors_line(self, cases: Iterable[CaseResult], refusals: Sequence[str]) -> str:
        return f"errors = {json.dumps(list(dict.fromkeys([*self._declared(cases), *refusals])), ensure_ascii=False)}"

    def _reader_hint(self) -> Advice | None:
        """Name the groups that suit a loader which accepted every tensor and config case."""
        run = self._run
        model_cases = (case for case in run.cases if case.group in (*TENSOR_GROUPS, "config") and has_role(case))
        by_loader = grouped(model_cases, lambda case: (case.test.partition("[")[0], case.family))
        tried = {item.family for item in run.items if item.group == "config"}
        readers = [name for (_, name), cases in by_loader.items() if name in tried and _accepts_everything(cases)]
        if not readers:
            return None
        names = families(readers)
        text = (
            f"The loader{f' of {names}' if names else ''} accepts every tensor and config case. "
            "If it is a reader that knows no model, these groups suit it:"
        )
        if run.run_command:
            flags = " ".join(f"--group {name}" for name in (*_READER_GROUPS, "contents"))
            without_groups = re.sub(r" --group \S+(?=.*\{options\})", "", run.run_command)
            return Advice(text, [with_options(run._replace(run_command=without_groups), flags)])
        markers = [
            f"@pytest.mark.malformed_checkpoints(groups={json.dumps(_READER_GROUPS)})",
            '@pytest.mark.valid_variants(groups=["valid", "contents"])',
        ]
        return Advice(text, markers)


def _accepts_everything(cases: Sequence[CaseResult]) -> bool:
    """A selection of one group or case says too little about the loader."""
    is_whole = {case.group for case in cases} >= TENSOR_GROUPS
    return (
        is_whole and bool(new_gaps(cases)) and all(case.verdict in (Verdict.ACCEPTED, Verdict.UNUSED) for case in cases)
    )


def _refusal_classes(gaps: Iterable[CaseResult]) -> list[str]:
    """Return the classes that were mostly raised on purpose. One such as RuntimeError may also come by chance."""
    by_error = grouped((case for case in gaps if case.verdict == Verdict.WRONG_ERROR), lambda case: case.error)
    names: Counter[str] = Counter()
    for cases in by_error.values():
        deliberate = [case.refusal_class for case in cases if case.refusal_class]
        if 2 * len(deliberate) > len(cases):
            names.update(deliberate)
    return sorted(names, key=lambda name: (-names[name], name))
