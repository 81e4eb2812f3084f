"""What the parent and a worker say to each other, as pickles over the worker's standard streams and in its journal."""

import os
from collections.abc import Iterator, Mapping, Sequence
from os import getpid  # these by name, since a test may patch the modules
from pathlib import Path
from pickle import HIGHEST_PROTOCOL, dumps, loads
from typing import IO, TYPE_CHECKING, Any, Literal, NamedTuple

from pytest_ckptguard.checkpoints.engine.outcome import Outcome
from pytest_ckptguard.checkpoints.items.findings import CheckpointRequest, Conclusion, Findings
from pytest_ckptguard.workers.protocol.addresses import Address

if TYPE_CHECKING:
    from pytest_ckptguard.guard.boundary import Boundary
    from pytest_ckptguard.guard.project_code import ProjectCode

# Files in the worker's scratch folder. They outlive the process, so they can explain its death.
OUTPUT = "output"
CAPTURED = ("stdout", "stderr")
STACK = "stack"
STACK_REQUEST = "stack-request"
COVERAGE = "coverage"
# The starts and ends of one task's loads. They go to a file, as waking the parent twice costs more than a small load.
JOURNAL = "loads-{task_number}"

Message = tuple[Any, ...]
_OF_AN_ITEM = {kind.__name__: kind for kind in (Findings, Conclusion)}  # these are messages too
Phase = Literal["setup", "call", "teardown"]


# From the parent to a worker.


class Start(NamedTuple):
    """The first message: how to start the pytest session."""

    mode: str
    scratch: Path
    arguments: Sequence[str]
    plugins: Sequence[str]
    options: Mapping[str, Any]  # set over what the arguments give
    files: Sequence[str]  # the only ones to collect
    test_files: Sequence[Path]  # those of both modes
    project: "ProjectCode"
    keep_asserts: "Boundary | None"
    has_checks: bool  # false under `ckptguard run`, whose test only loads
    optimize: int  # the level at which the interpreter must have started
    xdist_input: Mapping[str, Any] | None
    coverage_options: Mapping[str, Any] | None


class Task(NamedTuple):
    """One item to run."""

    address: Address
    location: tuple[str, int | None, str]
    next_address: Address | None  # None finishes every fixture with this item
    request: CheckpointRequest = CheckpointRequest()


class RunTasks(NamedTuple):
    """Run these without waiting for the parent, and say Done after each."""

    tasks: Sequence[Task]
    earlier_loads: Mapping[str, Outcome]  # by name; what other workers have found out for the first task


class Parameters(NamedTuple):
    """The answer to NeedParameters."""

    pickled: bytes | None


class Stop(NamedTuple):
    """The last message. The worker finishes its fixtures, reports their errors, and says Stopped."""


# From a worker to the parent.


class Collecting(NamedTuple):
    """The worker is about to collect this file or folder."""

    file: str


class Ready(NamedTuple):
    """Collection is over."""


class NeedParameters(NamedTuple):
    """The worker collected other values than the parent did."""


class Report(NamedTuple):
    """A test report, as pytest serializes it."""

    data: dict[str, Any]


class Passed(NamedTuple):
    """A report that says no more than that a phase passed. Most do, and cost much less this way."""

    when: Phase
    duration: float
    start: float
    stop: float


class Warned(NamedTuple):
    """A test gave a warning."""

    text: str
    category_module: str
    category_name: str
    file: str
    line: int


class TimeLimit(NamedTuple):
    """pytest-timeout has started its timer."""

    seconds: float


class LoadBegins(NamedTuple):
    """In the journal: a load begins, with these limits."""

    name: str
    progress: str
    seconds: float
    most_memory: int  # bytes, for the whole worker


class LoadEnded(NamedTuple):
    """In the journal: a load has ended."""

    name: str
    outcome: Outcome


class GapFound(NamedTuple):
    """The first gap of an item that does the loader's users harm."""

    case: str
    verdict: str
    description: str


class OverMemoryLimit(NamedTuple):
    """The load that is under way went past its limit. The worker waits to be killed."""


class Outgrown(NamedTuple):
    """Earlier loads have left too much memory in use. The worker ends, and another is to go on with the item."""


class Interrupted(NamedTuple):
    """The item ends the worker's session."""

    reason: str


class Done(NamedTuple):
    """A task is over."""

    is_spent: bool = False  # the item left the worker unfit for another


class Stopped(NamedTuple):
    """The worker's session has ended in order."""


class MessageWriter:
    """Writes a worker's messages to its pipe or its journal."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._pid = getpid()

    def send(self, message: Message) -> None:
        if getpid() != self._pid:  # a test forked, and its child ran on into pytest
            os._exit(0)
        self._file.write(encode(message))
        self._file.flush()


def encode(message: Message) -> bytes:
    """Pickle a message, behind its length in eight bytes."""
    # The class goes by its name, since pickle would import it anew for each message.
    data = dumps((type(message).__name__, *message), HIGHEST_PROTOCOL)
    return len(data).to_bytes(8, "little") + data


def decode(data: bytes) -> Any:
    kind, *fields = loads(data)
    return (_OF_AN_ITEM.get(kind) or globals()[kind])(*fields)


def take_whole(buffer: bytearray) -> Iterator[bytes]:
    """Remove the complete messages from what has been read. They are still pickled."""
    while len(buffer) >= (end := 8 + int.from_bytes(buffer[:8], "little")):
        yield bytes(buffer[8:end])
        del buffer[:end]
