"""A stored tensor: its type and shape, and a way to get its bytes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytest_ckptguard.formats.content import Content, Piece, Span, chunks, first_bytes, read_all, zeros
from pytest_ckptguard.validator import TensorInfo

__all__ = ["Array", "Packing", "Shape", "Tensor", "aligned", "dtype_named"]

Array = NDArray[Any]
Shape = tuple[int, ...]


class Packing(NamedTuple):
    """A type that numpy lacks, stored as blocks along the last axis: ``Packing("Q8_0", 32, 34)``."""

    name: str
    elements: int
    nbytes: int


@dataclass(frozen=True, eq=False)
class Tensor:
    """A stored tensor. Its bytes are read only when ``content`` is called."""

    dtype: np.dtype[Any]  # uint8 for a packed tensor
    shape: Shape  # in elements and in numpy's order, for a packed tensor too
    content: Callable[[], Content]  # the bytes: row-major and little-endian
    packing: Packing | None = None

    @classmethod
    def of(cls, array: Array, packing: Packing | None = None) -> "Tensor":
        """The tensor that holds this array's values."""
        dtype = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
        shape = array.shape
        if packing:
            shape = (*shape[:-1], shape[-1] // packing.nbytes * packing.elements)
        return cls(dtype, shape, lambda: array.astype(dtype, copy=False).tobytes(), packing)

    @classmethod
    def stored(cls, path: Path, info: TensorInfo, packing: Packing | None) -> "Tensor":
        """The tensor that a parser has found in the file at ``path``."""
        span = Span(path, info.offset, info.nbytes)
        return cls(dtype_named("uint8" if packing else info.dtype), info.shape, lambda: span, packing)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if self.packing:
            return self.size * self.packing.nbytes // self.packing.elements
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @cached_property
    def type_name(self) -> str:
        return self.packing.name if self.packing else self.dtype.name

    def array(self) -> Array:
        """A private, writable copy. A packed tensor comes as its bytes: a row of them for each row, else flat."""
        data = np.empty(self.nbytes, np.uint8)
        filled = 0
        for chunk in chunks(self.content()):
            data[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
            filled += len(chunk)
        if not self.packing:
            return data.view(self.dtype).reshape(self.shape)
        if not self.shape or self.shape[-1] % self.packing.elements:
            return data
        return data.reshape(*self.shape[:-1], self.shape[-1] // self.packing.elements * self.packing.nbytes)

    def equals(self, other: "Tensor") -> bool:
        """Whether both have the same type, shape and bytes."""
        if self is other:
            return True
        is_alike = (self.type_name, self.shape) == (other.type_name, other.shape)
        return is_alike and read_all(self.content()) == read_all(other.content())

    def resized(self, shape: Shape) -> "Tensor":
        """The same bytes under another shape, cut or repeated to fit."""
        needed, held = replace(self, shape=shape).nbytes, self.nbytes

        def content() -> Iterator[Piece]:
            if not held:
                yield from zeros(needed)
                return
            for start in range(0, needed, held):
                yield from first_bytes(self.content(), needed - start)

        return Tensor(self.dtype, shape, content, self.packing)


def aligned(size: int, alignment: int) -> int:
    """``size``, rounded up to a multiple of ``alignment``."""
    return size + -size % alignment


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    """The dtype that numpy and torch both call ``name``, bfloat16 and the float8 kinds included."""
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes  # takes longer than all the cases of a small checkpoint

    return np.dtype(getattr(ml_dtypes, name, name))


_TORCH_DTYPES = {
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
}
_TORCH_PACKINGS = {kind.name: kind for kind in (Packing("float4_e2m1fn_x2", 1, 1), Packing("complex32", 1, 4))}


def from_torch_name(dtype: str, shape: Shape, content: Callable[[], Content]) -> Tensor | None:
    """A tensor whose type torch calls ``dtype``; None where that is no type of plain values."""
    if dtype in _TORCH_PACKINGS:
        return Tensor(np.dtype(np.uint8), shape, content, _TORCH_PACKINGS[dtype])
    return Tensor(dtype_named(dtype), shape, content) if dtype in _TORCH_DTYPES else None


def torch_name(tensor: Tensor) -> str | None:
    return tensor.type_name if tensor.type_name in (*_TORCH_DTYPES, *_TORCH_PACKINGS) else None
