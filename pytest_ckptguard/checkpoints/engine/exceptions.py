"""Reduce an exception that left a loader to the facts on which its verdict depends."""

import dis
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from linecache import getline
from pathlib import Path
from types import TracebackType
from typing import Any

from pytest_ckptguard.checkpoints.engine.libraries import library_line, refusal_class
from pytest_ckptguard.checkpoints.engine.outcome import Outcome, RaisedError
from pytest_ckptguard.checkpoints.engine.program import ProgramCrashed, ProgramRefused
from pytest_ckptguard.checkpoints.faults.case import Case
from pytest_ckptguard.guard.project_code import ProjectCode
from pytest_ckptguard.support.passwords import hide_passwords
from pytest_ckptguard.support.processes import describe_crash, is_fault, may_be_crash

_RAISE = dis.opmap["RAISE_VARARGS"]
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MAX_STDERR = 700
_CHILD_ERRORS = (ProgramRefused, subprocess.CalledProcessError)
# An assert that failed in a Python child, and one that pydantic has caught in a validator.
_FAILED_ASSERT = re.compile(r"^AssertionError\b|\[type=assertion_error,", re.MULTILINE)


@dataclass(frozen=True)
class ExceptionReader:
    """Reads exceptions in the light of a project's code and of the classes that count as its refusals."""

    project: ProjectCode
    refusals: tuple[type[BaseException], ...] = (ValueError,)
    is_strict: bool = False  # only ``refusals`` count, also for a file that is absent

    def outcome_of(self, error: BaseException, case: Case | None, folder: Path) -> Outcome:
        """Describe a load that raised ``error``. ``folder`` held the checkpoint."""
        members = list(_members(error))
        errors = tuple(self._read(member, error, case, folder) for member in members)
        links = [link for member in members for link in _chain(member)]
        for link in links:
            crash = _crash_of_child(link)
            if crash:
                return Outcome("crashed", site=errors[0].site, detail=_without_chance(crash, folder))
        for code in (link.returncode for link in links if isinstance(link, _CHILD_ERRORS)):
            if may_be_crash(code):
                why = f"the program exited with code {code}, which may be that of a crash; refuse with another code"
                return Outcome("unbuilt", detail=why)
        raised_at = (_place(step) for link in links for step in _steps(link) if self._is_projects_raise(step))
        return Outcome("raised", errors, raised_at=tuple(raised_at))

    def _read(self, error: BaseException, outermost: BaseException, case: Case | None, folder: Path) -> RaisedError:
        steps = list(_steps(error)) or list(_steps(outermost))  # a member of a group need never have been raised
        frames = [_place(step) for step in steps]
        is_deliberate = self._is_projects_raise(steps[-1])
        remote = _frames_in_another_process(error)
        if remote:
            is_deliberate = bool(self.project.path_of(remote[-1][0]) and re.search(r"\braise\b", getline(*remote[-1])))
        is_child = isinstance(error, _CHILD_ERRORS)
        is_listed = isinstance(error, self.refusals) or isinstance(outermost, self.refusals)
        os_errors = case.refusal.os_errors if case and case.refusal else ()
        return RaisedError(
            name=type(error).__name__,
            message=_without_chance(_message(error), folder),
            site=self.project.site(reversed(frames + remote)),
            is_assertion=any(map(_is_assertion, _chain(error))),
            is_declared=(is_listed or isinstance(error, ProgramRefused)) and not isinstance(error, SystemExit),
            is_expected_os_error=not self.is_strict and isinstance(error, os_errors),
            is_deliberate=is_deliberate or is_child,
            library_site=library_line(steps, folder, self.project),
            refusal_class=refusal_class(error, steps[-1]),
            is_out_of_memory=any(
                isinstance(link, MemoryError) or "allocate memory" in _message(link) for link in _chain(error)
            ),
        )

    def _is_projects_raise(self, step: TracebackType) -> bool:
        code = step.tb_frame.f_code
        return bool(self.project.path_of(code.co_filename)) and code.co_code[step.tb_lasti] == _RAISE


def _without_chance(message: str, folder: Path) -> str:
    """Take out the scratch path and addresses, so that a message is the same on every run and names nothing by luck."""
    for spelling in (str(folder), repr(str(folder))[1:-1], folder.as_posix()):  # they differ on Windows
        message = message.replace(spelling, "<case>")
    return hide_passwords(_ADDRESS.sub("", message)).encode(errors="backslashreplace").decode()


def _message(error: BaseException) -> str:
    try:
        if isinstance(error, subprocess.CalledProcessError) and _stderr(error):
            return f"exit status {error.returncode}: {_stderr(error)}"  # its own text repeats the command line
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    except Exception:
        return f"<a {type(error).__name__} that cannot be printed>"


def _stderr(error: subprocess.CalledProcessError) -> str:
    return hide_passwords(_output(error))[-_MAX_STDERR:]


def _output(child: "subprocess.CalledProcessError | subprocess.CompletedProcess[Any]") -> str:
    output = child.stderr or child.stdout or ""
    return (output.decode(errors="replace") if isinstance(output, bytes) else str(output)).strip()


def _is_assertion(error: BaseException) -> bool:
    return isinstance(error, AssertionError) or bool(_FAILED_ASSERT.search(_message(error)))


def _crash_of_child(error: BaseException) -> str:
    """Say how a process that the loader started has crashed, or return an empty text."""
    if isinstance(error, ProgramCrashed):
        return str(error)
    if type(error).__name__ in ("BrokenProcessPool", "TerminatedWorkerError"):
        return "a process of the loader's pool died"
    if isinstance(error, subprocess.CalledProcessError):
        crash = describe_crash(error.returncode, _output(error))
        if crash:
            return f"a child process {crash}" + (f"; its last output: {_stderr(error)}" if _stderr(error) else "")
    # A loader that looks at the return code itself may take a segfault for a refusal.
    for step in _steps(error):
        for value in step.tb_frame.f_locals.values():
            if type(value) is subprocess.CompletedProcess and (
                crash := describe_crash(value.returncode, _output(value))
            ):
                return f"a child process {crash}"
            if type(value) is subprocess.Popen and is_fault(value.returncode or 0):  # the loader may itself kill one
                return f"a child process {describe_crash(value.returncode)}"
    return ""


def _frames_in_another_process(error: BaseException) -> list[tuple[str, int]]:
    """Read the frames that a process pool passes on as text."""
    text = str(error.__cause__) if type(error.__cause__).__name__.endswith("RemoteTraceback") else ""
    return [(file, int(line)) for file, line in re.findall(r'^  File "(.*)", line (\d+)', text, re.MULTILINE)]


def _members(error: BaseException) -> Iterator[BaseException]:
    """Give the exceptions inside a group, or the one that is none. Before Python 3.11 a library defines groups."""
    if any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
        for member in getattr(error, "exceptions", ()):
            yield from _members(member)
    else:
        yield error


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Give the exception, and those because of which it was raised."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if error is not None and id(error) not in seen:
            seen.add(id(error))
            yield error
            pending += [error.__cause__ or error.__context__, *_members(error)]


def _steps(error: BaseException) -> Iterator[TracebackType]:
    step = error.__traceback__
    while step:
        yield step
        step = step.tb_next


def _place(step: TracebackType) -> tuple[str, int]:
    return step.tb_frame.f_code.co_filename, step.tb_lineno
