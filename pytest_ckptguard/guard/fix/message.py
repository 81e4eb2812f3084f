"""Write the message for an assert that has none: the condition, and the values that made it false.

Only a variable is read again. A property may stand behind any attribute, and a lazy reader behind any item or length,
so those and the results of calls are kept with ``:=`` where the condition reads them, or are not shown.
"""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, TypeVar

import libcst as cst

from pytest_ckptguard.guard.fix.code import code_of, parenthesized, spelled
from pytest_ckptguard.guard.fix.names import LocalNames

_MAX_VALUES = 6
_DISPLAYS = (cst.Tuple, cst.List, cst.Set)
_READS = (cst.Attribute, cst.Subscript, cst.Call, cst.Await)
_Part = TypeVar("_Part", bound=cst.BaseElement | cst.Arg)


class ShownValue(NamedTuple):
    """A value that a message shows."""

    label: str  # as the condition spells it
    code: str  # gives the value, with no effect


class _Reach(IntEnum):
    """What can be done with a part of the condition."""

    MAYBE_SKIPPED = 0  # by a short circuit, so even a variable may be unbound
    READ = 1  # surely read, but := is not allowed there, or would be hard to read
    KEEPABLE = 2


class ShownValues:
    """Chooses the parts of a condition whose values the message shows."""

    def __init__(self, test: cst.BaseExpression, scope: LocalNames) -> None:
        self._scope = scope
        self.values: list[ShownValue] = []
        self.test = self._condition(test, _Reach.KEEPABLE)  # with := where the message needs it

    def _condition(self, node: cst.BaseExpression, reach: _Reach) -> cst.BaseExpression:
        """A part of which only the truth counts. The failure tells that, so what went into it is shown."""
        match node:
            case cst.UnaryOperation(operator=cst.Not(), expression=inner):
                return node.with_changes(expression=self._condition(inner, reach))
            case cst.BooleanOperation(left=left, right=right):
                return node.with_changes(
                    left=self._condition(left, reach), right=self._condition(right, _Reach.MAYBE_SKIPPED)
                )
            case cst.Name():
                return self._operand(node, reach)
        return self._inside(node, reach)

    def _operand(self, node: cst.BaseExpression, reach: _Reach, stem: str = "") -> cst.BaseExpression:
        node, value = self._take(node, reach, stem)
        if value:
            self._show(value)
        return self._inside(node, reach)

    def _take(
        self, node: cst.BaseExpression, reach: _Reach, stem: str = ""
    ) -> tuple[cst.BaseExpression, ShownValue | None]:
        """The node as the condition is to have it, and its value where the message can get at that."""
        if isinstance(node, cst.Name):
            name = node.value
            is_bound = reach > _Reach.MAYBE_SKIPPED or self._scope.is_surely_bound(name)
            return node, ShownValue(name, name) if is_bound and self._scope.module.is_variable(name) else None
        is_wanted = isinstance(node, _READS) and not self._is_constant(node) and len(self.values) < _MAX_VALUES
        if is_wanted and reach is _Reach.KEEPABLE and (local := self._scope.new_local(stem or _stem_for(node))):
            return parenthesized(cst.NamedExpr(cst.Name(local), node)), ShownValue(spelled(node), local)
        return node, None

    def _inside(self, node: cst.BaseExpression, reach: _Reach) -> cst.BaseExpression:
        read_only = min(reach, _Reach.READ)
        match node:
            case cst.UnaryOperation(expression=inner):
                return node.with_changes(expression=self._operand(inner, reach))
            case cst.BinaryOperation(left=left, right=right):
                return node.with_changes(left=self._operand(left, reach), right=self._operand(right, reach))
            case cst.Comparison():
                return self._comparison(node, reach)
            case cst.Tuple() | cst.List() | cst.Set():
                return node.with_changes(elements=[self._part(element, reach) for element in node.elements])
            case cst.Call():
                return self._call(node, reach)
            case cst.NamedExpr(target=cst.Name(value=name) as target, value=value):
                if name in self._scope.module.used:  # the author's own
                    self._operand(target, read_only)
                else:
                    self._keys(value, read_only)
            case cst.BooleanOperation():
                self._condition(node, read_only)
            case cst.Await(expression=inner) | cst.IfExp(test=inner) | cst.BaseComp(for_in=cst.CompFor(iter=inner)):
                self._operand(inner, read_only)
            case cst.FormattedString(parts=parts):
                for piece in parts:
                    if isinstance(piece, cst.FormattedStringExpression):
                        self._operand(piece.expression, read_only)
            case _:
                self._keys(node, read_only)
        return node

    def _comparison(self, node: cst.Comparison, reach: _Reach) -> cst.BaseExpression:
        first = node.comparisons[0]
        is_pair = len(node.comparisons) == 1
        if isinstance(first.operator, cst.IsNot) and code_of(first.comparator) == "None":
            left = self._inside(node.left, reach)  # the value is None; what matters is the key
        else:
            left = self._operand(node.left, reach, "actual" if is_pair else "")
        targets = []
        for target in node.comparisons:
            # A container that is searched may be the whole checkpoint.
            if not isinstance(target.operator, cst.In | cst.NotIn) or isinstance(target.comparator, _DISPLAYS):
                stem = "expected" if is_pair and self.values else "actual"
                target = target.with_changes(comparator=self._operand(target.comparator, reach, stem))
            targets.append(target)
            reach = _Reach.MAYBE_SKIPPED
        return node.with_changes(left=left, comparisons=targets)

    def _call(self, node: cst.Call, reach: _Reach) -> cst.BaseExpression:
        match node:
            case cst.Call(func=cst.Name(value="isinstance"), args=[cst.Arg(star="") as first, classes]):
                tested, value = self._take(first.value, reach)
                if value and self._scope.module.is_builtin("type"):
                    self._show(ShownValue(f"type({value.label})", f"type({value.code})"))
                self._keys(first.value, min(reach, _Reach.READ))
                return node.with_changes(args=[first.with_changes(value=tested), classes])
            case cst.Call(func=cst.Attribute(value=cst.Name() as owner, attr=method)) if method.value != "get":
                self._operand(owner, reach)
        return node.with_changes(args=[self._part(argument, reach) for argument in node.args])

    def _part(self, part: _Part, reach: _Reach) -> _Part:
        return cst.ensure_type(part.with_changes(value=self._operand(part.value, reach)), type(part))

    def _keys(self, node: cst.BaseExpression, reach: _Reach) -> None:
        """In ``weights[name].shape``, the name tells which tensor is wrong."""
        while isinstance(node, cst.Attribute | cst.Subscript):
            for part in node.slice if isinstance(node, cst.Subscript) else ():
                if isinstance(part.slice, cst.Index):
                    self._operand(part.slice.value, reach)
            node = node.value

    def _is_constant(self, node: cst.BaseExpression) -> bool:
        """An attribute of a module or class, such as ``torch.float32``, says what it is."""
        while isinstance(node, cst.Attribute):
            node = node.value
        if not isinstance(node, cst.Name):
            return False
        return node.value not in ("self", "cls") and not self._scope.module.is_variable(node.value)

    def _show(self, value: ShownValue) -> None:
        if value not in self.values and len(self.values) < _MAX_VALUES:
            self.values.append(value)


def _stem_for(node: cst.BaseExpression) -> str:
    match node:
        case cst.Attribute(value=cst.Name(value=owner), attr=cst.Name(value=name)) if owner not in ("self", "cls"):
            return f"{owner}_{name}"  # the bare name is often taken, by the field's own definition
        case cst.Attribute(attr=cst.Name(value=name)) if name[0].islower():
            return name
    return "value"


def message_literals(condition: str, shown: Sequence[ShownValue], width: int) -> list[str]:
    """String literals to be written one after the other, each at most ``width`` long where that can be."""
    expected = f"expected {condition}"
    fields = [_field(value) for value in shown]
    whole = f'f"{_in_f_string(expected)}, got {", ".join(fields)}"' if fields else f'"{_escaped(expected)}"'
    if len(whole) <= width:
        return [whole]
    words = expected + (", " if fields else "")
    lines = re.findall(rf"(?s).{{1,{max(width - 3, 20)}}}(?: |$)|[^ ]+ ?", words)  # cut after a space
    values = [f"{value}, " for value in fields[:-1]] + fields[-1:]
    rows = ["got "] if values else []
    for value in values:
        if rows[-1] != "got " and len(rows[-1] + value) + 3 > width:
            rows.append("")
        rows[-1] += value
    return [f'"{_escaped(line)}"' for line in lines] + [f'f"{row}"' for row in rows]


def _field(value: ShownValue) -> str:
    return f"{{{value.code}=}}" if value.label == value.code else f"{_in_f_string(value.label)}={{{value.code}!r}}"


def _in_f_string(text: str) -> str:
    return _escaped(text).replace("{", "{{").replace("}", "}}")


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
