"""Find the formula of a size from many observations: a short sum of products of fields, with whole coefficients."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, combinations_with_replacement, permutations
from typing import Any, NamedTuple

import numpy as np

from pytest_ckptguard.learn.entries import Fields
from pytest_ckptguard.learn.fit_conditions import candidate_tests, evaluate_tests
from pytest_ckptguard.learn.rows import Observations, Row
from pytest_ckptguard.validator.contract_format import INDICES
from pytest_ckptguard.validator.formula import UNKNOWN

_MAX_STEPS = 9  # the search may take in terms that prove to be needless
_MAX_TERMS = 5
_MAX_WEIGHT = 16
_MAX_BRANCHES = 4
_MAX_FACTORS = 12
_SPARE_POINTS = 2  # a formula must fit this many more distinct points than it has terms
_FEWEST_SAMPLES = 4  # for one branch of a formula
_POWERS = "[1, 2, 4, 8, 16, 32]"  # many models double their width at each stage
_DIVISORS = (2, 3, 4, 8, 16)


class _Term(NamedTuple):
    factors: tuple[str, ...]
    values: Any  # one for each point


def fit_size(observations: Observations, rows: Sequence[Row], fields: Fields, causes: Iterable[str]) -> str | None:
    """A formula in the fields ``causes`` that is wrong in no row, or None. It may be unknown in some rows."""
    keys = [key for key in fields if key in causes]
    for key in keys:
        # A field that is null has a default, which is looked for once the formulas are known.
        rows = [row for row, value in zip(rows, observations.evaluate(key, rows), strict=True) if value is not UNKNOWN]
    depth = len(rows[0].numbers) if rows else 0
    factors = _factors(observations, rows, fields, keys, depth)
    branches: list[str] = []
    while rows and len(branches) < _MAX_BRANCHES:
        is_supported = not branches or len({row.sample for row in rows}) >= _FEWEST_SAMPLES
        formula = _polynomial(observations, rows, factors) if is_supported else None
        if formula:
            return " else ".join([*branches, formula])
        branch = _largest_branch(observations, rows, factors, candidate_tests(fields, keys, depth))
        if branch is None:
            break
        text, rows = branch
        branches.append(text)
    return " else ".join([*branches, "unknown"]) if branches else None


def _factors(observations: Observations, rows: Sequence[Row], fields: Fields, keys: list[str], depth: int) -> list[str]:
    factors = [f"{_POWERS}[i]"] if depth else []
    for key in keys:
        if fields[key].is_number:
            factors.append(key)
        elif fields[key].type == "list":
            factors += [f"len({key})", f"{_POWERS}[len({key}) - 1]"]
            if fields[key].values is None:
                by_layer = [*INDICES[:depth], "i - 1", "i + 1"] if depth and _follows(observations, rows, key) else []
                places = [*by_layer, "0", "-1", "1", "2", "3"]
                factors += [f"{key}[{place}]" for place in places]
    return [factor for factor in factors if len(set(observations.evaluate(factor, rows))) > 1 or factor in keys]


def _follows(observations: Observations, rows: Sequence[Row], key: str) -> bool:
    """Whether a list may have an entry for each layer. It has not if it stays as long while the layers get more."""
    last_layers = {row.sample: row.numbers[0] for row in sorted(rows)}
    return len(set(last_layers.values())) == 1 or len(set(observations.evaluate(f"len({key})", rows))) > 1


def _largest_branch(
    observations: Observations, rows: Sequence[Row], factors: list[str], pairs: Iterable[tuple[str, str]]
) -> tuple[str, list[Row]] | None:
    """The condition under which one formula fits the most rows, as "formula if condition", and the other rows."""
    tests = evaluate_tests(observations, pairs, rows)
    options = [(test.text, test.sure) for test in tests]
    options += [(f"{one.text} and {other.text}", one.sure & other.sure) for one, other in combinations(tests[:8], 2)]
    # A flag or a word that halves the rows is a likelier cause than a comparison that happens to shave off a few.
    options.sort(
        key=lambda option: (" and " in option[0], any(sign in option[0] for sign in "<>%"), -option[1].bit_count())
    )
    for text, chosen in options[:60]:
        inside = [row for position, row in enumerate(rows) if chosen >> position & 1]
        is_supported = len({row.sample for row in inside}) >= _FEWEST_SAMPLES
        formula = _polynomial(observations, inside, factors) if is_supported else None
        if formula:
            return f"{formula} if {text}", [row for position, row in enumerate(rows) if not chosen >> position & 1]
    return None


def _polynomial(observations: Observations, rows: Sequence[Row], factors: list[str]) -> str | None:
    columns = {factor: observations.evaluate(factor, rows) for factor in factors}
    columns = {name: values for name, values in columns.items() if all(type(v) in (int, float) for v in values)}
    points = list(dict.fromkeys(zip(*columns.values(), (row.seen for row in rows), strict=True)))
    if len({point[:-1] for point in points}) < len(points) or (factors and len(points) <= _SPARE_POINTS):
        return None
    table = np.array(points, dtype=float)
    plain = [_Term((name,), table[:, position]) for position, name in enumerate(columns)][:_MAX_FACTORS]
    for terms in _libraries(plain, len(points)):
        weighted = _sparse_sum(terms, table[:, -1], max(1, min(_MAX_STEPS, len(points) - _SPARE_POINTS)))
        if weighted is not None and _is_natural(weighted, len(points)):
            text = _as_text(weighted)
            if observations.evaluate(text, rows) == [row.seen for row in rows]:
                return text
    return None


def _is_natural(weighted: list[tuple[int, _Term]], points: int) -> bool:
    """Whether a person might have written the sum. With enough odd terms, anything can be fitted."""
    varying = [(weight, term) for weight, term in weighted if term.factors]
    rounded = [term for _, term in varying if any("/" in factor or "int(" in factor for factor in term.factors)]
    is_short = len(varying) <= _MAX_TERMS and len(rounded) <= 2 and (not rounded or len(varying) <= 3)
    return is_short and 2 * len(varying) < max(points, 3) and all(abs(weight) <= _MAX_WEIGHT for weight, _ in varying)


def _libraries(plain: list[_Term], points: int) -> Iterator[list[_Term]]:
    """Ever larger sets of terms, each with its simplest terms first."""
    one = _Term((), np.ones(points))
    whole = [term for term in plain if not (term.values % 1).any()]
    pairs = [_product(*pair) for pair in combinations_with_replacement(whole, 2)]
    yield [one, *whole]
    yield [one, *whole, *pairs]
    cubic = [one, *whole, *pairs, *(_product(*triple) for triple in combinations(whole, 3))]
    yield cubic
    quotients = [_quotient(top, bottom) for top, bottom in permutations(whole, 2) if bottom.values.all()]
    powers = [_Term((" * ".join(term.factors),), term.values) for term in pairs if _POWERS in "".join(term.factors)]
    scaled = [
        _truncated(term, ratio) for term in whole + quotients + powers for ratio in plain if (ratio.values % 1).any()
    ]
    rounded = quotients + scaled
    yield [one, *whole, *rounded, *(_product(term, part) for part in rounded for term in whole)]
    rounded += [_quotient(term, _Term((str(n),), n * one.values)) for term in whole for n in _DIVISORS]
    products = [_product(term, part) for part in rounded for term in [*whole, part, *pairs[:21]]]
    yield [*cubic, *rounded, *products, *(_product(*pair) for pair in combinations(quotients[:30], 2))]


def _product(*terms: _Term) -> _Term:
    factors = tuple(factor for term in terms for factor in term.factors)
    return _Term(factors, np.prod([term.values for term in terms], axis=0))


def _quotient(top: _Term, bottom: _Term) -> _Term:
    # Where no sample had a remainder, it is not known how the model rounds one.
    sign = "//" if (top.values % bottom.values).any() else "/"
    return _Term((f"({top.factors[0]} {sign} {bottom.factors[0]})",), top.values // bottom.values)


def _truncated(term: _Term, ratio: _Term) -> _Term:
    return _Term((f"int({term.factors[0]} * {ratio.factors[0]})",), np.trunc(term.values * ratio.values))


def _sparse_sum(terms: list[_Term], target: Any, limit: int) -> list[tuple[int, _Term]] | None:
    """Orthogonal least squares: add the term that explains most of what is left, until nothing is left."""
    scale = np.maximum(np.abs(target), 1)
    matrix = np.stack([term.values / scale for term in terms], axis=1)
    lengths = np.linalg.norm(matrix, axis=0)
    remaining = matrix / np.where(lengths, lengths, 1)
    residue = target / scale
    chosen: list[int] = []
    while np.abs(residue).max() > 1e-9:
        lengths = np.linalg.norm(remaining, axis=0)
        gains = np.where(lengths > 1e-7, np.abs(residue @ remaining) / np.maximum(lengths, 1e-7), 0)
        if len(chosen) == limit or gains.max() < 1e-12:
            return None
        chosen.append(int(np.argmax(gains >= gains.max() * (1 - 1e-10))))
        direction = remaining[:, chosen[-1]] / lengths[chosen[-1]]
        residue = residue - direction * (direction @ residue)
        remaining = remaining - np.outer(direction, direction @ remaining)
    chosen.sort()
    weights = np.linalg.lstsq(matrix[:, chosen], target / scale, rcond=None)[0] if chosen else np.zeros(0)
    if np.abs(weights - weights.round()).max(initial=0) > 1e-4:
        return None
    return [(round(weight), terms[n]) for weight, n in zip(weights.tolist(), chosen, strict=True) if round(weight)]


def _as_text(weighted: list[tuple[int, _Term]]) -> str:
    parts = []
    for weight, term in sorted(weighted, key=lambda pair: (pair[0] < 0, not pair[1].factors)):
        factors = [str(abs(weight))] * (abs(weight) != 1 or not term.factors) + list(term.factors)
        product = " * ".join(factors)
        if len(factors) == 1 and product.startswith("("):
            product = product[1:-1]
        parts.append(f"{'-' if weight < 0 else '+'} {product}")
    return " ".join(parts).removeprefix("+ ") or "0"
