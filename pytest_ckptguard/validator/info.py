"""What ``validate`` returns. A file is always named by its path inside the checkpoint, with forward slashes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

OTHER = "other"  # the format of weights whose tensors are not listed


class TensorInfo(NamedTuple):
    """One tensor, as its header describes it."""

    file: str  # the file in which its data begins
    dtype: str  # torch's name, such as "bfloat16"; the format's own for a type that torch lacks, such as "Q8_0"
    shape: tuple[int, ...]  # in elements and in numpy's order, for GGUF too
    offset: int  # where its data begins, from the start of ``file``
    nbytes: int


class Unchecked(NamedTuple):
    """A file, or one tensor of it, about which the validator can say nothing."""

    file: str
    reason: str
    tensor: str | None = None
    is_main: bool = False  # whether it concerns the model as a whole, so that the checkpoint's status is "unchecked"


@dataclass
class Weights:
    """One set of tensors: a single file, an index with its shards, or the parts of a split GGUF."""

    file: str  # the one that a loader opens first
    format: str  # "safetensors", "gguf", "ftw", "pytorch", "npz" or "npy"; "other" where the tensors cannot be listed
    files: tuple[str, ...]  # all of them, ``file`` first
    tensors: Mapping[str, TensorInfo] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)  # that of the header or the index; for GGUF, the config
    is_main: bool = True  # False for a spare, such as pytorch_model.bin beside model.safetensors


@dataclass
class CheckpointInfo:
    """All that was read from a checkpoint. A folder may hold several models, or one model in several variants."""

    configs: dict[str, dict[str, Any]] = field(default_factory=dict)  # each JSON config, by its file
    weights: dict[str, Weights] = field(default_factory=dict)  # by ``Weights.file``; what a loader prefers comes first
    unchecked: list[Unchecked] = field(default_factory=list)
    is_folder: bool = True

    @property
    def status(self) -> Literal["valid", "unchecked"]:
        """It is "valid" if the main weights were read, found whole, and held to the contract if one was given."""
        return "unchecked" if any(each.is_main for each in self.unchecked) else "valid"

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """The tensors of the first set of weights, which is the only one in most checkpoints."""
        return next(iter(self.weights.values())).tensors if self.weights else {}
