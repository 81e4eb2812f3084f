"""Test a loader that is a program."""

import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import IO

from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.support import processes
from pytest_ckptguard.support.passwords import hide_passwords

__all__ = ["ProgramCrashed", "ProgramNotStarted", "ProgramRefused", "run_program"]

_MAX_KEPT = 1 << 20  # bytes at the end of each stream
_MAX_MESSAGE = 900  # characters; reports cut a message at 1,000, and its end says the most


class ProgramRefused(ValueError):
    """The program ended with a status other than 0. This is a refusal, whatever `errors` lists."""

    returncode = 1


class ProgramCrashed(Exception):
    """The program died of a signal, aborted, panicked, or printed a sanitizer's report."""


class ProgramNotStarted(CkptguardError):
    """The program cannot be found or run."""


def run_program(
    args: Sequence[str | os.PathLike[str]],
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    """Run a program that loads a checkpoint, and return its standard output if its exit status is 0.

    Another status raises ProgramRefused with the end of the output, and a crash raises ProgramCrashed. The program has
    no standard input, and whatever it leaves running is killed. ``env`` is added to the environment.
    """
    if isinstance(args, str | bytes | os.PathLike) or not args:
        raise ProgramNotStarted(f"run_program takes a list of the program and its arguments, not {args!r}")
    command = [os.fsdecode(each) if isinstance(each, bytes | os.PathLike) else str(each) for each in args]
    mark = f"CKPTGUARD_PROGRAM_{os.urandom(6).hex().upper()}"
    try:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env={**os.environ, **(env or {}), mark: "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=sys.platform != "win32",
        )
    except OSError as error:
        raise ProgramNotStarted(f"the program {shlex.quote(command[0])} cannot be started: {error.strerror}") from None
    stdout, stderr = _Output(process.stdout), _Output(process.stderr)
    try:
        status = process.wait()
    finally:
        process.kill()
        processes.kill_groups([process.pid])
        if processes.may_be_marked(mark):
            processes.kill_marked(mark, None, [])

    printed = stdout.text()
    output = hide_passwords("\n".join(filter(None, (printed.strip(), stderr.text().strip()))))
    crash = processes.describe_crash(status, output)
    if stderr.sanitizer_report:
        raise ProgramCrashed(f"the program has a sanitizer's report: {stderr.sanitizer_report[:_MAX_MESSAGE]}")
    if crash:
        raise ProgramCrashed(f"the program {crash}" + (f"; its last output: {_end_of(output)}" if output else ""))
    if status:
        refusal = ProgramRefused(
            _end_of(output) or f"the program {processes.describe_exit(status)}, and printed nothing"
        )
        refusal.returncode = status
        raise refusal
    return printed


class _Output(threading.Thread):
    """Reads one stream of the program, and keeps its end and the first line of a sanitizer's report."""

    def __init__(self, stream: IO[bytes] | None) -> None:
        super().__init__(daemon=True)
        self.sanitizer_report = ""
        self._stream = stream
        self._kept = bytearray()
        self.start()

    def run(self) -> None:
        if self._stream is None:
            return
        with self._stream:
            while line := self._stream.readline(_MAX_KEPT):
                self._kept += line
                del self._kept[:-_MAX_KEPT]
                report = processes.SANITIZER_REPORT.search(line.decode(errors="replace"))
                if report and not self.sanitizer_report:
                    self.sanitizer_report = report[0].strip()

    def text(self) -> str:
        self.join(timeout=5)  # a process that has escaped the kill may hold the stream open
        return self._kept.decode(errors="replace").replace("\r\n", "\n")


def _end_of(output: str) -> str:
    if len(output) <= _MAX_MESSAGE:
        return output
    end = output[-_MAX_MESSAGE:]
    return "..." + (end.partition("\n")[2] or end)
