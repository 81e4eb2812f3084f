"""Collecting what a reading finds: the weights, and all that is unchecked or amiss without refusing the checkpoint."""

import posixpath
from collections.abc import Iterator

from . import contents, names
from .errors import MalformedCheckpoint, shortened
from .gguf_types import TENSOR_TYPES
from .info import OTHER, CheckpointInfo, Unchecked, Weights
from .sharded import WeightSet

_NOT_LISTED = "its tensors cannot be listed, so it was checked only for signs of a failed download"
_GGUF_DTYPES = {kind.dtype for kind in TENSOR_TYPES.values()}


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
        self.note(file, f"{error}; {why}", is_main=is_main)

    def add(self, found: WeightSet, is_main: bool) -> None:
        """Add a set of weights to the result, and list what is amiss in it."""
        weights = found.weights
        weights.is_main = is_main
        self.info.weights[weights.file] = weights
        self.explained.update(weights.files)
        if weights.format == OTHER:
            self.note(weights.file, _NOT_LISTED, is_main=is_main)
        elif weights.format == "gguf":
            for name, tensor in weights.tensors.items():
                if tensor.dtype not in _GGUF_DTYPES:
                    reason = f"the size of its {tensor.dtype} is not known to this version"
                    self.note(tensor.file, reason, tensor=name, is_main=is_main)
        self._add_lost(found)
        if is_main:
            for doubt in filter(None, [*found.doubts, *self._doubts_of_contents(weights)]):
                self.note(weights.file, doubt, is_main=True)

    def _add_lost(self, found: WeightSet) -> None:
        file = found.weights.file
        if found.lost and self.strict:
            message = f"{file}: the index lists {shortened(found.lost[0])}, but it is in no shard"
            raise MalformedCheckpoint(message, is_absent=True)
        for name in found.lost:
            reason = "the index lists it and no shard has it; only a contract can tell whether the model needs it"
            self.note(file, reason, tensor=name, is_main=found.weights.is_main and not self.has_contract)

    def _doubts_of_contents(self, weights: Weights) -> Iterator[str | None]:
        if weights.format == OTHER:
            return
        yield contents.why_ungathered(weights) if weights.tensors else "it holds no tensor"
        base = posixpath.basename(weights.file)
        # A contract knows the model's names, and judges their prefix itself.
        if not self.has_contract and (names.needs_config(base) or names.model_key(base) == names.ADAPTER):
            yield contents.why_wrapped(weights)
