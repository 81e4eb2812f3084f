"""Run one item's cases between two loads of the control, with the further loads that their verdicts need."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from time import monotonic  # by name, since a test may patch the module
from typing import NamedTuple

from pytest_ckptguard.checkpoints.engine.comparison import Comparison
from pytest_ckptguard.checkpoints.engine.digest import Digest, digest, drain
from pytest_ckptguard.checkpoints.engine.judge import SHOWS_NOTHING, Evidence, Judgement, is_compared, judge
from pytest_ckptguard.checkpoints.engine.large_files import workspace_for
from pytest_ckptguard.checkpoints.engine.loads import Loads, NotJudged
from pytest_ckptguard.checkpoints.engine.outcome import CONTROL, Outcome
from pytest_ckptguard.checkpoints.engine.probes import Probe, Probes
from pytest_ckptguard.checkpoints.engine.read_sites import ReadSites
from pytest_ckptguard.checkpoints.engine.same_model import member_with
from pytest_ckptguard.checkpoints.engine.second_load import how_later_loads_differ
from pytest_ckptguard.checkpoints.faults.case import (
    Case,
    MustLoad,
    MustMatch,
    Plan,
    Restatement,
)
from pytest_ckptguard.checkpoints.faults.groups import Compared, group_named
from pytest_ckptguard.checkpoints.parts.discovery import INDEX_UNREAD, Discovery, discover
from pytest_ckptguard.checkpoints.parts.part import Kind
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace, Writer
from pytest_ckptguard.errors import CannotBuild
from pytest_ckptguard.support.text import printable, printable_block
from pytest_ckptguard.support.verdicts import Verdict

RESHARDED = "resharded"  # the fault of the case that stands for a group whose form loads as another model
_REFUSALS = ("raised", "crashed")
_VARIES = "the result differs between two loads of the valid checkpoint, as one that holds the path does"


class FormNotTaken(Exception):
    """The loader does not support the form that this group's cases have, such as shards."""


class JudgedCase(NamedTuple):
    """A case, what its load did, and the verdict."""

    case: Case
    outcome: Outcome
    judgement: Judgement


@dataclass
class LoaderFacts:
    """What earlier loads have shown of one loader on one checkpoint. The items of a test and family share it."""

    probes: dict[Probe, Outcome] = field(default_factory=dict)
    workspace: CaseWorkspace | None = None  # the view of the checkpoint that suits this loader
    parts: Discovery | None = None
    read_sites: dict[bool, ReadSites] = field(default_factory=dict)  # by whether the control is in another form
    first: Digest | None = None  # of the very first load in this process, before any could leave state behind
    result: Digest | None = None  # of the control, once two loads have been compared
    # The control's first result, by whether it has summaries. None where each item has fixtures of its own.
    controls: dict[bool, Digest] | None = None


class CaseRunner:
    """Runs the cases of one group on one checkpoint.

    The control is loaded first, since a refusal proves nothing if the valid checkpoint is refused too. Then each case
    is loaded. Where a damaged tensor was accepted, probes show whether the loader uses it at all. The control is
    loaded last as well, in case a load has left the loader broken.
    """

    def __init__(self, loads: Loads, facts: LoaderFacts, group: str) -> None:
        self._loads = loads
        self._workspace = loads.workspace = facts.workspace = facts.workspace or workspace_for(loads)
        self._facts = facts
        self._has_summaries = group_named(group).compared is Compared.BY_NUMBERS
        self._read_control = partial(digest, with_summaries=self._has_summaries)
        self._probes = Probes(loads, facts.probes, lambda: self._expected)
        self._own_controls: dict[Writer, tuple[Outcome, Digest]] = {}
        self._control_names: dict[Writer | None, str] = {}  # the same in every worker
        self._first_accepted: dict[tuple[str, str], tuple[Case, Outcome]] = {}  # by part and tensor
        self._outcomes: dict[str, Outcome] = {}  # by case

    def find_parts(self, globs: Sequence[str]) -> Discovery:
        """Find out which parts of the checkpoint the loader uses, unless an earlier item has."""

        def try_load(name: str, write: Writer) -> tuple[bool, bool | None]:
            outcome = self._loads.once(name, write, None, self._expected)
            is_same = outcome.comparison.is_same
            is_telling = is_same or (is_same is False and self.control_result().value)
            return outcome.returned or outcome.ending == "unbuilt", is_same if is_telling else None

        if self._facts.parts is None:
            self._loads.progress = "finding the parts that the loader uses"
            self._facts.parts = discover(self._workspace, try_load, globs)
        return self._facts.parts

    def control_result(self) -> Digest:
        """Return the digest of the control's result, which has no value unless two loads agree on it."""
        if self._facts.result is None:
            self._facts.result = self._agreed(self._expected, self._control(self._workspace.write, digest))
        return self._facts.result

    def run(self, plan: Plan, cases: Sequence[Case]) -> list[JudgedCase]:
        """Load and judge the cases. An unused tensor is reported once, under its first accepted case."""
        expected = self._expected
        if plan.why_optional:
            changed = self._try_other_form(plan, cases[0].group)
            if changed:
                return [changed]
            if self._ignores_index(plan):
                cases = [_unbuilt(case, INDEX_UNREAD) if case.id in plan.index_faults else case for case in cases]
        cases = self._load_cases(cases)
        unused = {
            key
            for key, (case, outcome) in self._first_accepted.items()
            if outcome.comparison.is_same
            and self._loads.monitor.takes(f"the use of {key}")
            and self._probes.is_unused(case.view or self._workspace, key[1])
        }
        cases = [case.with_evidence() if self._demands_target(case) else case for case in cases]
        absent = {case.id: self._absent_message(case, plan) for case in cases}

        needs_result = bool(unused) or any(map(is_compared, cases))
        why_blind = self._probes.why_result_shows_no_tensor(self._views()) if needs_result and expected.value else ""
        if not self._loads.has_tried and self._facts.result is not None:  # other workers have made all the loads
            expected = self._facts.result
        elif needs_result or (self._facts.result is None and not plan.why_optional):
            last = self._control(self._workspace.write, digest, is_last=True)
            self._facts.result = expected = self._agreed(expected, last)
        else:
            self._control(plan.control, drain, is_last=True)

        judged = []
        for case in cases:
            outcome, key = self._outcomes[case.id], (case.part, case.tensor or "")
            why = expected.why_unread or (self._why_own_control_is_blind(case) if case.control else why_blind)
            replaced = case.expected.replaces if isinstance(case.expected, MustMatch) else None
            shown = "" if replaced is None else member_with(self._expected.summaries, replaced)
            judgement = judge(case, outcome, Evidence(why, key in unused and not why, absent[case.id], shown))
            if isinstance(case.expected, MustMatch) and case.expected.is_repeat and outcome.returned:
                judgement = self._changed_since_first_load() or judgement
            if judgement.verdict is not Verdict.UNUSED or case is self._first_accepted[key][0]:
                judged.append(JudgedCase(case, outcome, judgement))
                self._loads.monitor.judged(case, judgement.verdict)
        return judged

    def read_sites(self, plan: Plan) -> ReadSites:
        """Trace one load of the plan's control, unless an earlier item has, to see which line reads what."""
        is_other_form = bool(plan.why_optional)
        if is_other_form not in self._facts.read_sites:
            sites = self._facts.read_sites[is_other_form] = ReadSites(self._loads.exceptions.project)
            layouts = [part.layout for part in self._facts.parts.parts] if self._facts.parts else []
            tensors = [name for layout in layouts for name in layout.format.tensors]
            keys = [key for layout in layouts for key in _keys_in(layout.config)]
            traced = replace(self._loads, trace=lambda _, path: sites.recording(path, tensors, keys))
            traced.once(f"{CONTROL}, traced", plan.control)
        return self._facts.read_sites[is_other_form]

    @cached_property
    def _expected(self) -> Digest:
        known = {} if self._facts.controls is None else self._facts.controls
        if self._has_summaries not in known:
            known[self._has_summaries] = self._control(self._workspace.write, self._read_control)
            self._facts.first = self._facts.first or known[self._has_summaries]
        return known[self._has_summaries]

    def _control(self, write: Writer, read: Callable[[object], Digest], is_last: bool = False) -> Digest:
        outcome, found = self._loads.control(CONTROL, write, read)
        if outcome.returned:
            return found
        if self._facts.controls:
            self._facts.controls.clear()
        when = " after the cases" if is_last else ""
        why = "an earlier case has left the loader broken" if is_last else "a refusal would prove nothing"
        fatal = [(name, each) for name, each in self._loads.monitor.earlier_loads.items() if each.is_fatal]
        if fatal and fatal[-1][0] != CONTROL:
            name, last = fatal[-1]
            when = f" since the load of {name}, in which {printable(last.in_words())}"
            why = "that has left the loader broken"
        said = printable_block(outcome.in_words()).lstrip()
        raise NotJudged(f"the control, which is {CONTROL}, does not load{when}, so {why}: {said}")

    def _changed_since_first_load(self) -> Judgement | None:
        load_again = partial(self._control, self._workspace.write, digest, is_last=True)
        differs = how_later_loads_differ(self._facts.first or self._expected, load_again)
        return Judgement(Verdict.CHANGED, difference=differs) if differs else None

    @staticmethod
    def _agreed(first: Digest, second: Digest) -> Digest:
        return Digest(first.value, first.why_unread) if first.value == second.value else Digest(why_unread=_VARIES)

    def _load_cases(self, cases: Sequence[Case]) -> list[Case]:
        """Load the cases that no other worker takes, and return them."""
        monitor, began = self._loads.monitor, monotonic()
        self._control_names = {case.control: f"the control of {case.id}" for case in reversed(cases)}
        for done, case in enumerate(cases):
            if monitor.takes(case.id):
                self._loads.progress = _progress(done, len(cases), monotonic() - began)
                outcome = self._outcomes[case.id] = self._load(case)
                monitor.judged(case, judge(case, outcome, Evidence(why_incomparable="not known yet")).verdict)
        return [case for case in cases if case.id in self._outcomes]

    def _load(self, case: Case) -> Outcome:
        key = (case.part, case.tensor or "")
        is_first = case.tensor is not None and key not in self._first_accepted
        expected = self._expected if is_first or is_compared(case) else None
        if case.control:
            control, expected = self._own_control(case, case.control)
            if not control.returned:
                # A form that is refused is declined, whatever its control does. Only a load needs the comparison.
                if not case.refusal:
                    outcome = self._loads.once(case.id, case.write, case)
                    if not outcome.returned:
                        return outcome
                why = control.errors[0].name if control.errors else control.detail
                return Outcome(
                    "unbuilt", detail=f"the loader does not take the checkpoint that it is made from ({why})"
                )
        outcome = self._loads.once(case.id, case.write, case, expected)
        if isinstance(case.expected, MustLoad) and outcome.ending in _REFUSALS:
            zeroed, renamed = case.expected.zeroed, case.expected.renamed
            if zeroed and self._loads.once(f"the stand-in for {case.id}", zeroed.write).ending in _REFUSALS:
                return Outcome("unbuilt", detail=zeroed.why)
            if renamed and _gist(self._loads.once(f"{case.id}, renamed", renamed.write)) != _gist(outcome):
                return Outcome("unbuilt", detail=f"{renamed.why} ({outcome.in_words()})")
        if is_first and outcome.returned:
            self._first_accepted[key] = case, outcome
        return outcome

    def _own_control(self, case: Case, write: Writer) -> tuple[Outcome, Digest]:
        """Load the checkpoint that the case is made from, unless another worker has loaded both."""
        name, earlier = self._control_names[write], self._loads.monitor.earlier_loads
        if name in earlier and case.id in earlier:
            return earlier[name], Digest()
        if write not in self._own_controls:
            self._own_controls[write] = self._loads.control(name, write, self._read_control, self._expected)
        return self._own_controls[write]

    def _why_own_control_is_blind(self, case: Case) -> str:
        found = self._own_control(case, case.control)[0].comparison if case.control else Comparison()
        return found.why_unknown or (SHOWS_NOTHING if found.is_same else "")

    def _absent_message(self, case: Case, plan: Plan) -> str | None:
        """Return what the loader says when the file that this case damages is absent."""
        if not self._outcomes[case.id].errors or case.role or not case.refusal or case.refusal.os_errors:
            return None
        for other in plan.cases:
            if other.fault == "absent" and (other.part, other.target) == (case.part, case.target):
                if other.id not in self._outcomes:
                    self._outcomes[other.id] = self._loads.once(other.id, other.write, other)
                return next((error.message for error in self._outcomes[other.id].errors), None)
        return None

    def _try_other_form(self, plan: Plan, group: str) -> JudgedCase | None:
        """Load the control in the group's own form. Return a gap if it loads as another model."""
        description = "the same checkpoint is stored as shards, with an index"
        case = Case(group, RESHARDED, "", description, plan.control, MustMatch(Restatement("names")))
        outcome = self._loads.once(case.id, case.write, case, self._expected)
        if not outcome.returned:
            if self._loads.has_tried:
                self._control(self._workspace.write, drain)
            raise FormNotTaken(f"{plan.why_optional} ({outcome.errors[0].name if outcome.errors else outcome.ending})")
        if outcome.comparison.is_same is False and self.control_result().value:
            return JudgedCase(case, outcome, judge(case, outcome, Evidence()))
        return None

    def _ignores_index(self, plan: Plan) -> bool:
        """Tell whether the loader takes the resharded control with junk for an index, and makes the same of it."""
        if plan.junk_index is None:
            return False
        outcome, found = self._loads.control("the resharded checkpoint with junk for an index", plan.junk_index)
        if not outcome.returned:
            return False
        return found.value == self._control(plan.control, digest).value or not self.control_result().value

    def _demands_target(self, case: Case) -> bool:
        """Tell whether the loader uses a field whose wrong value left no trace: it then fails without the field."""
        outcome = self._outcomes[case.id]
        without_target = case.refusal.without_target if case.refusal else None
        if without_target is None or not outcome.returned or outcome.comparison.is_same is False:
            return False
        return self._probes.demands_field(case, without_target)

    def _views(self) -> Iterator[CaseWorkspace]:
        for part in self._facts.parts.parts if self._facts.parts else ():
            if Kind.TENSORS in part.kind:
                yield self._workspace.with_layout(part.layout)


def _unbuilt(case: Case, why: str) -> Case:
    def write(folder: Path) -> Path:
        raise CannotBuild(why)

    return replace(case, write=write)


def _gist(outcome: Outcome) -> object:
    """Return how a load ended, without the names and numbers in its message."""
    said = [
        (error.name, error.site, re.findall(r"(?<![\w.])[A-Za-z]+(?!\w|\.\w)", error.message))
        for error in outcome.errors
    ]
    return outcome.ending, said


def _keys_in(config: object) -> Iterator[str]:
    for key, value in config.items() if isinstance(config, dict) else ():
        yield str(key)
        yield from _keys_in(value)


def _progress(done: int, total: int, seconds: float) -> str:
    left = f", about {seconds / done * (total - done):.0f} s left" if done else ""
    return f"case {done + 1} of {total}{left}"
