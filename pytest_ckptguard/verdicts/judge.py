"""Give a verdict on an exception that left a loader."""

import dis
import re
from collections.abc import Iterator, Sequence
from linecache import getline
from pathlib import Path
from types import TracebackType

from pytest_ckptguard.faults.case import Case
from pytest_ckptguard.faults.groups import VALID_GROUP
from pytest_ckptguard.verdicts.outcome import Outcome
from pytest_ckptguard.verdicts.project_code import ProjectCode

MAX_MESSAGE = 1000
CASE_FOLDER = "<case>"
_RAISE = dis.opmap["RAISE_VARARGS"]
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Judge:
    def __init__(self, project: ProjectCode, errors: Sequence[type[BaseException]]) -> None:
        self._project = project
        self._errors = tuple(errors)

    def raised(self, error: BaseException, case: Case | None, folder: Path) -> Outcome:
        """``case`` is None for a load that should have returned. ``folder`` held the checkpoint."""
        steps = list(_steps(error))
        # Without the scratch path a message is the same on every run, and cannot name the target by chance.
        message = _ADDRESS.sub("", _message(error).replace(str(folder), CASE_FOLDER))
        is_deliberate = bool(steps) and self._is_projects_raise(steps[-1])
        frames = [_place(step) for step in steps]
        if remote := _frames_in_another_process(error):
            is_deliberate = bool(self._project.path_of(remote[-1][0]) and re.search(r"\braise\b", getline(*remote[-1])))
            frames += remote
        return Outcome(
            verdict=self._verdict(error, case, message, is_deliberate),
            error=type(error).__name__,
            message=message[:MAX_MESSAGE].encode(errors="backslashreplace").decode(),
            site=self._project.site(reversed(frames)),
            raised_at=tuple(
                _place(step) for link in _chain(error) for step in _steps(link) if self._is_projects_raise(step)
            ),
        )

    def _verdict(self, error: BaseException, case: Case | None, message: str, is_deliberate: bool) -> str:
        if case is None or case.group == VALID_GROUP:
            return "refused"
        if isinstance(error, AssertionError):
            return "assert"
        if isinstance(error, case.os_errors):
            return "rejected"
        if not isinstance(error, self._errors) or isinstance(error, SystemExit):
            return "wrong-error"
        lowered = message.lower()
        names_target = any(_mentions(lowered, name.lower()) for name in case.names)
        if case.role and type(error) is ValueError and not is_deliberate and not names_target:
            return "incidental"
        shows_value = any(re.search(rf"(?<![\w.]){re.escape(value)}(?!\w|\.\d)", message) for value in case.values)
        is_open_ended = not case.names and not case.values  # a project's own fault: any words may be the right ones
        return "rejected" if names_target or shows_value or (is_open_ended and message.strip()) else "vague"

    def _is_projects_raise(self, step: TracebackType) -> bool:
        code = step.tb_frame.f_code
        return bool(self._project.path_of(code.co_filename)) and code.co_code[step.tb_lasti] == _RAISE


def _mentions(message: str, name: str) -> bool:
    """A very short name, such as ``w``, is part of almost any message, so it must stand alone."""
    return name in message and (len(name) > 2 or bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", message)))


def _message(error: BaseException) -> str:
    try:
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    except Exception:
        return f"<a {type(error).__name__} that cannot be printed>"


def _frames_in_another_process(error: BaseException) -> list[tuple[str, int]]:
    """A process pool passes an error on with its traceback as text."""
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
