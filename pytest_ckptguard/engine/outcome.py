"""What one load did, as facts. ``verdicts.judge`` says what they mean."""

from typing import Literal, NamedTuple

CONTROL = "the valid checkpoint"  # the name of that load; a case's load is named by its id


class RaisedError(NamedTuple):
    """An exception that left the loader, as plain values that can outlive its process."""

    name: str
    message: str
    is_assertion: bool = False
    is_declared: bool = False  # its class is one of `errors`
    is_expected_os_error: bool = False  # such as FileNotFoundError where the case has taken the file away
    is_plain_value_error: bool = False
    is_deliberate: bool = False  # a raise statement of the project made it


class Outcome(NamedTuple):
    """How one load ended."""

    ending: Literal["returned", "raised", "crashed", "hung", "unbuilt"]
    error: RaisedError | None = None
    site: str | None = None  # the project's innermost line, as path:line
    detail: str | None = None  # what happened where nothing was raised
    is_same: bool | None = None  # the result equals the control's; None where they were not compared
    raised_at: tuple[tuple[str, int], ...] = ()  # the project's raise and assert statements that went off

    @property
    def returned(self) -> bool:
        return self.ending == "returned"

    def in_words(self) -> str:
        parts = (self.error.name, self.error.message[:1000]) if self.error else (self.detail,)
        said = ": ".join(filter(None, parts))
        return f"{said} (at {self.site})" if self.site else said
