"""Decide whether tensors that a contract does not describe may take the place of one that it misses.

Converters fuse, rename and pack tensors in more ways than a contract can list. So a missing tensor is refused only if
nothing that is stored could hold its values.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

from .contract_quantised import PLAIN_TYPES, Parts
from .contract_shapes import Sizes, least_count
from .info import TensorInfo

_DENSEST_PACKING = 32  # weights of one bit each, in an int32
_FIRST_NUMBER = re.compile(r"(?<![^._/])\d+(?![^./])")


class StandIns:
    """The tensors that no role has claimed. ``found`` has the names that each role did claim."""

    def __init__(
        self, unknown: Mapping[str, TensorInfo], quantised: Mapping[str, Parts], found: Mapping[str, Sequence[str]]
    ) -> None:
        self._unknown, self._quantised, self._found = unknown, quantised, found
        self._companions: dict[str, set[str]] = {}  # by role, the unknown roles of the layers that have it
        self._room: dict[tuple[str, int], tuple[int, str | None]] = {}  # by role and layer, the values and an example

    @property
    def capacity(self) -> int:
        """How many values they may stand for in all."""
        return sum(map(self._capacity, self._unknown))

    def beside(self, name: str) -> str | None:
        """One that lies in the module of the tensor ``name``, as the parts of a packed weight do."""
        return self._by_module.get(module_of(name))

    def in_place_of(self, pattern: str, name: str, sizes: Sizes | None) -> str | None:
        """One that may hold the values of the absent tensor ``name``, alone or with others of its layer."""
        count, layer = least_count(sizes), _place_of(name)[0]
        if layer is not None:
            return self.beside(name) or self._in_layer(pattern, layer, max(count, 1))
        is_sized = sizes is not None and None not in sizes
        outside = self._by_layer.get(None, {}).values()
        fitting = (each for each in outside if not is_sized or each in self._quantised or self._capacity(each) == count)
        return self.beside(name) or next(fitting, None)

    def _in_layer(self, pattern: str, layer: int, count: int) -> str | None:
        # What the layers that have this tensor hold beside it, such as a buffer, does not replace it.
        if pattern not in self._companions:
            layers = {_place_of(name)[0] for name in self._found[pattern]}
            self._companions[pattern] = {role for each in layers for role in self._by_layer.get(each, ())}
        if (pattern, layer) not in self._room:
            others = [
                name for role, name in self._by_layer.get(layer, {}).items() if role not in self._companions[pattern]
            ]
            self._room[pattern, layer] = sum(map(self._capacity, others)), next(iter(others), None)
        room, example = self._room[pattern, layer]
        return example if room >= count else None

    def _capacity(self, name: str) -> int:
        """How many values a tensor may stand for."""
        tensor, parts = self._unknown[name], self._quantised.get(name)
        count = max(math.prod(each.shape) for each in (parts.values() if parts else [tensor]))
        is_packed = parts or (tensor.dtype not in PLAIN_TYPES and _place_of(name)[0] is not None)
        return count * _DENSEST_PACKING if is_packed else count

    @cached_property
    def _by_layer(self) -> dict[int | None, dict[str, str]]:
        """The names by their layer, and by the rest of the name."""
        layers: dict[int | None, dict[str, str]] = defaultdict(dict)
        for name in self._unknown:
            layer, role = _place_of(name)
            layers[layer][role] = name
        return layers

    @cached_property
    def _by_module(self) -> dict[str, str]:
        """A name for each beginning of one that ends at a dot or an underscore."""
        return {
            name[: separator.start()]: name
            for name in self._unknown
            if not name.endswith(".bias")
            for separator in re.finditer(r"[._]", name)
        }


def module_of(name: str) -> str:
    """The name without its last step, if that is ``weight`` or ``bias``."""
    return name.removesuffix(".weight").removesuffix(".bias")


def _place_of(name: str) -> tuple[int | None, str]:
    """The first number in a name, and the name without it."""
    number = _FIRST_NUMBER.search(name)
    if number is None or len(number[0]) > 9:
        return None, name
    return int(number[0]), name[: number.start()] + name[number.end() :]
