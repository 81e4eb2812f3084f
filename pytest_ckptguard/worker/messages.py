"""What the parent and a worker say to each other, as pickles over the worker's standard input and output."""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from pytest_ckptguard.worker.addresses import Address

# Files in the worker's scratch folder. They outlive the process, so they can explain its death.
OUTPUT = "output"
CAPTURED = ("stdout", "stderr")
STACK = "stack"
STACK_REQUEST = "stack-request"
COVERAGE = "coverage"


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


class RunItem(NamedTuple):
    address: Address
    next_address: Address | None  # None finishes every fixture with this item
    loads_so_far: Mapping[str, Any]  # by name; what workers that died on this item found out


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
    name: str
    progress: str
    seconds: float
    most_memory: int  # bytes, for the whole worker


class OverMemoryLimit(NamedTuple):
    """The load that is under way went past its limit. The worker waits to be killed."""


class LoadEnded(NamedTuple):
    name: str
    outcome: Any


class Interrupted(NamedTuple):
    """The item ends the worker's session."""

    reason: str


class Done(NamedTuple):
    is_spent: bool = False  # the item left the worker unfit for another


class Stopped(NamedTuple):
    """The worker's session has ended in order."""


def send(stream: IO[bytes], message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    stream.write(len(data).to_bytes(8, "little") + data)
    stream.flush()


def receive(stream: IO[bytes]) -> bytes | None:
    """One message, still pickled; None once the other side has gone."""
    size = int.from_bytes(stream.read(8), "little")
    data = stream.read(size)
    return data if size and len(data) == size else None
