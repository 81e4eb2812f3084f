"""Choose which of a group's cases run, and tell which other ids a setting or a baseline may rightly name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_ckptguard.checkpoints.engine.runner import RESHARDED
from pytest_ckptguard.checkpoints.faults import catalogue
from pytest_ckptguard.checkpoints.faults.case import Case, Plan
from pytest_ckptguard.checkpoints.faults.groups import GROUPS, REFERENCES_GROUP
from pytest_ckptguard.checkpoints.faults.own import plan_own
from pytest_ckptguard.checkpoints.parts.discovery import Discovery
from pytest_ckptguard.checkpoints.parts.part import Part
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.checkpoint import Checkpoint
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support.patterns import matches, matches_any, may_match_in


@dataclass
class CaseSelection:
    """The cases of one group for one family, less those that `ignore` and the marker's `cases` leave out."""

    workspace: CaseWorkspace
    discovery: Discovery
    settings: Settings
    family: str
    group: str
    exhaustive: bool = False
    only: Sequence[str] = ()  # the marker's `cases`
    fixture_value: Path | Checkpoint | None = None  # where the group is one of the project's fault fixtures
    is_fixture: bool = False

    @cached_property
    def plan(self) -> Plan:
        if self.is_fixture:
            return plan_own(self.workspace, self.group, self.fixture_value)  # type: ignore[arg-type]
        return self._plan(self.exhaustive, self.discovery.parts)

    def cases(self, patterns: Sequence[str] = ()) -> tuple[Sequence[Case], str]:
        """Return the cases to run, and the reason if there is none. ``patterns`` are those of --ckptguard-case."""
        cases = self.plan.cases
        if not cases:
            return (), self.plan.why_empty
        if self.only:
            # A pattern may name a tensor that only an exhaustive run would damage.
            named = {case.id: case for case in self._exhaustive if case.id in self.only}
            cases = list(({case.id: case for case in cases if matches_any(self.only, case.id)} | named).values())
            if not cases:
                return (), "no case matches the marker's `cases`"
        ignored = self.settings.ignore_for(self.family)
        cases = [case for case in cases if not matches_any(ignored, case.id)]
        if not cases:
            return (), "`ignore` takes out every case"
        if patterns and not (self.plan.why_optional and matches_any(patterns, f"{self.group}/{RESHARDED}")):
            cases = [case for case in cases if matches_any(patterns, case.id)]
        return cases, "" if cases else "no case matches --ckptguard-case"

    @cached_property
    def untested_ids(self) -> set[str]:
        """The ids that only an exhaustive run tests."""
        return {case.id for case in self._exhaustive} - {case.id for case in self.plan.cases}

    def has_match(self, pattern: str) -> bool:
        """Tell whether a pattern of `ignore` names a case of this group, tested or not."""
        ids = [case.id for case in self.plan.cases] + ([f"{self.group}/{RESHARDED}"] if self.plan.why_optional else [])
        if any(matches(pattern, case_id) for case_id in ids):
            return True
        if not may_match_in(pattern, self.group):
            return False
        return any(matches(pattern, case_id) for case_id in self.untested_ids)

    @cached_property
    def _exhaustive(self) -> Sequence[Case]:
        if self.exhaustive or self.is_fixture or not self.group.startswith(("tensor-", "file")):
            return self.plan.cases
        return self._plan(True, self.discovery.parts).cases

    def _plan(self, exhaustive: bool, parts: Sequence[Part]) -> Plan:
        if self.group == REFERENCES_GROUP:
            references = self.settings.references_for(self.family)
            return catalogue.plan(self.workspace, self.group, exhaustive, references, parts)
        if not parts and not GROUPS[self.group].is_valid:
            why = "; ".join(f"{name}: {reason}" for name, reason in self.discovery.reasons.items())
            return Plan((), self.workspace.write, why_empty=f"no part of the checkpoint is left to damage ({why})")
        return catalogue.plan(self.workspace, self.group, exhaustive, parts=parts)
