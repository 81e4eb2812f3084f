"""Write one checkpoint to a fresh path, give it to the loader, and record what happens."""

import dis
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from linecache import getline
from pathlib import Path
from types import MappingProxyType, TracebackType
from typing import Protocol

from pytest_ckptguard.engine.digest import digest, drain
from pytest_ckptguard.engine.outcome import Outcome, RaisedError
from pytest_ckptguard.engine.project_code import ProjectCode
from pytest_ckptguard.errors import HOW_TO_SKIP, CannotBuild, CkptguardError
from pytest_ckptguard.faults.case import Case
from pytest_ckptguard.workspace import CaseWorkspace, Writer

_RAISE = dis.opmap["RAISE_VARARGS"]
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Loader(Protocol):
    """The code under test. It loads the checkpoint at a path and returns the result, or it raises."""

    def __call__(self, path: Path, /) -> object: ...


class NotJudged(CkptguardError):
    """Nothing can be said about an item's cases, as when the valid checkpoint does not load."""


class LoadMonitor:
    """Is told when each load begins and ends. This one does nothing; a worker's enforces the limits."""

    keeps_errors = True  # for a debugger
    earlier_loads: Mapping[str, Outcome] = MappingProxyType({})  # of this item, by workers that have died since

    def begin(self, name: str, progress: str, is_control: bool) -> None:
        pass

    def end(self, name: str, outcome: Outcome) -> None:
        pass


@dataclass
class Loads:
    """Makes the loads of one item. Each has a name, by which a new worker can skip it after a crash."""

    loader: Loader
    workspace: CaseWorkspace
    scratch: Path
    project: ProjectCode
    refusals: tuple[type[BaseException], ...] = (ValueError,)
    monitor: LoadMonitor = field(default_factory=LoadMonitor)
    skips: tuple[type[BaseException], ...] = ()  # how a loader opts out
    stops: tuple[type[BaseException], ...] = (KeyboardInterrupt,)  # these end the whole run
    trace: Callable[[Case | None], AbstractContextManager[object]] = nullcontext
    progress: str = ""
    errors: dict[str, BaseException] = field(default_factory=dict)  # by load, if the monitor keeps them

    def control(self, name: str, write: Writer, with_digest: bool) -> tuple[Outcome, bytes | None]:
        """Load a valid checkpoint, even if an earlier worker did, unless it killed that worker."""
        earlier = self.monitor.earlier_loads.get(name)
        if earlier and earlier.ending in ("crashed", "hung"):
            return earlier, None
        return self._load(name, write, None, with_digest, None, is_control=True)

    def once(self, name: str, write: Writer, case: Case | None, expected: bytes | None) -> Outcome:
        """Load a checkpoint unless an earlier worker did, and compare the result's digest with ``expected``."""
        return self.monitor.earlier_loads.get(name) or self._load(name, write, case, bool(expected), expected)[0]

    def _load(
        self,
        name: str,
        write: Writer,
        case: Case | None,
        with_digest: bool,
        expected: bytes | None,
        is_control: bool = False,
    ) -> tuple[Outcome, bytes | None]:
        with self.workspace.case_folder(self.scratch) as folder:
            try:
                path = write(folder)
            except CannotBuild as error:
                return Outcome("unbuilt", detail=str(error).replace(str(folder), "")), None
            self.monitor.begin(name, self.progress, is_control)
            try:
                with self.trace(case):
                    found = (digest if with_digest else drain)(self.loader(path))
            except self.stops:
                raise
            except self.skips as skip:
                why = f"the test skipped while it loaded {name} ({skip}), so nothing was checked. {HOW_TO_SKIP}"
                raise NotJudged(why) from None
            except BaseException as error:
                if self.monitor.keeps_errors:
                    self.errors[name] = error
                outcome, found = self._raised(error, case, folder), None
            else:
                outcome = Outcome("returned", is_same=found == expected if found and expected else None)
            self.monitor.end(name, outcome)
            return outcome, found

    def _raised(self, error: BaseException, case: Case | None, folder: Path) -> Outcome:
        steps = list(_steps(error))
        frames = [_place(step) for step in steps]
        is_deliberate = self._is_projects_raise(steps[-1])
        if remote := _frames_in_another_process(error):
            is_deliberate = bool(self.project.path_of(remote[-1][0]) and re.search(r"\braise\b", getline(*remote[-1])))
            frames += remote
        # Without the scratch path a message is the same on every run, and cannot name the target by chance.
        message = _ADDRESS.sub("", _message(error).replace(str(folder), "<case>"))
        raised = RaisedError(
            name=type(error).__name__,
            message=message.encode(errors="backslashreplace").decode(),
            is_assertion=isinstance(error, AssertionError),
            is_declared=isinstance(error, self.refusals) and not isinstance(error, SystemExit),
            is_expected_os_error=case is not None and isinstance(error, case.os_errors),
            is_plain_value_error=type(error) is ValueError,
            is_deliberate=is_deliberate,
        )
        raised_at = (_place(step) for link in _chain(error) for step in _steps(link) if self._is_projects_raise(step))
        return Outcome("raised", raised, self.project.site(reversed(frames)), raised_at=tuple(raised_at))

    def _is_projects_raise(self, step: TracebackType) -> bool:
        code = step.tb_frame.f_code
        return bool(self.project.path_of(code.co_filename)) and code.co_code[step.tb_lasti] == _RAISE


def _message(error: BaseException) -> str:
    try:
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    except Exception:
        return f"<a {type(error).__name__} that cannot be printed>"


def _frames_in_another_process(error: BaseException) -> list[tuple[str, int]]:
    """Read the frames that a process pool passes on as text."""
    text = str(error.__cause__) if type(error.__cause__).__name__.endswith("RemoteTraceback") else ""
    return [(file, int(line)) for file, line in re.findall(r'^  File "(.*)", line (\d+)', text, re.MULTILINE)]


def _steps(error: BaseException) -> Iterator[TracebackType]:
    step = error.__traceback__
    while step:
        yield step
        step = step.tb_next


def _place(step: TracebackType) -> tuple[str, int]:
    return step.tb_frame.f_code.co_filename, step.tb_lineno


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
