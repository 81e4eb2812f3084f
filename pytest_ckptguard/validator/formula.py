"""The formulas of a contract: a small part of Python's expression syntax, which is interpreted and never executed.

A formula has three kinds of result: a value, ``None``, and ``UNKNOWN`` where an input is not known or the arithmetic
has no answer. ``UNKNOWN`` spreads to whatever depends on it, so that nothing is refused on a guess.
"""

import ast
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from .errors import shortened

MAX_LENGTH = 10_000
MAX_DEPTH = 100
UNKNOWN: Any = object()

Lookup = Callable[[str], Any]
_Evaluator = Callable[[Lookup], Any]


class FormulaError(ValueError):
    """A text is not a formula."""


class Formula(NamedTuple):
    """A parsed formula. ``evaluate`` takes a function that gives the value of each of ``names``."""

    text: str
    names: tuple[str, ...]
    evaluate: _Evaluator


@lru_cache(maxsize=4096)
def parse_formula(text: str) -> Formula:
    """Parse a formula, or raise FormulaError."""
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"a formula may have at most {MAX_LENGTH:,} characters")
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise FormulaError(f"{shortened(text)!r} is not a formula") from None
    names: list[str] = []
    evaluate = _evaluator(tree.body, names, 0)
    return Formula(text, tuple(dict.fromkeys(names)), evaluate)


def truth(value: Any) -> Any:
    """True, False or UNKNOWN."""
    return value if value is UNKNOWN else bool(value)


def _divide_exactly(dividend: float, divisor: float) -> Any:
    return UNKNOWN if dividend % divisor else dividend // divisor


def _arithmetic(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Restrict an operation to numbers: in Python, a list times a number is a longer list."""

    def apply(left: Any, right: Any) -> Any:
        if isinstance(left, int | float) and isinstance(right, int | float):
            return operation(left, right)
        return UNKNOWN

    return apply


def _contains(item: Any, container: Any) -> Any:
    if item in container:
        return True
    return UNKNOWN if isinstance(container, list) and UNKNOWN in container else False


def _lacks(item: Any, container: Any) -> Any:
    found = _contains(item, container)
    return found if found is UNKNOWN else not found


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: _arithmetic(operator.add),
    ast.Sub: _arithmetic(operator.sub),
    ast.Mult: _arithmetic(operator.mul),
    ast.Div: _arithmetic(_divide_exactly),
    ast.FloorDiv: _arithmetic(operator.floordiv),
    ast.Mod: _arithmetic(operator.mod),
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: _contains,
    ast.NotIn: _lacks,
}
_FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "int": (int, 1),
    "len": (len, 1),
    "max": (max, 2),
    "min": (min, 2),
}
_CONSTANTS = {"unknown": UNKNOWN, "true": True, "false": False, "null": None}


def _evaluator(node: ast.expr, names: list[str], depth: int) -> _Evaluator:
    """Turn a node into a function, and add the names that it reads to ``names``."""
    if depth > MAX_DEPTH:
        raise FormulaError(f"a formula may be nested at most {MAX_DEPTH} deep")

    def parts(*nodes: ast.expr) -> list[_Evaluator]:
        return [_evaluator(part, names, depth + 1) for part in nodes]

    match node:
        case ast.Constant(value=bool() | int() | float() | str() | None):
            return lambda _: node.value
        case ast.Name(id=name) if name in _CONSTANTS:
            return lambda _: _CONSTANTS[name]
        case ast.Name() | ast.Attribute():
            dotted = _dotted_name(node)
            names.append(dotted)
            return lambda lookup: lookup(dotted)
        case ast.List(elts=items):
            return _applying(lambda *values: list(values), parts(*items))
        case ast.Subscript(value=container, slice=index):
            return _applying(operator.getitem, parts(container, index))
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _applying(_OPERATORS[type(op)], parts(operand))
        case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]) if (
            type(op) in _OPERATORS
        ):
            return _applying(_OPERATORS[type(op)], parts(left, right))
        case ast.BoolOp(op=op, values=operands):
            return _deciding(isinstance(op, ast.Or), parts(*operands))
        case ast.IfExp(test=test, body=body, orelse=otherwise):
            return _choosing(*parts(test, body, otherwise))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            function, count = _FUNCTIONS[name]
            if len(arguments) != count:
                raise FormulaError(f"{name}() takes {count} argument(s), not {len(arguments)}")
            return _applying(function, parts(*arguments))
    raise _not_allowed(node)


def _dotted_name(node: ast.expr) -> str:
    steps = []
    while isinstance(node, ast.Attribute):
        steps.append(node.attr)
        node = node.value
    if not isinstance(node, ast.Name):
        raise _not_allowed(node)
    return ".".join([node.id, *reversed(steps)])


def _not_allowed(node: ast.expr) -> FormulaError:
    return FormulaError(
        f"what stands at column {node.col_offset + 1} is not allowed: a formula has fields, numbers, quoted words, "
        f"lists, + - * / // %, one comparison at a time, and, or, not, if-else, and {', '.join(_FUNCTIONS)}"
    )


def _applying(operation: Callable[..., Any], operands: list[_Evaluator]) -> _Evaluator:
    def evaluate(lookup: Lookup) -> Any:
        values = [operand(lookup) for operand in operands]
        if UNKNOWN in values:
            return UNKNOWN
        try:
            return operation(*values)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            return UNKNOWN

    return evaluate


def _deciding(decisive: bool, operands: list[_Evaluator]) -> _Evaluator:
    """``or`` is decided by one true operand and ``and`` by one false operand, whatever else is unknown."""

    def evaluate(lookup: Lookup) -> Any:
        values = [truth(operand(lookup)) for operand in operands]
        if decisive in values:
            return decisive
        return UNKNOWN if UNKNOWN in values else not decisive

    return evaluate


def _choosing(test: _Evaluator, body: _Evaluator, otherwise: _Evaluator) -> _Evaluator:
    def evaluate(lookup: Lookup) -> Any:
        choice = test(lookup)
        if choice is UNKNOWN:
            return UNKNOWN
        return body(lookup) if choice else otherwise(lookup)

    return evaluate
