"""Settings and baseline entries that nothing uses any more. Only a whole run can tell."""

from collections.abc import Iterator, Sequence

from pytest_ckptguard.baseline import BaselineKey
from pytest_ckptguard.patterns import may_match_in
from pytest_ckptguard.plugin.ledger import Entry
from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.plugin.survey import Survey
from pytest_ckptguard.settings.parse import closest


class Audit:
    def __init__(self, state: State, survey: Survey, entries: Sequence[Entry], is_complete: bool) -> None:
        self._state = state
        self._survey = survey
        self._entries = entries
        self._is_complete = is_complete
        option = state.config.option
        is_selection = any(getattr(option, name, None) for name in ("keyword", "markexpr", "deselect"))
        expected = {scope for scope in survey.scopes if scope[3] in state.modes}
        self._ran_all = (
            is_complete
            and state.covers_folders
            and not state.case_patterns
            and not getattr(option, "lf", False)  # it leaves tests out before the survey can see them
            and (bool(expected) or not is_selection)
            and expected <= {entry.scope for entry in entries}
        )

    def problems(self) -> Iterator[str]:
        state = self._state
        if state.case_patterns and self._is_complete and not self._has_unjudged_items():
            matched = {pattern for entry in self._entries if entry.findings for pattern in entry.findings.chosen_by}
            for pattern in state.case_patterns:
                if pattern not in matched:
                    yield f"--ckptguard-case={pattern} matches no case of the selected tests"
        yield from self._unknown_families()
        yield from self._forgotten_families()
        yield from self._idle_ignores()
        if not state.updates_baseline:
            for function, family in sorted({scope[:2] for scope in self.stale_scopes()}):
                yield (
                    f"the baseline lists gaps of {family} in {function}, which does not test them any more; "
                    "take them out with --ckptguard-update-baseline"
                )

    def stale_scopes(self) -> list[BaselineKey]:
        """The baseline's entries for a test, family or group that is gone."""
        if not self._ran_all:
            return []
        files, scopes = set(self._survey.files), set(self._survey.scopes)
        return [
            scope
            for scope, gaps in self._state.baseline.gaps.items()
            if gaps and scope.mode in self._state.modes and scope not in scopes
            if (file := scope.function.partition("::")[0]) in files or not (self._state.settings.root / file).exists()
        ]

    def _has_unjudged_items(self) -> bool:
        return any(entry.result.outcome == "failed" and not entry.result.checked for entry in self._entries)

    def _unknown_families(self) -> Iterator[str]:
        state = self._state
        if not self._survey.scopes:
            return
        families = state.families
        tested = sorted({scope[1] for scope in self._survey.scopes})
        unknown = [name for name in state.settings.per_family if name not in (families or tested)]
        if unknown and (families or self._is_full()):
            for name in unknown:
                hint = closest(name, families or tested)
                yield f"{self._file_name()}: per-family.{name} is for a family that does not exist{hint}"

    def _forgotten_families(self) -> Iterator[str]:
        """Every test may name its families, and then a new one gets no item that could fail."""
        settings, tested = self._state.settings, {scope[1] for scope in self._survey.scopes}
        forgotten = [
            family
            for family in (self._state.families if tested else None) or ()
            if family not in tested and not settings.family(family).skip
            if (path := settings.checkpoint_path(family)) and not path.exists()
        ]
        if forgotten and self._is_full():
            for family in forgotten:
                yield f"the family {family!r} has no checkpoint and no test; add them, or a `skip` with a reason"

    def _idle_ignores(self) -> Iterator[str]:
        settings = self._state.settings
        tested = {scope[1] for scope in self._survey.scopes if not settings.family(scope[1]).skip}
        tables = [("ignore", settings.ignore, tested)]
        tables += [
            (f"per-family.{name}.ignore", own.ignore, {name} & tested) for name, own in settings.per_family.items()
        ]
        idle = []
        for key, patterns, families in tables:
            entries = [entry for entry in self._entries if entry.scope.family in families]
            matched = {pattern for entry in entries if entry.findings for pattern in entry.findings.ignored}
            unknown = {entry.scope.group for entry in entries if not entry.findings}  # their cases were not listed
            idle += [
                (key, pattern)
                for pattern in patterns
                if entries and pattern not in matched and not any(may_match_in(pattern, group) for group in unknown)
            ]
        if idle and self._is_full():
            for key, pattern in idle:
                yield f"{self._file_name()}: {pattern!r} in `{key}` matches no case; correct it or take it out"

    def _is_full(self) -> bool:
        reported = {entry.scope[:3] for entry in self._entries}
        return (
            self._ran_all
            and all(scope[:3] in reported for scope in self._survey.scopes)
            and not self._survey.misses_checkpoint_tests(self._state)
        )

    def _file_name(self) -> str:
        return self._state.settings.file.name if self._state.settings.file else "settings"
