"""What one load did, as facts. ``judge`` says what they mean."""

from typing import Literal, NamedTuple

from pytest_ckptguard.checkpoints.engine.comparison import Comparison

CONTROL = "the valid checkpoint"  # the name of that load; a case's load is named by its id
MAX_MESSAGE = 1000  # characters of a loader's message that are reported


class RaisedError(NamedTuple):
    """An exception that left the loader, as plain values that can outlive its process."""

    name: str
    message: str
    site: str | None = None  # the project's innermost line, as path:line
    is_assertion: bool = False  # it is an AssertionError, or was raised because of one
    is_declared: bool = False  # its class is one of `errors`
    is_expected_os_error: bool = False  # such as FileNotFoundError where the case has taken the file away
    is_deliberate: bool = False  # a raise statement of the project made it
    is_out_of_memory: bool = False
    library_site: str | None = None  # the innermost line of an installed library that is the real loader
    refusal_class: str | None = None  # its name as `errors` takes it, if it looks like a deliberate refusal


class Outcome(NamedTuple):
    """How one load ended."""

    ending: Literal["returned", "raised", "crashed", "over-memory", "hung", "unbuilt"]
    errors: tuple[RaisedError, ...] = ()  # several where the loader raised a group of exceptions
    site: str | None = None  # where the process was when it crashed or hung
    detail: str | None = None  # what happened where nothing was raised
    comparison: Comparison = Comparison()  # of the result with the control's
    raised_at: tuple[tuple[str, int], ...] = ()  # the project's raise and assert statements that went off

    @property
    def returned(self) -> bool:
        return self.ending == "returned"

    @property
    def is_fatal(self) -> bool:
        """Whether the load ended its process."""
        return self.ending in ("crashed", "over-memory", "hung")

    def in_words(self) -> str:
        """Say what a load that did not return did."""
        if not self.errors:
            return f"{self.detail} (at {self.site})" if self.site else self.detail or self.ending
        name, message = self.errors[0][:2]
        site = self.errors[0].library_site or self.errors[0].site
        said = f"{name}: {message[:MAX_MESSAGE]}" if message else name
        return f"{said} (at {site})" if site else said
