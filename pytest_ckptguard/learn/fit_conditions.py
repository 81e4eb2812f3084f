"""Find a condition under which a tensor is sure to exist."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import combinations, product
from math import log
from operator import and_, or_
from typing import NamedTuple

from pytest_ckptguard.learn.entries import Fields
from pytest_ckptguard.learn.rows import Observations, Row
from pytest_ckptguard.validator.contract_format import INDICES
from pytest_ckptguard.validator.formula import UNKNOWN

_MAX_CLAUSES = 5
_MAX_TESTS = 6
# Any other number would fit the index of a layer only by chance.
_ABOUT_LAYERS = re.compile(r"layer|block|depth|dense|first|last|start|step|freq|period|interval|every|pattern|offset")


class Test(NamedTuple):
    """A simple condition, and the rows in which it holds, as bits."""

    text: str
    sure: int
    possible: int  # those too in which it is unknown


def candidate_tests(fields: Fields, keys: Iterable[str], depth: int) -> Iterator[tuple[str, str]]:
    """The simple conditions on these fields and on ``depth`` indices, each with its negation, the plainest first."""
    keys = [key for key in sorted(keys) if key in fields]
    numbers = [key for key in keys if fields[key].is_number]
    indices = INDICES[:depth]
    for key in keys:
        field = fields[key]
        if field.type == "flag":
            yield key, f"not {key}"
        elif field.type == "word":
            yield from ((f"{key} == {word!r}", f"{key} != {word!r}") for word in field.values or ())
        elif field.type == "list" and indices and field.values is not None:
            yield from ((f"{key}[i] == {word!r}", f"{key}[i] != {word!r}") for word in field.values)
            for words in map(list, combinations(field.values[:10], 2)):
                yield f"{key}[i] in {words!r}", f"{key}[i] not in {words!r}"
        elif field.type == "list" and indices:
            yield f"i in {key}", f"i not in {key}"
            yield f"{key}[i] > 0", f"{key}[i] <= 0"
            yield f"i < len({key}) - 1", f"i >= len({key}) - 1"
    for key in numbers:
        if fields[key].if_null == "None":
            yield f"{key} is None", f"{key} is not None"
            yield from ((f"{key} == {value}", f"{key} != {value}") for value in (1, 2))
        yield f"{key} > 0", f"{key} <= 0"
        yield f"{key} != 0", f"{key} == 0"
        yield f"{key} > 1", f"{key} <= 1"
    for index in indices:
        yield f"{index} == 0", f"{index} > 0"
    for key in filter(_ABOUT_LAYERS.search, numbers) if indices else ():
        yield f"i >= {key}", f"i < {key}"
        yield f"i == {key} - 1", f"i != {key} - 1"
        yield f"(i + 1) % {key} == 0", f"(i + 1) % {key} != 0"
        yield f"i % {key} == 0", f"i % {key} != 0"
    for period, offset in product(numbers, repeat=2) if indices else ():
        if "offset" in offset and period != offset and _ABOUT_LAYERS.search(period):
            yield f"i % {period} == {offset}", f"i % {period} != {offset}"
    for one, other in combinations(numbers, 2):
        yield f"{one} != {other}", f"{one} == {other}"


def evaluate_tests(observations: Observations, pairs: Iterable[tuple[str, str]], rows: Sequence[Row]) -> list[Test]:
    """The tests that tell some of the rows from others. Of two that agree in every row, the first is kept."""
    everything = (1 << len(rows)) - 1
    tests: dict[tuple[int, int], Test] = {}
    for text, negation in pairs:
        results = observations.evaluate(text, rows)
        unknown, possible = bits(result is UNKNOWN for result in results), bits(map(bool, results))
        false = everything & ~possible
        for test in (Test(text, possible & ~unknown, possible), Test(negation, false, false | unknown)):
            if test.sure and test.possible != everything:
                tests.setdefault((test.sure, test.possible), test)
    return list(tests.values())


def fit_condition(observations: Observations, rows: Sequence[Row], pairs: Iterable[tuple[str, str]]) -> str | None:
    """A condition that holds in no row without the tensor, or None if every row has it.

    It ends with "or unknown" if it does not account for all rows that have the tensor.
    """
    present = bits(bool(row.seen) for row in rows)
    absent = bits(not row.seen for row in rows)
    if not absent:
        return None
    tests = evaluate_tests(observations, pairs, rows)
    clauses, is_complete = _cover(tests, present, absent)
    if is_complete:
        return _as_text(clauses)
    opposite, is_complete = _cover(tests, absent, present)
    if is_complete:
        return f"not ({_as_text(opposite)})"
    # The true cause is not among the tests, so all but the broadest clause may fit by chance.
    return _as_text([*clauses[:1], [Test("unknown", 0, 0)]])


def _as_text(clauses: list[list[Test]]) -> str:
    texts = [" and ".join(test.text for test in clause) for clause in clauses]
    return " or ".join(f"({text})" if " and " in text and len(texts) > 1 else text for text in texts)


def _cover(tests: list[Test], present: int, absent: int) -> tuple[list[list[Test]], bool]:
    """Alternatives of which none holds in an absent row, and whether they account for every present one."""
    clauses: list[list[Test]] = []
    left = present
    while left and len(clauses) < _MAX_CLAUSES:
        clause = _clause(tests, left, absent)
        if not clause:
            break
        clauses.append(sorted(clause, key=tests.index))
        left &= ~_possible_in_all(clause)
    for clause in list(clauses):
        others = reduce(or_, (_possible_in_all(other) for other in clauses if other is not clause), 0)
        if not present & _sure_in_all(clause) & ~others:
            clauses.remove(clause)
    return clauses, bool(clauses) and not left


def bits(flags: Iterable[bool]) -> int:
    """The first flag is the lowest bit."""
    return int("0" + "".join("1" if flag else "0" for flag in flags)[::-1], 2)


def _clause(tests: list[Test], present: int, absent: int) -> list[Test]:
    """Tests that together rule out every absent row, chosen greedily by their gain of information."""
    clause: list[Test] = []
    kept, wrong = present, absent
    while wrong and len(clause) < _MAX_TESTS:
        useful = [test for test in tests if test.sure & kept and wrong & ~test.sure]
        if not useful:
            return []
        # A test that holds wherever the tensor exists loses nothing, so it is sure to belong.
        necessary = [test for test in useful if not kept & ~test.possible]
        clause.append(max(necessary or useful, key=lambda test: _gain(test, kept, wrong)))
        kept &= clause[-1].sure
        wrong &= clause[-1].sure
    if wrong:
        return []
    for test in list(clause):
        rest = [other for other in clause if other is not test]
        if rest and not absent & _sure_in_all(rest):
            clause = rest
    return clause


def _gain(test: Test, present: int, absent: int) -> float:
    def purity(right: int, wrong: int) -> float:
        return log(right.bit_count() / (right.bit_count() + wrong.bit_count()))

    kept = present & test.sure
    return kept.bit_count() * (purity(kept, absent & test.sure) - purity(present, absent))


def _sure_in_all(tests: list[Test]) -> int:
    return reduce(and_, (test.sure for test in tests))


def _possible_in_all(tests: list[Test]) -> int:
    return reduce(and_, (test.possible for test in tests))
