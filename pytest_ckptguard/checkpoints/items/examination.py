"""Examine one checkpoint item: choose its cases, have the engine run them, and make its findings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_ckptguard.checkpoints.engine.added_tensors import judge_added_tensors
from pytest_ckptguard.checkpoints.engine.form_outputs import FormRunner, with_visible_weights
from pytest_ckptguard.checkpoints.engine.keep import keep_case
from pytest_ckptguard.checkpoints.engine.loads import Loads, NotJudged
from pytest_ckptguard.checkpoints.engine.option_runner import OptionRunner
from pytest_ckptguard.checkpoints.engine.outcome import MAX_MESSAGE
from pytest_ckptguard.checkpoints.engine.runner import CaseRunner, FormNotTaken, JudgedCase, LoaderFacts
from pytest_ckptguard.checkpoints.engine.selection import CaseSelection
from pytest_ckptguard.checkpoints.engine.written_files import written_files
from pytest_ckptguard.checkpoints.faults.case import Case, MustCompute, MustMatch, Plan
from pytest_ckptguard.checkpoints.faults.groups import GROUPS, Compared, Group
from pytest_ckptguard.checkpoints.items.findings import CheckpointRequest, Findings
from pytest_ckptguard.checkpoints.items.item_spec import CheckpointItemSpec, function_of, mode_of
from pytest_ckptguard.checkpoints.parts.discovery import Discovery
from pytest_ckptguard.guard.project_code import project_code
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.results import NORMAL, CaseResult
from pytest_ckptguard.support.verdicts import Verdict

if TYPE_CHECKING:
    from pytest_ckptguard.checkpoints.engine.check_coverage import LoadTrace

_COMPUTING = "transformers computes the reference"
_NOT_COMPARED = "outputs were not compared with those of transformers"
_NO_TOKEN_IDS = (
    f"{_NOT_COMPARED} where a test takes no `token_ids`, so a loader that computes another model would pass. "
    "To compare them, give the test or the loader's function the argument `token_ids`, and return the logits"
)
_NO_OPTIONS = f"{_NOT_COMPARED} where a test leaves out the group `options` of the marker valid_variants"


class Examination:
    """The run of one checkpoint item, from the choice of its cases to their results."""

    def __init__(
        self,
        item: pytest.Function,
        spec: CheckpointItemSpec,
        run: RunConfig,
        loads: Loads,
        facts: LoaderFacts,
        project: Path | None,
    ) -> None:
        self._item = item
        self._spec = spec
        self._run = run
        self._loads = loads
        self._facts = facts
        self._project = project  # the folder in which a cache may be kept
        self._group = Group(spec.group) if spec.is_fixture else GROUPS[spec.group]
        self._runner = self._own_runner = CaseRunner(loads, facts, spec.group)  # the second keeps the user's weights
        self._unchecked: list[str] = []

    def findings(self, request: CheckpointRequest) -> Findings:
        """Run the item's cases, or do the smaller job that the parent asks for."""
        if request.only_control:
            if request.claims:
                self._facts.result = None  # it is loaded anew, to see whether other workers' cases disturb it
            trace = self._start_trace() if request.is_traced else None
            with written_files() if request.claims else nullcontext(set[str]()) as written:
                result = self._runner.control_result()
            suspects = trace.asserts_with_effects(self._item.path) if trace else ()
            return Findings(
                control_digest=result.value, why_no_digest=result.why_unread, suspects=suspects, written=sorted(written)
            )
        if not self._compares_forms_by_outputs:
            return self._examine(request)
        self._runner.control_result()  # the user's own checkpoint must load, and the modes are compared by it
        self._runner.find_parts(self._run.settings.parts_for(self._spec.family))
        with with_visible_weights(self._loads) as self._loads:
            self._runner = CaseRunner(self._loads, LoaderFacts(), self._spec.group)
            return self._examine(request)

    @property
    def _compares_forms_by_outputs(self) -> bool:
        is_same_model = self._group.compared in (Compared.EXACTLY, Compared.BY_NUMBERS)
        return self._spec.has_token_ids and self._group.is_valid and is_same_model

    def _examine(self, request: CheckpointRequest) -> Findings:
        run, spec = self._run, self._spec
        discovery = self._runner.find_parts(run.settings.parts_for(spec.family))
        selection = self._selection(discovery)
        needs_reference = self._group.compared is Compared.WITH_REFERENCE
        with self._loads.monitor.awaiting(_COMPUTING) if needs_reference else nullcontext():
            cases, why_no_case = selection.cases(run.case_patterns)
        if request.only_count:
            return Findings(case_count=len(cases))
        line_trace = self._start_trace() if cases and run.traces_checks and mode_of(self._item) == NORMAL else None
        try:
            judged = self._judge(selection.plan, cases) if cases else []
        except FormNotTaken as reason:
            judged, why_no_case = [], str(reason)
        if request.claims:
            return Findings(why_no_digest=self._facts.result.why_unread if self._facts.result else "")
        if needs_reference and not selection.plan.cases:
            self._unchecked += [f"{_NOT_COMPARED}: {why_no_case}"] if spec.has_token_ids else []
        elif not judged and not run.case_patterns and not any(other.cases()[0] for other in self._others(selection)):
            raise NotJudged(f"the family {spec.family!r} has no case at all in this test: {why_no_case}")

        findings = self._findings(judged, selection, request.recorded_cases)._replace(why_no_case=why_no_case)
        if line_trace:
            raised_at = (place for each in judged if each.case.refusal for place in each.outcome.raised_at)
            fired, undeclared, files = line_trace.finish(raised_at, self._item.path)
            findings = findings._replace(fired=fired, undeclared=undeclared, traced_files=files)
        return findings

    def _judge(self, plan: Plan, cases: Sequence[Case]) -> list[JudgedCase]:
        if self._group.compared is Compared.WITH_REFERENCE:
            control = self._runner.control_result()
            if not self._spec.has_token_ids:
                return judge_added_tensors(self._loads, cases, control)
            options = OptionRunner(self._loads, plan)
            judged = options.run(cases)
            self._unchecked += [f"{_NOT_COMPARED}: {options.why_not_compared}"] if options.why_not_compared else []
            self._unchecked += options.left_out
            ignored = self._run.settings.ignore_for(self._spec.family)
            return [each for each in judged if not each.case.is_named_by(ignored)]
        forms = FormRunner(self._loads) if self._compares_forms_by_outputs else None
        if not (forms and forms.has_output):
            return self._runner.run(plan, cases)
        # The very first load was of the user's own weights, so a case that repeats it must have those.
        repeats = [case for case in cases if isinstance(case.expected, MustMatch) and case.expected.is_repeat]
        write = self._facts.workspace.write if self._facts.workspace else plan.control
        judged = forms.run([case for case in cases if case not in repeats])
        return judged + self._own_runner.run(replace(plan, control=write), [replace(c, write=write) for c in repeats])

    def _selection(self, discovery: Discovery) -> CaseSelection:
        run, spec = self._run, self._spec
        value = pytest_internals.fixture_value(self._item, spec.group) if spec.is_fixture else None
        workspace = self._loads.workspace
        return CaseSelection(
            workspace,
            discovery,
            run.settings,
            spec.family,
            spec.group,
            run.exhaustive,
            spec.cases,
            value,
            spec.is_fixture,
            spec.has_token_ids,
            self._project,
        )

    def _others(self, selection: CaseSelection) -> Iterator[CaseSelection]:
        """Give the selections of the marker's other groups. A fixture's is good for its id alone."""
        for name in self._spec.other_fixtures:
            yield replace(selection, group=name, is_fixture=True, fixture_value=selection.workspace.layout.path)
        for group in self._spec.other_groups:
            yield replace(selection, group=group, is_fixture=False)

    def _start_trace(self) -> "LoadTrace":
        from pytest_ckptguard.checkpoints.engine.check_coverage import LoadTrace

        trace = LoadTrace(project_code(self._run.settings))
        self._loads.trace = lambda case, _: trace.during(case is not None and case.refusal is not None)
        return trace

    def _findings(self, judged: Sequence[JudgedCase], selection: CaseSelection, recorded: Sequence[str]) -> Findings:
        run, spec = self._run, self._spec
        ids, renamed = {each.case.id for each in judged}, selection.current_ids(recorded)
        absent = {renamed.get(case, case) for case in recorded} - ids if not run.case_patterns else set()
        discovery, result = selection.discovery, self._facts.result
        used = {name: "" for part in discovery.parts for name in part.listed_names}
        formats = [part.layout.format for part in discovery.parts]
        tensors = {(each.case.part, each.case.tensor) for each in judged if each.case.tensor}
        return Findings(
            cases=[self._result(each, selection.plan) for each in judged],
            renamed=renamed,
            untested=sorted(filter(selection.is_untested, absent)),
            ignored=[pattern for pattern in run.settings.ignore_for(spec.family) if selection.has_match(pattern)],
            chosen_by=[
                pattern for pattern in run.case_patterns if any(each.case.is_named_by([pattern]) for each in judged)
            ],
            unmatched=[pattern for pattern in spec.cases if not selection.has_match(pattern)],
            parts={} if self._group.is_valid else used | discovery.reasons,
            shards=[name for part in discovery.parts for name in part.listed_names[1:]],
            cases_by_part=Counter(each.case.damages for each in judged),
            unparsed={stored.file.name: stored.why_unparsed for stored in formats if stored.why_unparsed},
            tensors_untried=selection.untried_tensors() if tensors and not run.case_patterns else 0,
            unchecked=[*self._unchecked, *filter(None, (stored.why_partly_checked for stored in formats))],
            why_no_reference="" if spec.has_reference else _NO_OPTIONS if spec.has_token_ids else _NO_TOKEN_IDS,
            tensors_tried=len(tensors),
            tensors_unused=sum(each.judgement.verdict == Verdict.UNUSED for each in judged if each.case.tensor),
            control_digest=result.value if result else None,
            why_no_digest=result.why_unread if result else "",
        )

    def _result(self, judged: JudgedCase, plan: Plan) -> CaseResult:
        case, outcome, (verdict, error, detail, difference) = judged
        run, family, mode = self._run, self._spec.family, mode_of(self._item)
        is_gap = verdict in run.settings.failing_verdicts
        kept = None
        if is_gap and run.keep_folder and verdict != Verdict.SKIPPED:
            owner = (function_of(self._item, self._spec, run.settings.root), family, mode)
            kept = str(keep_case(case, run.keep_folder, owner, self._loads.scratch))
        site = error.site if error else outcome.site
        where = (error.library_site if error else None) or site
        if (is_gap or verdict == Verdict.DECLINED) and not (error and where):
            field = case.role if isinstance(case.expected, MustCompute) else None  # the target of an option is a value
            where = self._runner.read_sites(plan).where(replace(case, target=field) if field else case, site)
        return CaseResult(
            test=self._item.nodeid,
            family=family,
            group=self._spec.group,
            case=case.id,
            mode=mode,
            verdict=verdict,
            description=case.description,
            subject=case.role or f"{case.group}/{case.fault}",
            error=error.name if error else None,
            message=error.message[:MAX_MESSAGE] if error else None,
            site=site,
            detail=detail,
            difference=difference,
            published_by=case.published_by or None,
            gap=is_gap,
            kept=kept,
            where=where,
            refusal_class=error.refusal_class if error else None,
        )
