"""Why a worker ended, in words."""

import re
from typing import NamedTuple

from pytest_ckptguard.worker.process import WorkerProcess

_FRAME = re.compile(r'^\s+File "(.*)", line (\d+) in ')
_MACHINERY = re.compile(r"[/\\](_pytest|pluggy|pytest_ckptguard)[/\\]")
_NOISE = ("Extension modules:", "Current thread's C stack", '  Binary file "', '  File "<string>"', "  <truncated")


class Death(NamedTuple):
    cause: str  # follows "the worker"
    output: str = ""
    stack: str = ""

    def describe(self, worker: str, doing: str) -> str:
        parts = [f"{worker} {self.cause} {doing}"]
        parts += [f"\nPython stack:\n{self.stack}"] if self.stack else []
        parts += [f"\nLast output:\n{self.output}"] if self.output else []
        return "\n".join(parts)

    def frames(self) -> list[tuple[str, int]]:
        """Those of the main thread, which comes last in a dump, from the innermost."""
        lines = self.stack.rpartition("most recent call first")[2].splitlines()
        return [(match[1], int(match[2])) for line in lines if (match := _FRAME.match(line))]


def examine(process: WorkerProcess, cause: str | None) -> Death:
    cause = cause or process.how_it_ended()
    lines = (line for line in process.stack().splitlines() if not line.startswith(_NOISE))
    stack = "\n".join(line for line in lines if not (_FRAME.match(line) and _MACHINERY.search(line)))
    return Death(cause, process.last_output(), stack.strip())
