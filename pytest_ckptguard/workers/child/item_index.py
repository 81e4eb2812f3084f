"""Find the parent's item among the worker's."""

from collections import defaultdict
from collections.abc import Iterable

import pytest

from pytest_ckptguard.workers.protocol.addresses import Address, FunctionKey


class ItemIndex:
    """The worker's items, by address."""

    def __init__(self, items: Iterable[pytest.Item]) -> None:
        self._by_function: defaultdict[FunctionKey, list[tuple[Address, pytest.Item]]] = defaultdict(list)
        self._by_values: defaultdict[tuple[FunctionKey, str], dict[str, pytest.Item]] = defaultdict(dict)
        for item in items:
            address = Address.of(item)
            self._by_function[address.function].append((address, item))
            self._by_values[address.function, address.values][address.name] = item

    def find(self, address: Address) -> pytest.Item | None:
        """Find the item with the same parameters; of several, the one with the same name."""
        by_name = self._by_values.get((address.function, address.values), {})
        if address.name in by_name:
            return by_name[address.name]
        equals = [(own, item) for own, item in self._by_function[address.function] if own.values == address.values]
        return _closest(address, equals)

    def find_stand_in(self, address: Address) -> pytest.Item | None:
        """Find an item of the function that can take the parent's values in place of its own."""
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
        """Find any item of the function, since it has the same fixtures of wider scope."""
        return next((item for _, item in self._by_function[address.function] if item is not but), None)


def _closest(address: Address, candidates: list[tuple[Address, pytest.Item]]) -> pytest.Item | None:
    same_marks = [(own, item) for own, item in candidates if own.marks == address.marks]
    in_place = (item for own, item in same_marks if own.position == address.position)
    return next(in_place, same_marks[0][1] if same_marks else None)
