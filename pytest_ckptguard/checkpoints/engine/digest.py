"""Digest what a loader returned, so that two results can be compared after their files are gone."""

import contextlib
import dataclasses
import enum
import hashlib
import io
import os
import types
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from pytest_ckptguard.checkpoints.engine.members import ROOT, Member
from pytest_ckptguard.checkpoints.engine.summary import LONGEST_HASH, Summary, summarise

ADDED_BY_A_VARIANT = "ckptguard"  # every key and file that a valid variant adds has this in its name
_OF_THE_CONTAINER = ("general.alignment", "GGUF.version", "GGUF.kv_count")  # GGUF lists these among the metadata
_PLAIN = (str, int, float, complex, bool, type(None))
_MACHINERY = ("logging", "threading", "_thread", "mmap")
_NO_RESULT = "the test returned no result"
MAX_DEPTH = 40
MAX_MEMBERS = 1_000_000


class Digest(NamedTuple):
    """A hash of a result, or the reason why there is none."""

    value: bytes | None = None
    why_unread: str = ""
    summaries: Sequence[Summary] = ()  # of its numbers, for a form that states the model differently
    members: Mapping[str, Member] = {}  # by the way to each, such as result['config']['eps']

    @property
    def is_none(self) -> bool:
        return self.why_unread == _NO_RESULT


class _TooLarge(Exception):
    """The result is past a limit, so nothing can be said about the whole."""


def digest(result: object, with_summaries: bool = False) -> Digest:
    """Hash a result. What a lazy loader raises as it is read passes through."""
    if result is None:
        return Digest(why_unread=_NO_RESULT)
    walk = _Walk(hashing=True, summarising=with_summaries)
    try:
        value = walk.visit(result, 0)
    except _TooLarge as limit:
        return Digest(why_unread=str(limit))
    if walk.unreadable:
        return Digest(
            why_unread=f"a member of the result cannot be read ({walk.unreadable}); return arrays in its place"
        )
    return Digest(value, summaries=walk.summaries, members=walk.members)


def drain(result: object) -> Digest:
    """Read a lazy result as ``digest`` would, at less cost and with no hash."""
    if not (type(result) is dict and all(map(_is_array, result.values()))):  # the usual result, with nothing lazy
        with contextlib.suppress(_TooLarge):
            _Walk(hashing=False, summarising=False).visit(result, 0)
    return Digest()


class _Walk:
    def __init__(self, hashing: bool, summarising: bool) -> None:
        self.unreadable = ""  # the name of a type
        self.summaries: list[Summary] = []
        self.members: dict[str, Member] = {}
        self._name = ROOT  # of what is being visited
        self._hashing = hashing
        self._summarising = summarising
        self._open: set[int] = set()
        self._count_so_far = 0

    def visit(self, value: Any, depth: int) -> bytes:
        if self._summarising and isinstance(value, int | float | bytes | bytearray | memoryview | list | tuple):
            summary = summarise(value)
            if summary:
                self.summaries.append(summary._replace(member=self._name))
                return self._without_summaries(value, depth)
        if type(value) in _PLAIN:
            return self._shown_as(repr(value), is_text=type(value) is str)
        if _is_array(value):
            return self._array(value, depth)
        self._count()
        if depth > MAX_DEPTH:
            raise _TooLarge(f"the result is nested more than {MAX_DEPTH} deep, which is the limit")
        if id(value) in self._open:
            return b"cycle"
        self._open.add(id(value))
        try:
            return self._container(value, depth + 1)
        finally:
            self._open.discard(id(value))

    def _visit_as(self, step: str, value: Any, depth: int) -> bytes:
        """Visit a member of the current value. ``step`` leads to it, as ``[0]`` does."""
        outer, self._name = self._name, self._name + step
        try:
            return self.visit(value, depth)
        finally:
            self._name = outer

    def _shown_as(self, text: str, found: bytes = b"", is_text: bool = True) -> bytes:
        """Record a value that has no members. Its text stands for its hash, unless that is given."""
        found = found or text.encode(errors="backslashreplace")
        if self._hashing:
            self.members[self._name] = Member(found, text, is_text=is_text)
        return found

    def _without_summaries(self, value: Any, depth: int) -> bytes:
        was_summarising, self._summarising = self._summarising, False
        try:
            return self.visit(value, depth)
        finally:
            self._summarising = was_summarising

    def _count(self) -> None:
        self._count_so_far += 1
        if self._count_so_far > MAX_MEMBERS:
            raise _TooLarge(f"the result has more than {MAX_MEMBERS:,} members, which is the limit; return arrays")

    def _container(self, value: Any, depth: int) -> bytes:
        if type(value).__module__ in _MACHINERY or isinstance(value, io.IOBase):
            return b"machinery"
        if isinstance(value, Mapping):
            return self._unordered(self._entry(key, value[key], depth) for key in value if not _may_vary(key))
        if isinstance(value, bytes | bytearray | memoryview):
            data = bytes(value)
            return self._shown_as(f"{len(data)} bytes", self._joined([data]), is_text=len(data) <= LONGEST_HASH)
        if isinstance(value, str | int | float | enum.Enum | os.PathLike | type):
            return self._shown_as(repr(value), is_text=not isinstance(value, int | float))
        if isinstance(value, Set):
            kept = (member for member in value if not _may_vary(member))
            return self._unordered(self._visit_as(f"{{{member!r:.60}}}", member, depth) for member in kept)
        if type(value) in (list, tuple) and len(value) > 100 and {type(member) for member in value} <= {int, float}:
            found = self._joined([repr(list(value)).encode()])  # a tensor as a list, which may be very long
            if self._hashing:
                self.members[self._name] = Member.of_array(found, "a list", np.array(value, object))
            return found
        if isinstance(value, Sequence | Iterator) or type(value).__name__.endswith(("_values", "ValuesView")):
            return self._sequence(value, depth)
        if callable(getattr(type(value), "state_dict", None)):
            return self.visit(value.state_dict(), depth)
        if hasattr(value, "__array__") and not dataclasses.is_dataclass(value):
            return self._array(value, depth)
        if isinstance(value, types.ModuleType | types.FunctionType | types.MethodType):
            return value.__name__.encode()
        return self._other(value, depth)

    def _other(self, value: Any, depth: int) -> bytes:
        """Hash what an object yields, and its public attributes. The private ones are a reader's own state."""
        parts = []
        if isinstance(value, AsyncIterable):
            parts.append(self._sequence(_synchronously(value), depth))
        elif isinstance(value, Iterable):
            parts.append(self._sequence(value, depth))
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
        else:
            slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
            names = [name for name in (*getattr(value, "__dict__", ()), *slots) if not name.startswith("_")]
            names = [name for name in names if not isinstance(getattr(value, name, None), Iterator)]
            names += [
                name for name, held in getattr(value, "__dict__", {}).items() if _backs_property(value, name, held)
            ]
        if names:
            parts.append(self.visit({name: getattr(value, name, None) for name in names}, depth))
        if parts:
            return self._joined(parts)
        text = repr(value)
        if " at 0x" in text:  # it shows nothing of what it holds
            self.unreadable = _type_name(value)
        return self._shown_as(text)

    def _sequence(self, members: Iterable[Any], depth: int) -> bytes:
        """Hash a sequence. One of (name, value) pairs counts as a mapping, since its order is the file's."""
        parts: list[bytes] = []
        are_named = True
        for member in members:  # one at a time: a loader may reuse its buffer
            is_named = type(member) in (tuple, list) and len(member) == 2 and isinstance(member[0], str)
            are_named &= is_named
            if not _may_vary(member[0] if is_named else member):
                step = f"[{len(parts)}]"
                parts.append(
                    self._entry(member[0], member[1], depth) if is_named else self._visit_as(step, member, depth)
                )
            self._count()
        return self._unordered(parts) if are_named else self._joined(parts)

    def _entry(self, key: object, value: object, depth: int) -> bytes:
        name = (
            _Walk(self._hashing, summarising=False).visit(key, depth) if type(key) is not str else ascii(key).encode()
        )
        return name + b"=" + self._visit_as(f"[{key!r}]", value, depth)

    def _unordered(self, parts: Iterable[bytes]) -> bytes:
        return self._joined(sorted(parts))

    def _joined(self, parts: Sequence[bytes]) -> bytes:
        return hashlib.sha256(repr(list(map(len, parts))).encode() + b"".join(parts)).digest() if self._hashing else b""

    def _array(self, value: Any, depth: int) -> bytes:
        if not self._hashing:
            return b""
        try:
            if type(value).__module__.startswith("torch") or hasattr(value, "resolve_conj"):
                import torch

                # numpy has no bfloat16, so take the bytes.
                array = value.detach().cpu().resolve_conj().resolve_neg()
                data = array.contiguous().reshape(-1).view(torch.uint8).numpy() if array.numel() else np.empty(0)
            else:
                array = data = np.ascontiguousarray(_for_numpy(value))
                if data.dtype.hasobject:
                    if not isinstance(value, np.ndarray):
                        raise TypeError("numpy has only wrapped it")
                    return self.visit(data.tolist(), depth + 1)
            found = hashlib.sha256(data.reshape(-1).view(np.uint8).data)
            summary = summarise(value if isinstance(value, np.generic) else array) if self._summarising else None
        except Exception:  # a meta or sparse tensor, or an unknown library's
            self.unreadable = _type_name(value)
            return b""
        if summary:
            self.summaries.append(summary._replace(member=self._name))
        # By its plain name: a loader may return torch's tensors for one container, and numpy's for another.
        dtype = getattr(value, "dtype", None)
        kind = data.dtype.type.__name__ if isinstance(value, np.ndarray) else str(dtype).removeprefix("torch.")
        found.update(f"{kind}{tuple(getattr(value, 'shape', ()))}".encode())
        self.members[self._name] = Member.of_array(found.digest(), kind, array)
        return found.digest()


def _for_numpy(array: Any) -> Any:
    if hasattr(array, "numpy"):
        return array.numpy()
    # MLX hands its bfloat16 to numpy in no other way.
    return array.tolist() if type(array).__module__ == "mlx.core" and "bfloat16" in str(array.dtype) else array


def _synchronously(members: AsyncIterable[Any]) -> Iterator[Any]:
    import asyncio

    async def take(iterator: Any) -> Any:
        return await anext(iterator)

    loop, iterator = asyncio.new_event_loop(), aiter(members)
    try:
        while True:
            yield loop.run_until_complete(take(iterator))
    except StopAsyncIteration:
        return
    finally:
        loop.close()


def _is_array(value: object) -> bool:
    if isinstance(value, Mapping | type) or not (hasattr(type(value), "dtype") or hasattr(type(value), "numpy")):
        return False
    return hasattr(value, "shape")


def _backs_property(owner: object, name: str, held: object) -> bool:
    """Tell whether a private attribute holds the arrays of a public property, as `_weights` does for `weights`."""
    if not (name.startswith("_") and isinstance(getattr(type(owner), name[1:], None), property)):
        return False
    return _is_array(held) or (isinstance(held, dict) and any(map(_is_array, held.values())))


def _type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def _may_vary(key: object) -> bool:
    return isinstance(key, str) and (key in _OF_THE_CONTAINER or (ADDED_BY_A_VARIANT in key and os.sep not in key))
