"""The tensors of files in which each tensor's data follows that of the one before."""

from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from functools import cached_property

from .info import TensorInfo


class TensorTable(Mapping[str, TensorInfo]):
    """Tensors by name, whose offsets are worked out when one of them is first asked for.

    A large model has tens of thousands of tensors and few shapes. No check needs an offset, and one object for each
    tensor would cost a quarter of the validator's time, most of it in the garbage collector. So ``outlines`` has one
    object for all tensors of a file that are alike, and its ``offset`` is where that file's data begins.
    """

    def __init__(self, outlines: dict[str, TensorInfo]) -> None:
        self.outlines = outlines  # in the order of the files, and of the data in each

    @cached_property
    def _tensors(self) -> dict[str, TensorInfo]:
        tensors: dict[str, TensorInfo] = {}
        ends: dict[str, int] = {}
        for name, (file, dtype, shape, data_start, nbytes) in self.outlines.items():
            offset = ends.get(file, data_start)
            tensors[name], ends[file] = TensorInfo(file, dtype, shape, offset, nbytes), offset + nbytes
        return tensors

    def __getitem__(self, name: str) -> TensorInfo:
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self.outlines

    def __iter__(self) -> Iterator[str]:
        return iter(self.outlines)

    def __len__(self) -> int:
        return len(self.outlines)

    def __or__(self, other: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
        return {**self._tensors, **other}

    def __ror__(self, other: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
        return {**other, **self._tensors}

    def __repr__(self) -> str:
        return repr(self._tensors)

    def keys(self) -> KeysView[str]:
        return self.outlines.keys()

    def values(self) -> ValuesView[TensorInfo]:
        return self._tensors.values()

    def items(self) -> ItemsView[str, TensorInfo]:
        return self._tensors.items()


def outlines_of(tensors: Mapping[str, TensorInfo]) -> Mapping[str, TensorInfo]:
    """The tensors for a caller that reads no offset."""
    return tensors.outlines if isinstance(tensors, TensorTable) else tensors


def joined_tables(parts: list[Mapping[str, TensorInfo]]) -> TensorTable | None:
    """The tensors of several files as one table. None unless each part is a table, and no name is in two."""
    outlines: dict[str, TensorInfo] = {}
    for part in parts:
        if not isinstance(part, TensorTable):
            return None
        outlines.update(part.outlines)
    return TensorTable(outlines) if len(outlines) == sum(map(len, parts)) else None
