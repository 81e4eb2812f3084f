"""Collecting what a reading finds, and deciding which faults refuse the checkpoint."""

from .errors import MalformedCheckpoint
from .info import CheckpointInfo, Unchecked, Weights


class Findings:
    """The result of one call of ``validate``, while it is being filled."""

    def __init__(self, strict: bool, has_contract: bool) -> None:
        self.strict = strict
        self.has_contract = has_contract
        self.info = CheckpointInfo()
        self.explained: set[str] = set()  # the files that have been read, or listed as unchecked

    def note(self, file: str, reason: str, *, is_main: bool = False, tensor: str | None = None) -> None:
        """List something as unchecked. With ``is_main``, the checkpoint's status is "unchecked" too."""
        self.explained.add(file)
        self.info.unchecked.append(Unchecked(file, reason, tensor, is_main))

    def tolerate(self, file: str, error: MalformedCheckpoint, why: str, *, is_main: bool = False) -> None:
        """Note a fault in spite of which a loader gets a whole model. ``strict`` refuses it."""
        if self.strict:
            raise error
        self.note(file, f"{why}, but {error}", is_main=is_main)

    def add(self, weights: Weights) -> None:
        self.info.weights[weights.file] = weights
        self.explained.update(weights.files)
