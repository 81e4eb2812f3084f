"""Write one checkpoint to a fresh path, give it to the loader, and record what happens."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Protocol, TypeVar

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

_Read = TypeVar("_Read")


class Loader(Protocol):
    """The code under test. It loads the checkpoint at a path and returns the result, or it raises.

    One that runs the model is given token ids too, and returns the output for them.
    """

    def __call__(self, path: Path, /, *token_ids: list[int]) -> object: ...


class NotJudged(CkptguardError):
    """Nothing can be said about an item's cases, as when the valid checkpoint does not load."""


class WrongOutput(NotJudged):
    """A test that takes token ids returns none of the model's outputs."""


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

    def awaiting(self, what: str) -> AbstractContextManager[None]:
        """Watch work of ckptguard's own, which the limits on the loader do not bind."""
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
    errors: dict[str, BaseException] = field(default_factory=dict)  # by case, if the monitor keeps them
    has_tried: bool = False  # the loader has been given something other than a control
    token_ids: list[int] | None = None  # the usual input, for a loader that runs the model

    def control(
        self, name: str, write: Writer, read: Callable[[object], Digest] = digest, expected: Digest | None = None
    ) -> tuple[Outcome, Digest]:
        """Load a valid checkpoint, even if an earlier worker did, unless it killed that worker."""

        def compared(found: Digest) -> Comparison:
            return _compared(expected, None, found)._replace(why_unknown=found.why_unread)

        outcome, found = self.control_for(self.token_ids, name, write, read, compared)
        return outcome, found or Digest()

    def control_for(
        self,
        token_ids: list[int] | None,
        name: str,
        write: Writer,
        read: Callable[[object], _Read],
        compare: Callable[[_Read], Comparison] = lambda _: Comparison(),
    ) -> tuple[Outcome, _Read | None]:
        """Load as ``control`` does, with these token ids. Return what ``read`` makes of the result, if there is one."""
        earlier = self.monitor.earlier_loads.get(name)
        if earlier and earlier.is_fatal:
            return earlier, None
        layout = self.workspace.layout
        size = sum((layout.root / file).stat().st_size for file in layout.names)
        return self._load(token_ids, name, write, None, read, compare, size)

    def once(self, name: str, write: Writer, case: Case | None = None, expected: Digest | None = None) -> Outcome:
        """Load a checkpoint unless an earlier worker did, and compare its result with ``expected``."""
        if expected is None or expected.value is None:
            return self.once_for(self.token_ids, name, write, case, drain, lambda _: Comparison())
        restatement = case.expected.restatement if case and isinstance(case.expected, MustMatch) else None
        read = partial(digest, with_summaries=restatement is not None)
        return self.once_for(self.token_ids, name, write, case, read, partial(_compared, expected, restatement))

    def once_for(
        self,
        token_ids: list[int] | None,
        name: str,
        write: Writer,
        case: Case | None,
        read: Callable[[object], _Read],
        compare: Callable[[_Read], Comparison],
    ) -> Outcome:
        """Load as ``once`` does, with these token ids, and have ``compare`` judge what ``read`` makes of the result."""
        if name in self.monitor.earlier_loads:
            return self.monitor.earlier_loads[name]
        return self._load(token_ids, name, write, case, read, compare)[0]

    def _load(
        self,
        token_ids: list[int] | None,
        name: str,
        write: Writer,
        case: Case | None,
        read: Callable[[object], _Read],
        compare: Callable[[_Read], Comparison],
        control_size: int | None = None,
    ) -> tuple[Outcome, _Read | None]:
        found = None
        with self.workspace.case_folder(self.scratch) as folder:
            try:
                path = write(folder)
            except CannotBuild as error:
                return Outcome("unbuilt", detail=str(error).replace(str(folder), "")), found
            self.has_tried |= control_size is None
            with self.monitor.watching(name, self.progress, control_size):
                try:
                    with self.trace(case, path):
                        found = read(self.loader(path) if token_ids is None else self.loader(path, list(token_ids)))
                except ProgramNotStarted:
                    raise
                except self.stops:
                    raise
                except self.skips as skip:
                    why = f"the test skipped while it loaded {name} ({skip}), so nothing was checked"
                    raise NotJudged(f"{printable(why)}. {HOW_TO_SKIP}") from None
                except BaseException as error:
                    if self.monitor.keeps_errors:
                        self.errors[case.id if case else name] = error
                    outcome = self.exceptions.outcome_of(error, case, folder)
                else:
                    outcome = Outcome("returned", comparison=compare(found))
            self.monitor.ended(name, outcome)
            return outcome, found


def _compared(expected: Digest | None, restatement: Restatement | None, found: Digest) -> Comparison:
    return Comparison() if expected is None else compare(expected, found, restatement)
