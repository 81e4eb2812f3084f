"""Name a test so that the parent and a worker agree. Node ids will not do: they can differ between processes."""

import enum
import hashlib
import re
import types
from collections.abc import Mapping
from typing import NamedTuple

import pytest

from pytest_ckptguard.support.results import TWIN_SUFFIX

_PLAIN = (str, int, float, complex, bool, type(None), range)
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}|id='\d+'")
_MAX_DEPTH = 12
_MAX_OBJECTS = 20_000  # a parameter may lead to the whole heap
FunctionKey = tuple[str, ...]  # the file, the classes and the function


class Address(NamedTuple):
    """Names a test in any process: by its function and the values of its parameters."""

    function: FunctionKey
    name: str
    values: str  # the fingerprint of the parameters
    position: tuple[int, ...]
    marks: tuple[str, ...]  # those of the parameters alone

    @classmethod
    def of(cls, item: pytest.Item) -> "Address":
        """Make an item's address. Do so before any test runs, since a test may change its parameters."""
        name = item.name.removesuffix(TWIN_SUFFIX)
        classes = (node.name for node in item.listchain() if isinstance(node, pytest.Class))
        function = (str(item.path), *classes, getattr(item, "originalname", name))
        callspec = getattr(item, "callspec", None)
        if callspec is None:
            return cls(function, name, "", (), ())
        marks = tuple(f"{mark.name}:{fingerprint({'': mark.args, **mark.kwargs})}" for mark in callspec.marks)
        return cls(function, name, fingerprint(callspec.params), tuple(callspec.indices.values()), marks)


def fingerprint(parameters: Mapping[str, object]) -> str:
    """Describe parameters by value, so that two processes can tell whether they hold the same ones."""
    describer = _Describer()
    text = ";".join(f"{name}={describer.describe(parameters[name], 0)}" for name in sorted(parameters))
    return text if len(text) < 64 else _hashed(text.encode(errors="backslashreplace"))


def _hashed(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()


class _Describer:
    def __init__(self) -> None:
        self._open: set[int] = set()
        self._objects = 0

    def describe(self, value: object, depth: int) -> str:
        if type(value) in _PLAIN:
            return hex(value) if type(value) is int else repr(value)  # repr refuses a very long int
        kind = type(value).__qualname__
        self._objects += 1
        if depth > _MAX_DEPTH or self._objects > _MAX_OBJECTS or id(value) in self._open:
            return kind
        self._open.add(id(value))
        try:
            return f"{kind}({self._contents(value, depth + 1)})"
        except Exception:  # the project's own methods may raise anything
            return kind
        finally:
            self._open.discard(id(value))

    def _contents(self, value: object, depth: int) -> str:
        if isinstance(value, bytes | bytearray):
            return _hashed(value)
        if isinstance(value, enum.Enum):
            return f"{value.name}"
        if isinstance(value, type | types.ModuleType):
            return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', value.__name__)}"
        if isinstance(value, set | frozenset):
            return ",".join(sorted(self.describe(member, depth) for member in value))
        if isinstance(value, dict):
            return ",".join(sorted(self.describe(pair, depth - 1) for pair in value.items()))
        if isinstance(value, list | tuple):
            return ",".join(self.describe(member, depth) for member in value)
        return self.describe(_state(value), depth - 1)


def _state(value: object) -> object:
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__qualname__, value.__code__.co_firstlineno, value.__defaults__, value.__kwdefaults__, cells
    if hasattr(type(value), "__array__") and hasattr(value, "tolist"):  # a tensor's pickle holds its address
        from pytest_ckptguard.checkpoints.engine.digest import digest

        if found := digest(value).value:
            return found
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # it cannot be pickled
        return _ADDRESS.sub("", repr(value)), getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        return reduced
    return *reduced[1:3], *(list(members or ()) for members in reduced[3:5])
