"""The siblings of one checkpoint as plain data, and the file that holds them."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.tensor import Array

CONTROL = "control"


class Sibling(NamedTuple):
    """A tiny model with one option changed, or the control, and what transformers computes for it.

    The outputs are by kind, "logits" or "hidden", with an array for each of the inputs.
    """

    field: str  # or CONTROL
    value: str  # as an id spells it
    description: str
    config: Config
    tensors: dict[str, Array]
    outputs: dict[str, list[Array]]
    without: dict[str, list[Array]]  # the outputs of the same model without the option
    parent: str = ""  # the name of another option that this one needs
    container: str = ""  # the key of the block that holds the field, such as `rope_parameters`
    noise_gain: float = 1.0  # how much more it suffers from rounding than the control does
    # How far a right loader may be off. Some norms of transformers have a fixed epsilon, which in other runtimes
    # is that of the config, and at a real epsilon nobody could tell. A GELU may be approximated.
    slack: float = 0.0
    added: tuple[list[str], ...] = ()  # the tensors of each role that the option adds, and that the output depends on

    @property
    def name(self) -> str:
        return f"{self.field}:{self.value}" if self.value else self.field

    def with_values(self, tensors: Mapping[str, Array]) -> "Sibling":
        """Return the same model with other values in these tensors."""
        return self._replace(tensors={**self.tensors, **tensors})


class Siblings(NamedTuple):
    """The control and the options of one checkpoint, or the reason why it has none."""

    members: tuple[Sibling, ...] = ()  # the control first
    why_none: str = ""
    architecture: str = ""
    widths: tuple[tuple[str, int], ...] = ()  # of each kind of output, of which a wide one is stored in part
    is_decoder: bool = False
    has_other_head: bool = False  # the checkpoint is a classifier, say, and only its hidden state is known
    is_shrunk: bool = False
    # The stated keys that transformers ignores, each with the control's config in which it has another value.
    ignored: tuple[tuple[str, Config], ...] = ()
    faint: tuple[str, ...] = ()  # the fields and RoPE types whose effect is too small for an option

    def write(self, file: IO[bytes]) -> None:
        """Write an ``.npz`` file that holds each distinct array once, and all else as JSON."""
        arrays: dict[str, Any] = {}
        names: dict[int, str] = {}

        def stored(array: Array) -> dict[str, str]:
            if id(array) not in names:
                names[id(array)] = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()
                arrays[names[id(array)]] = array
            return {"__array__": names[id(array)]}

        text = json.dumps(self, default=stored)
        np.savez(file, json=np.frombuffer(text.encode(), np.uint8), **arrays)

    @classmethod
    def read(cls, path: Path) -> "Siblings":
        with path.open("rb") as file, np.load(file) as stored:
            arrays = dict(stored)
        text = arrays["json"].tobytes()
        members, *rest = json.loads(text, object_hook=lambda node: arrays.get(node.get("__array__"), node))
        return cls(tuple(Sibling(*member) for member in members), *rest)
