"""Digest what a loader returned, so that two results can be compared after their files are gone."""

import dataclasses
import enum
import hashlib
import io
import os
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

ADDED_BY_A_VARIANT = "ckptguard"  # every key and file that a valid variant adds has this in its name
_OF_THE_CONTAINER = ("general.alignment", "GGUF.version", "GGUF.kv_count")  # GGUF lists these among the metadata
_PLAIN = (str, int, float, complex, bool, type(None))
_MACHINERY = ("logging", "threading", "_thread", "mmap")
_MAX_DEPTH = 40
_MAX_OBJECTS = 1_000_000


class _Undigestible(Exception):
    """Part of the result cannot be read, so nothing can be said about the whole."""


def digest(result: object) -> bytes | None:
    """Hash a result, or return None if it cannot be read. What a lazy loader raises as it is read passes through."""
    return _walk(result, _Walk(hashing=True))


def drain(result: object) -> None:
    """Read a lazy result as ``digest`` would, at less cost."""
    if not (type(result) is dict and all(map(_is_array, result.values()))):  # the usual result, with nothing lazy
        _walk(result, _Walk(hashing=False))


def _walk(result: object, walk: "_Walk") -> bytes | None:
    try:
        found = walk.visit(result, 0)
    except _Undigestible:
        return None
    return found if walk.is_whole and result is not None else None


class _Walk:
    def __init__(self, hashing: bool) -> None:
        self.is_whole = True
        self._hashing = hashing
        self._open: set[int] = set()
        self._objects = 0

    def visit(self, value: Any, depth: int) -> bytes:
        if type(value) in _PLAIN:
            return repr(value).encode(errors="backslashreplace")
        if _is_array(value):
            return self._array(value, depth) if self._hashing else b""
        self._objects += 1
        if depth > _MAX_DEPTH or self._objects > _MAX_OBJECTS:
            raise _Undigestible
        if id(value) in self._open:
            return b"cycle"
        self._open.add(id(value))
        try:
            return self._container(value, depth + 1)
        finally:
            self._open.discard(id(value))

    def _container(self, value: Any, depth: int) -> bytes:
        if type(value).__module__ in _MACHINERY or isinstance(value, io.IOBase):
            return b"machinery"
        if isinstance(value, Mapping):
            return self._unordered(self._entry(key, value[key], depth) for key in value if not _may_vary(key))
        if isinstance(value, bytes | bytearray | memoryview):
            return self._joined([bytes(value)])
        if isinstance(value, str | int | float | enum.Enum | os.PathLike | type):
            return repr(value).encode(errors="backslashreplace")
        if isinstance(value, Set):
            return self._unordered(self.visit(member, depth) for member in value if not _may_vary(member))
        if isinstance(value, Sequence | Iterator) or type(value).__name__.endswith(("_values", "ValuesView")):
            return self._sequence(value, depth)
        if callable(getattr(type(value), "state_dict", None)):
            return self.visit(value.state_dict(), depth)
        if dataclasses.is_dataclass(value):
            return self.visit(
                {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}, depth
            )
        if hasattr(value, "__array__"):
            return self._array(value, depth) if self._hashing else b""
        if isinstance(value, types.ModuleType | types.FunctionType | types.MethodType):
            return value.__name__.encode()
        return self._other(value, depth)

    def _other(self, value: object, depth: int) -> bytes:
        """Hash an object's public attributes. The private ones are a reader's own state, such as a map of the file."""
        slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
        names = [name for name in (*getattr(value, "__dict__", ()), *slots) if not name.startswith("_")]
        if attributes := {name: each for name in names if not isinstance(each := getattr(value, name, None), Iterator)}:
            return self.visit(attributes, depth)
        text = repr(value)
        self.is_whole &= " at 0x" not in text  # it shows nothing of what it holds
        return text.encode(errors="backslashreplace")

    def _sequence(self, members: Iterable[Any], depth: int) -> bytes:
        """Hash a sequence. One of (name, value) pairs counts as a mapping, since its order is the file's."""
        parts, are_named = [], True
        for member in members:  # one at a time: a loader may reuse its buffer
            is_named = type(member) in (tuple, list) and len(member) == 2 and isinstance(member[0], str)
            are_named &= is_named
            if not _may_vary(member[0] if is_named else member):
                parts.append(self.visit(member, depth))
            self._objects += 1
            if self._objects > _MAX_OBJECTS:
                raise _Undigestible
        return self._unordered(parts) if are_named else self._joined(parts)

    def _entry(self, key: object, value: object, depth: int) -> bytes:
        return self.visit(key, depth) + b"=" + self.visit(value, depth)

    def _unordered(self, parts: Iterable[bytes]) -> bytes:
        return self._joined(sorted(parts))

    def _joined(self, parts: Sequence[bytes]) -> bytes:
        return hashlib.sha256(repr(list(map(len, parts))).encode() + b"".join(parts)).digest() if self._hashing else b""

    def _array(self, value: Any, depth: int) -> bytes:
        import numpy as np

        try:
            if hasattr(value, "detach"):  # torch: numpy has no bfloat16, so take the bytes
                import torch

                tensor = value.detach().cpu().resolve_conj().resolve_neg()
                data = tensor.contiguous().reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0)
            else:
                data = np.ascontiguousarray(value)
                if data.dtype.hasobject:
                    return self.visit(data.tolist(), depth + 1)
            found = hashlib.sha256(data.reshape(-1).view(np.uint8).data)
        except Exception:  # a meta or sparse tensor, or an unknown library's
            self.is_whole = False
            return b""
        kind = data.dtype.type if isinstance(value, np.ndarray) else getattr(value, "dtype", None)
        found.update(f"{kind}{tuple(getattr(value, 'shape', ()))}".encode())
        return found.digest()


def _is_array(value: object) -> bool:
    return hasattr(type(value), "dtype") and hasattr(value, "shape") and not isinstance(value, Mapping)


def _may_vary(key: object) -> bool:
    return isinstance(key, str) and (key in _OF_THE_CONTAINER or (ADDED_BY_A_VARIANT in key and os.sep not in key))
