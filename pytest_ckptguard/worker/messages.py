"""What the parent and a worker say to each other, as pickles over its standard streams and in its journal."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from pickle import HIGHEST_PROTOCOL, dumps, loads  # by name, since a test may patch the module
from typing import Any, Literal, NamedTuple

from pytest_ckptguard.worker.addresses import Address

# Files in the worker's scratch folder. They outlive the process, so they can explain its death.
OUTPUT = "output"
CAPTURED = ("stdout", "stderr")
STACK = "stack"
STACK_REQUEST = "stack-request"
COVERAGE = "coverage"

Message = tuple[Any, ...]
Phase = Literal["setup", "call", "teardown"]


class Start(NamedTuple):
    """The parent's first message."""

    mode: str
    scratch: Path
    arguments: Sequence[str]
    plugins: Sequence[str]
    options: Mapping[str, Any]  # set over what the arguments give
    files: Sequence[str]  # the only ones to collect
    own_checks: Any  # an OwnChecks, in the optimized mode
    xdist_input: Mapping[str, Any] | None
    coverage_settings: str | None


class Task(NamedTuple):
    """One item to run."""

    address: Address
    location: tuple[str, int | None, str]
    next_address: Address | None  # None finishes every fixture with this item


class Run(NamedTuple):
    """The worker goes through these without waiting for the parent, and says Done after each."""

    tasks: Sequence[Task]
    loads_so_far: Mapping[str, Any]  # by name; what workers that died on the first task found out


class Parameters(NamedTuple):
    """The answer to NeedParameters."""

    pickled: bytes | None


class Stop(NamedTuple):
    """The parent's last message. The worker finishes its fixtures, reports their errors, and says Stopped."""


class Collecting(NamedTuple):
    file: str


class Ready(NamedTuple):
    """Collection is over."""


class NeedParameters(NamedTuple):
    """The worker collected other values than the parent did."""


class Report(NamedTuple):
    data: dict[str, Any]


class Passed(NamedTuple):
    """Most reports say no more than this, and cost much less this way."""

    when: Phase
    duration: float
    start: float
    stop: float


class Warned(NamedTuple):
    text: str
    category_module: str
    category_name: str
    file: str
    line: int


class TimeLimit(NamedTuple):
    """pytest-timeout has started its timer."""

    seconds: float


class LoadBegins(NamedTuple):
    """In the journal."""

    name: str
    progress: str
    seconds: float
    most_memory: int  # bytes, for the whole worker


class OverMemoryLimit(NamedTuple):
    """The load that is under way went past its limit. The worker waits to be killed."""


class LoadEnded(NamedTuple):
    """In the journal."""

    name: str
    outcome: tuple[Any, ...]  # the fields of an Outcome


class Interrupted(NamedTuple):
    """The item ends the worker's session."""

    reason: str


class Done(NamedTuple):
    is_spent: bool = False  # the item left the worker unfit for another


class Stopped(NamedTuple):
    """The worker's session has ended in order."""


def journal_file(scratch: Path, task_number: int) -> Path:
    """Each side counts the tasks that this worker has done."""
    return scratch / f"loads-{task_number}"


def encode(message: Message) -> bytes:
    # The class goes by its name, since pickle would import it anew for each message.
    data = dumps((type(message).__name__, *message), HIGHEST_PROTOCOL)
    return len(data).to_bytes(8, "little") + data


def decode(data: bytes) -> Any:
    kind, *fields = loads(data)
    return globals()[kind](*fields)


def take_whole(buffer: bytearray) -> Iterator[bytes]:
    """Remove the complete messages from what has been read. They are still pickled."""
    while len(buffer) >= (end := 8 + int.from_bytes(buffer[:8], "little")):
        yield bytes(buffer[8:end])
        del buffer[:end]
