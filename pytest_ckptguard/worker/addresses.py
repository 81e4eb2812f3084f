"""Find the parent's item among the worker's. Node ids will not do: they can differ between processes."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import pytest

from pytest_ckptguard.results import TWIN_SUFFIX
from pytest_ckptguard.worker.fingerprint import fingerprint

FunctionKey = tuple[str, ...]  # the file, the classes and the function


class Address(NamedTuple):
    function: FunctionKey
    name: str
    values: str  # the fingerprint of the parameters
    position: tuple[int, ...]
    marks: tuple[str, ...]  # those of the parameters alone

    @classmethod
    def of(cls, item: pytest.Item) -> "Address":
        """Take it before any test runs, since a test may change its parameters."""
        name = item.name.removesuffix(TWIN_SUFFIX)
        classes = (node.name for node in item.listchain() if isinstance(node, pytest.Class))
        function = (str(item.path), *classes, getattr(item, "originalname", name))
        callspec = getattr(item, "callspec", None)
        if callspec is None:
            return cls(function, name, "", (), ())
        marks = tuple(f"{mark.name}:{fingerprint({'': mark.args, **mark.kwargs})}" for mark in callspec.marks)
        return cls(function, name, fingerprint(callspec.params), tuple(callspec.indices.values()), marks)


def parameters_of(item: pytest.Item) -> dict[str, Any]:
    parameters: dict[str, Any] = getattr(getattr(item, "callspec", None), "params", {})
    return parameters


class Directory:
    """The worker's items, by address."""

    def __init__(self, items: Iterable[pytest.Item]) -> None:
        self._by_function: defaultdict[FunctionKey, list[tuple[Address, pytest.Item]]] = defaultdict(list)
        self._by_values: defaultdict[tuple[FunctionKey, str], dict[str, pytest.Item]] = defaultdict(dict)
        for item in items:
            address = Address.of(item)
            self._by_function[address.function].append((address, item))
            self._by_values[address.function, address.values][address.name] = item

    def find(self, address: Address) -> pytest.Item | None:
        """The item with the same parameters; of several, the one of the same name."""
        by_name = self._by_values.get((address.function, address.values), {})
        if address.name in by_name:
            return by_name[address.name]
        equals = [(own, item) for own, item in self._by_function[address.function] if own.values == address.values]
        return _closest(address, equals)

    def find_stand_in(self, address: Address) -> pytest.Item | None:
        """An item of the function that can take the parent's values in place of its own."""
        item = _closest(address, self._by_function[address.function])
        if item is None or not address.values:
            return None
        # Its own values are about to go, so it must not be found by them any more.
        entries = self._by_function[address.function]
        own = next(own for own, other in entries if other is item)
        self._by_values[own.function, own.values].pop(own.name, None)
        entries[entries.index((own, item))] = (own._replace(values=address.values), item)
        return item

    def find_any(self, address: Address, but: pytest.Item | None = None) -> pytest.Item | None:
        """Some item of the function, which has the same fixtures of wider scope."""
        return next((item for _, item in self._by_function[address.function] if item is not but), None)


def _closest(address: Address, candidates: list[tuple[Address, pytest.Item]]) -> pytest.Item | None:
    same_marks = [(own, item) for own, item in candidates if own.marks == address.marks]
    in_place = (item for own, item in same_marks if own.position == address.position)
    return next(in_place, same_marks[0][1] if same_marks else None)
