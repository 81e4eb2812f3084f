"""Find settings and baseline entries that nothing uses any more. Only a whole run can tell."""

from collections.abc import Iterator, Sequence

from pytest_ckptguard.checkpoints.faults.groups import BOTH_MODES
from pytest_ckptguard.session.collected import CollectedItems
from pytest_ckptguard.session.records import SAME_RESULT, ItemRecord
from pytest_ckptguard.settings.baseline import Baseline, BaselineKey
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support.patterns import matches, may_match_in


class StaleSettingsCheck:
    """Compares the settings and the baseline with the tests that a finished run had."""

    def __init__(
        self,
        run: RunConfig,
        baseline: Baseline,
        collected: CollectedItems,
        records: Sequence[ItemRecord],
        is_complete: bool,
    ) -> None:
        self._baseline = baseline
        self._run = run
        self._collected = collected
        self._records = records
        self._is_complete = is_complete
        option = run.config.option
        is_selection = any(getattr(option, name, None) for name in ("keyword", "markexpr", "deselect"))
        expected = {key for key in collected.keys if key.mode in run.modes}
        self.is_whole_run = (
            is_complete
            and run.names_a_folder
            and not any("::" in argument for argument in run.config.args)
            and not run.case_patterns
            and not getattr(option, "lf", False)  # it leaves tests out before the collected can see them
            and (bool(expected) or not is_selection)
            and expected <= {record.key for record in records}
        )

    def problems(self) -> Iterator[str]:
        """Describe each thing that checks nothing."""
        run = self._run
        if run.case_patterns and self._is_complete and not self._has_unjudged_items():
            matched = {pattern for record in self._records if record.findings for pattern in record.findings.chosen_by}
            for pattern in run.case_patterns:
                if pattern not in matched:
                    yield f"--ckptguard-case={pattern} matches no case of the selected tests"
        for file, has_tests in self._collected.other_settings:
            if has_tests:
                yield f"the settings in {file} were left out, though its tests ran; run pytest on that folder alone"
        yield from self._idle_case_patterns()
        yield from self._unknown_families()
        yield from self._forgotten_families()
        yield from self._idle_ignores()
        if not run.updates_baseline:
            for function, family in sorted({(key.function, key.family) for key in self.stale_keys()}):
                yield (
                    f"the baseline lists gaps of {family} in {function}, which does not test them any more; "
                    "take them out with --ckptguard-update-baseline"
                )

    def left_out(self) -> Iterator[str]:
        """Describe the settings files, and the baseline's tests, that this run has passed over."""
        for file, has_tests in self._collected.other_settings:
            if not has_tests:
                yield f"the settings in {file} are not those of this run; run pytest on that folder to use them"
        if self.is_whole_run and self._run.config.args_source != self._run.config.ArgsSource.ARGS:
            listed = {key.function.partition("::")[0] for key, gaps in self._baseline.gaps.items() if gaps}
            for file in sorted(listed - set(self._collected.files)):
                if (self._run.settings.root / file).exists():
                    yield f"the baseline lists gaps of {file}, which this run did not collect"

    def stale_keys(self) -> list[BaselineKey]:
        """List the baseline's keys of a test, family or group that is gone."""
        if not self.is_whole_run:
            return []
        files, keys = set(self._collected.files), set(self._collected.keys)
        keys |= {key._replace(group=BOTH_MODES) for key in keys}
        return [
            key
            for key, gaps in self._baseline.gaps.items()
            if gaps and key.mode in self._run.modes and key not in keys
            if (file := key.function.partition("::")[0]) in files or not (self._run.settings.root / file).exists()
        ]

    def _has_unjudged_items(self) -> bool:
        return any(record.result.outcome == "failed" and not record.result.checked for record in self._records)

    def _idle_case_patterns(self) -> Iterator[str]:
        """Name the patterns of a marker's `cases` that match nothing, in any family or group of their test."""
        expected = {key._replace(mode="") for key in self._collected.keys}
        missing = expected - {record.key._replace(mode="") for record in self._records if record.findings}
        partial = {key.function for key in missing if not self._run.settings.family(key.family).skip}
        named: dict[tuple[str, str], bool] = {}
        for record in self._records:
            for pattern in record.cases_option if record.findings and record.key.function not in partial else ():
                is_matched = record.findings is not None and pattern not in record.findings.unmatched
                named[record.key.function, pattern] = named.get((record.key.function, pattern)) or is_matched
        for (function, pattern), is_matched in named.items():
            if not is_matched:
                yield f"{function}: {pattern!r} in `cases` matches no case"

    def _unknown_families(self) -> Iterator[str]:
        run = self._run
        if not self._collected.keys:
            return
        from pytest_ckptguard.settings.parse import closest

        families = run.families
        tested = sorted({key.family for key in self._collected.keys})
        unknown = [name for name in run.settings.per_family if name not in (families or tested)]
        if unknown and (families or self._is_full()):
            for name in unknown:
                hint = closest(name, families or tested)
                yield f"{self._file_name()}: per-family.{name} is for a family that does not exist{hint}"

    def _forgotten_families(self) -> Iterator[str]:
        """Name the families with no test. Where every test names its families, a new one gets no item."""
        settings, tested = self._run.settings, {key.family for key in self._collected.keys}
        forgotten = [
            family
            for family in (self._run.families if tested else None) or ()
            if family not in tested and not settings.family(family).skip
            if (path := settings.checkpoint_path(family)) and not path.exists()
        ]
        if forgotten and self._is_full():
            for family in forgotten:
                yield f"the family {family!r} has no checkpoint and no test; add them, or a `skip` with a reason"

    def _idle_ignores(self) -> Iterator[str]:
        settings = self._run.settings
        tested = {key.family for key in self._collected.keys if not settings.family(key.family).skip}
        tables = [("ignore", settings.ignore, tested)]
        tables += [
            (f"per-family.{name}.ignore", own.ignore, {name} & tested) for name, own in settings.per_family.items()
        ]
        idle = []
        for setting, patterns, families in tables:
            records = [record for record in self._records if record.key.family in families]
            matched = {pattern for record in records if record.findings for pattern in record.findings.ignored}
            unknown = {record.key.group for record in records if not record.findings}  # their cases were not listed
            idle += [
                (setting, pattern)
                for pattern in patterns
                if records
                and pattern not in matched
                and not matches(pattern, SAME_RESULT)
                and not any(may_match_in(pattern, group) for group in unknown)
            ]
        if idle and self._is_full():
            for setting, pattern in idle:
                yield f"{self._file_name()}: {pattern!r} in `{setting}` matches no case; correct it or take it out"

    def _is_full(self) -> bool:
        reported = {record.key._replace(mode="") for record in self._records}
        return (
            self.is_whole_run
            and all(key._replace(mode="") in reported for key in self._collected.keys)
            and not self._collected.misses_checkpoint_tests(self._run)
        )

    def _file_name(self) -> str:
        return self._run.settings.file.name if self._run.settings.file else "settings"
