"""What one load did."""

from typing import NamedTuple

CONTROL = "the valid checkpoint"  # the name of that load; a case's is its id


class Outcome(NamedTuple):
    verdict: str  # of a load that returned: "accepted", until its result has been compared
    error: str | None = None
    message: str | None = None
    site: str | None = None
    detail: str | None = None
    is_same: bool | None = None  # the result equals the control's; None where they were not compared
    raised_at: tuple[tuple[str, int], ...] = ()  # the project's raise and assert statements that went off

    @property
    def returned(self) -> bool:
        return self.verdict == "accepted"

    def in_words(self) -> str:
        said = ": ".join(part for part in (self.error, self.message, self.detail) if part)
        return f"{said} (at {self.site})" if self.site else said
