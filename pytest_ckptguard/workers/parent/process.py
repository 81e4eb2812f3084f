"""A worker's process as the parent sees it: its pipes, its output, its memory, and how it ended."""

import codecs
import contextlib
import os
import queue
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from io import BufferedReader
from pathlib import Path
from time import monotonic, sleep  # by name, since a test that runs meanwhile may patch the module
from typing import IO, Any, NamedTuple, cast

from pytest_ckptguard.support.files import bytes_if_readable
from pytest_ckptguard.support.passwords import hide_passwords
from pytest_ckptguard.support.processes import describe_exit
from pytest_ckptguard.support.text import printable, printable_block
from pytest_ckptguard.workers.protocol import messages

_TAIL = 4000
_CHUNK = 1 << 16
# Not -m, which would put the working folder first on the path and let the project shadow a module of pytest's.
# The imports that follow make no garbage worth looking for; a worker turns the collector on before its first test.
_BOOTSTRAP = (
    "import gc, sys; gc.disable(); n = int(sys.argv[1]); sys.path[:] = sys.argv[2 : 2 + n]; del sys.argv[1 : 2 + n]"
)
_FRAME = re.compile(r'^\s+File "(.*)", line (\d+) in ')
_MACHINERY = re.compile(r"[/\\](_pytest|pluggy|pytest_ckptguard)[/\\]")
_NOISE = ("Extension modules:", "Current thread's C stack", '  Binary file "', '  File "<string>"', "  <truncated")


class CrashReport(NamedTuple):
    """How a worker ended, with its last output and its Python stack."""

    cause: str  # follows "the worker"
    output: str = ""
    stack: str = ""

    def describe(self, worker: str, doing: str) -> str:
        parts = [printable(f"{worker} {self.cause} {doing}")]
        parts += [f"\nPython stack:\n{printable_block(self.stack, '')}"] if self.stack else []
        parts += [f"\nLast output:\n{printable_block(self.output)}"] if self.output else []
        return "\n".join(parts)

    def frames(self) -> list[tuple[str, int]]:
        """Return the frames of the main thread, which comes last in a dump, from the innermost."""
        lines = self.stack.rpartition("most recent call first")[2].splitlines()
        return [(match[1], int(match[2])) for line in lines if (match := _FRAME.match(line))]


class WorkerDied(Exception):
    """The worker is gone, and all that it said has been read."""


def start_python(
    module: str, arguments: Sequence[str], flags: Sequence[str], path: Sequence[str], **options: Any
) -> Any:
    """Run ``module.main`` out of reach of the terminal's Ctrl-C, so that the parent decides how it ends."""
    code = f"{_BOOTSTRAP}; from {module} import main; main(*sys.argv[1:])"
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    else:
        options["start_new_session"] = True
    command = [sys.executable, *flags, "-c", code, str(len(path)), *path, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, **options)


class WorkerProcess:
    """One running worker."""

    def __init__(
        self, scratch: Path, flags: Sequence[str], path: Sequence[str], environment: Mapping[str, str], folder: Path
    ) -> None:
        self.scratch = scratch
        self.tasks_done = 0
        self.interrupted_at: float | None = None
        with open(scratch / messages.OUTPUT, "ab") as output:
            self._process: subprocess.Popen[bytes] = start_python(
                "pytest_ckptguard.workers.child.main",
                [],
                [*flags, "-u"],
                path,
                stdout=subprocess.PIPE,
                stderr=output,
                env=environment,
                cwd=folder,
            )
        self.pid = self._process.pid
        self._output = open(scratch / messages.OUTPUT, "rb", buffering=0)  # noqa: SIM115
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._recent_output = ""
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        # Between reads, while nothing waits on an answer: waking for each message costs more than a trivial test.
        self.pause = 0.0
        # Threads, because Windows cannot use a pipe with a time limit, and a hung worker must not hang the parent.
        for job in (self._listen, self._talk):
            threading.Thread(target=job, name="ckptguard-pipe", daemon=True).start()

    def send(self, message: messages.Message) -> None:
        self._outbox.put(messages.encode(message))

    def receive(self, seconds: float) -> Any:
        """Return the next message, or None if none came in time."""
        try:
            data = self._inbox.get(timeout=seconds)
        except queue.Empty:
            if self._process.poll() is None:
                return None
            try:  # a child of the dead worker may hold the pipe open
                data = self._inbox.get(timeout=0.2)
            except queue.Empty:
                raise WorkerDied from None
        if data is None:
            self._inbox.put(None)
            raise WorkerDied
        return messages.decode(data)

    def has_exited(self, within: float) -> bool:
        try:
            self._process.wait(within)
        except subprocess.TimeoutExpired:
            return False
        return True

    def interrupt(self) -> None:
        self.interrupted_at = monotonic()
        if sys.platform != "win32":
            self._process.send_signal(signal.SIGINT)

    def new_output(self) -> str:
        """Return what the worker has printed past pytest's capture since the last call."""
        text = self._decoder.decode(self._output.readall())
        self._recent_output = (self._recent_output + text)[-_TAIL:]
        return text

    def forget_output(self) -> None:
        self.new_output()
        self._recent_output = ""

    def _how_it_ended(self) -> str:
        if not self.has_exited(within=2):
            return "closed its pipe to pytest"
        return describe_exit(self._process.returncode)

    def crash_report(self, cause: str | None) -> CrashReport:
        """Describe the worker's end. ``cause`` is given for one that is still alive, and is about to be killed."""
        if cause:
            self._request_stack()
        cause = cause or self._how_it_ended()
        dump = bytes_if_readable(self.scratch / messages.STACK).decode(errors="replace")
        lines = (line for line in dump.splitlines() if not line.startswith(_NOISE))
        stack = "\n".join(line for line in lines if not (_FRAME.match(line) and _MACHINERY.search(line)))
        self.new_output()
        output = "".join([*(_tail(self.scratch / name) for name in messages.CAPTURED), self._recent_output])
        return CrashReport(cause, hide_passwords(output.rstrip()), stack.strip())

    def memory_in_use(self, with_children: bool) -> int:
        import psutil

        total = 0
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            total = process.memory_info().rss
            for child in process.children(recursive=True) if with_children else ():
                size, command = child.memory_info().rss, child.cmdline()
                if command == process.cmdline():  # a forked child shows its parent's pages as its own
                    total += max(0, size - total)
                elif not any("pytest_ckptguard." in word for word in command):  # one of ours is not the loader's
                    total += size
        return total

    def _request_stack(self) -> None:
        stack = self.scratch / messages.STACK
        with contextlib.suppress(OSError):
            size, deadline = stack.stat().st_size, monotonic() + 1  # with no such file, the worker cannot answer yet
            if sys.platform == "win32":
                (self.scratch / messages.STACK_REQUEST).touch()
            else:
                os.kill(self.pid, signal.SIGUSR2)
            while monotonic() < deadline:
                sleep(0.02)
                size, before = stack.stat().st_size, size
                if size and size == before:
                    return

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._output.close()
        self._outbox.put(b"")

    def _talk(self) -> None:
        # A failed write needs no handling: the next receive tells of the death.
        with contextlib.suppress(OSError), cast(IO[bytes], self._process.stdin) as pipe:
            while data := self._outbox.get():
                pipe.write(data)
                pipe.flush()

    def _listen(self) -> None:
        buffer = bytearray()
        with cast(BufferedReader, self._process.stdout) as pipe:
            while chunk := pipe.read1(_CHUNK):
                buffer += chunk
                for data in messages.take_whole(buffer):
                    self._inbox.put(data)
                if self.pause and not buffer:
                    sleep(self.pause)
        self._inbox.put(None)


def _tail(file: Path) -> str:
    try:
        with open(file, "rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - _TAIL))
            return stream.read().decode(errors="replace").replace("\0", "")
    except OSError:
        return ""
