"""Write one checkpoint to a fresh path, give it to the loader, and record what happens."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Protocol

from pytest_ckptguard.checkpoints.engine.comparison import Comparison
from pytest_ckptguard.checkpoints.engine.digest import Digest, digest, drain
from pytest_ckptguard.checkpoints.engine.exceptions import ExceptionReader
from pytest_ckptguard.checkpoints.engine.outcome import Outcome
from pytest_ckptguard.checkpoints.engine.program import ProgramNotStarted
from pytest_ckptguard.checkpoints.engine.same_model import compare
from pytest_ckptguard.checkpoints.faults.case import Case, MustMatch, Restatement
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace, Writer
from pytest_ckptguard.errors import HOW_TO_SKIP, CannotBuild, CkptguardError
from pytest_ckptguard.support.text import printable
from pytest_ckptguard.support.verdicts import Verdict


class Loader(Protocol):
    """The code under test. It loads the checkpoint at a path and returns the result, or it raises."""

    def __call__(self, path: Path, /) -> object: ...


class NotJudged(CkptguardError):
    """Nothing can be said about an item's cases, as when the valid checkpoint does not load."""


class LoadMonitor:
    """Is told when each load begins and ends. This one does nothing; a worker's enforces the limits."""

    keeps_errors = True  # for a debugger
    earlier_loads: Mapping[str, Outcome] = MappingProxyType({})  # by workers that have died, or that shared the cases

    def takes(self, case_id: str) -> bool:
        """Tell whether this process is to load the case, and not another that runs the same item."""
        return True

    def watching(self, name: str, progress: str, control_size: int | None) -> AbstractContextManager[None]:
        """Watch one call of the loader. ``control_size`` is given, in bytes, for a control."""
        return nullcontext()

    def ended(self, name: str, outcome: Outcome) -> None:
        """Take note of what a load did."""

    def judged(self, case: Case, verdict: Verdict) -> None:
        """Take note of a verdict as soon as it is known."""


@dataclass
class Loads:
    """Makes the loads of one item. Each has a name, by which a new worker can skip it after a crash."""

    loader: Loader
    workspace: CaseWorkspace
    scratch: Path
    exceptions: ExceptionReader
    monitor: LoadMonitor = field(default_factory=LoadMonitor)
    skips: tuple[type[BaseException], ...] = ()  # how a loader opts out
    stops: tuple[type[BaseException], ...] = (KeyboardInterrupt,)  # these end the whole run
    trace: Callable[[Case | None, Path], AbstractContextManager[object]] = lambda case, path: nullcontext()
    progress: str = ""
    errors: dict[str, BaseException] = field(default_factory=dict)  # by load, if the monitor keeps them
    has_tried: bool = False  # the loader has been given something other than a control

    def control(
        self, name: str, write: Writer, read: Callable[[object], Digest] = digest, expected: Digest | None = None
    ) -> tuple[Outcome, Digest]:
        """Load a valid checkpoint, even if an earlier worker did, unless it killed that worker."""
        earlier = self.monitor.earlier_loads.get(name)
        if earlier and earlier.ending in ("crashed", "over-memory", "hung"):
            return earlier, Digest()
        layout = self.workspace.layout
        size = sum((layout.root / file).stat().st_size for file in layout.names)
        return self._load(name, write, None, read, expected, size)

    def once(self, name: str, write: Writer, case: Case | None = None, expected: Digest | None = None) -> Outcome:
        """Load a checkpoint unless an earlier worker did, and compare its result with ``expected``."""
        if name in self.monitor.earlier_loads:
            return self.monitor.earlier_loads[name]
        if expected is None or expected.value is None:
            return self._load(name, write, case, drain, None)[0]
        is_restated = _restatement_of(case) is not None
        return self._load(name, write, case, lambda result: digest(result, is_restated), expected)[0]

    def _load(
        self,
        name: str,
        write: Writer,
        case: Case | None,
        read: Callable[[object], Digest],
        expected: Digest | None,
        control_size: int | None = None,
    ) -> tuple[Outcome, Digest]:
        found = Digest()
        with self.workspace.case_folder(self.scratch) as folder:
            try:
                path = write(folder)
            except CannotBuild as error:
                return Outcome("unbuilt", detail=str(error).replace(str(folder), "")), found
            self.has_tried |= control_size is None
            with self.monitor.watching(name, self.progress, control_size):
                try:
                    with self.trace(case, path):
                        found = read(self.loader(path))
                except ProgramNotStarted:
                    raise
                except self.stops:
                    raise
                except self.skips as skip:
                    why = f"the test skipped while it loaded {name} ({skip}), so nothing was checked"
                    raise NotJudged(f"{printable(why)}. {HOW_TO_SKIP}") from None
                except BaseException as error:
                    if self.monitor.keeps_errors:
                        self.errors[name] = error
                    outcome = self.exceptions.outcome_of(error, case, folder)
                else:
                    comparison = _compared(found, expected, _restatement_of(case))
                    if control_size is not None:
                        comparison = comparison._replace(why_unknown=found.why_unread)
                    outcome = Outcome("returned", comparison=comparison)
            self.monitor.ended(name, outcome)
            return outcome, found


def _restatement_of(case: Case | None) -> Restatement | None:
    return case.expected.restatement if case and isinstance(case.expected, MustMatch) else None


def _compared(found: Digest, expected: Digest | None, restatement: Restatement | None) -> Comparison:
    return Comparison() if expected is None else compare(expected, found, restatement)
