"""Negate a condition as a person would write it, with the same operands evaluated in the same order."""

import libcst as cst

from pytest_ckptguard.guard.fix.code import code_of, count_comments, parenthesized
from pytest_ckptguard.guard.fix.names import LocalNames

_Pairs = list[tuple[type[cst.BaseCompOp], type[cst.BaseCompOp]]]
_EXACT: _Pairs = [
    (cst.Equal, cst.NotEqual),
    (cst.Is, cst.IsNot),
    (cst.In, cst.NotIn),
]
# With NaN or sets, neither a < b nor a >= b need hold.
_FOR_INTEGERS: _Pairs = [*_EXACT, (cst.LessThan, cst.GreaterThanEqual), (cst.GreaterThan, cst.LessThanEqual)]


def negate(test: cst.BaseExpression, names: LocalNames) -> cst.BaseExpression:
    try:
        opposite = _opposite(test, names)
    except cst.CSTValidationError:  # words with no space between them, as in `(a)and not(b)`
        return _with_not(test)
    return opposite if count_comments(opposite) == count_comments(test) else _with_not(test)


def _opposite(test: cst.BaseExpression, names: LocalNames) -> cst.BaseExpression:
    match test:
        case cst.UnaryOperation(operator=cst.Not(), expression=inner):
            return inner.with_changes(lpar=[*test.lpar, *inner.lpar], rpar=[*inner.rpar, *test.rpar])
        case cst.Comparison(left=left, comparisons=[target]):
            pairs = _FOR_INTEGERS if _is_integer(left, names) and _is_integer(target.comparator, names) else _EXACT
            opposites = dict(pairs) | {second: first for first, second in pairs}
            if flipped := opposites.get(type(target.operator)):
                return test.with_changes(
                    comparisons=[target.with_changes(operator=_respelled(target.operator, flipped))]
                )
        case cst.BooleanOperation() if _reads_well(opposite := _de_morgan(test, names)):
            return opposite
    return _with_not(test)


def _de_morgan(test: cst.BooleanOperation, names: LocalNames) -> cst.BaseExpression:
    was_and = isinstance(test.operator, cst.And)

    def operand(node: cst.BaseExpression) -> cst.BaseExpression:
        opposite = _de_morgan(node, names) if isinstance(node, cst.BooleanOperation) else _opposite(node, names)
        is_mixed = isinstance(opposite, cst.BooleanOperation) and isinstance(opposite.operator, cst.And) == was_and
        return parenthesized(opposite) if is_mixed else opposite

    operator = _respelled(test.operator, cst.Or if was_and else cst.And)
    return test.with_changes(left=operand(test.left), operator=operator, right=operand(test.right))


def _reads_well(test: cst.BaseExpression) -> bool:
    """Several times ``not`` is harder to read than one in front of the whole."""
    return _count_not(test) <= 1


def _count_not(test: cst.BaseExpression) -> int:
    if isinstance(test, cst.BooleanOperation):
        return _count_not(test.left) + _count_not(test.right)
    return isinstance(test, cst.UnaryOperation) and isinstance(test.operator, cst.Not)


def _respelled(operator: cst.CSTNode, kind: type[cst.CSTNode]) -> cst.CSTNode:
    return kind().with_changes(**{side: getattr(operator, side) for side in ("whitespace_before", "whitespace_after")})


def _with_not(test: cst.BaseExpression) -> cst.BaseExpression:
    binds_loosely = isinstance(test, cst.BooleanOperation | cst.IfExp | cst.Lambda | cst.NamedExpr)
    return cst.UnaryOperation(cst.Not(), parenthesized(test) if binds_loosely else test)


def _is_integer(node: cst.BaseExpression, names: LocalNames) -> bool:
    if isinstance(node, cst.Call):
        return code_of(node.func) == "len" and names.module.is_builtin("len")
    return isinstance(node, cst.Integer)
