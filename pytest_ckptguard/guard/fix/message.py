"""Write the message for an assert that has none: the condition, and the values that made it false.

The message reads a value again only if the condition has surely read it, and reading it has no effect. The result of
a call is kept with ``:=`` instead.
"""

import textwrap
from collections.abc import Iterator
from typing import Any

import libcst as cst
from libcst import matchers

from pytest_ckptguard.guard.fix.code import OutsideStrings, bare, code_of, flattened, parenthesized
from pytest_ckptguard.guard.fix.scope import Scope

_MAX_VALUES = 6
_DISPLAYS = (cst.Tuple, cst.List, cst.Set)
_ACTIONS = matchers.Call() | matchers.Await() | matchers.Yield() | matchers.NamedExpr() | matchers.CompFor()


class Message:
    def __init__(self, test: cst.BaseExpression, scope: Scope) -> None:
        self._scope = scope
        self._expected = f"expected {_spelled(test)}"
        self._values: list[str] = []
        self.test = self._keep_results(test)  # the condition, with := where the message needs it
        if self.test is test:
            self._show(test, has_effects=not all(map(self._is_plain_read, matchers.findall(test, _ACTIONS))))
        self._values = list(dict.fromkeys(self._values))[:_MAX_VALUES]

    def literals(self, width: int) -> list[str]:
        """String literals to be written one after the other, each at most ``width`` long where that can be."""
        if self._values:
            expected = _escaped(self._expected).replace("{", "{{").replace("}", "}}")
            whole = f'f"{expected}, got {", ".join(self._values)}"'
        else:
            whole = f'"{_escaped(self._expected)}"'
        if len(whole) <= width:
            return [whole]
        words = self._expected + (", " if self._values else "")
        lines = textwrap.wrap(
            words,
            max(width - 2, 20),
            expand_tabs=False,
            replace_whitespace=False,
            drop_whitespace=False,
            break_long_words=False,
            break_on_hyphens=False,
        )
        values = [f"{value}, " for value in self._values[:-1]] + self._values[-1:]
        rows = ["got "] if values else []
        for value in values:
            if rows[-1] != "got " and len(rows[-1] + value) + 3 > width:
                rows.append("")
            rows[-1] += value
        return [f'"{_escaped(line)}"' for line in lines] + [f'f"{row}"' for row in rows]

    def _show(self, node: cst.BaseExpression, has_effects: bool) -> None:
        self._has_effects = has_effects
        self._values += filter(None, map(_field, self._operands(node, is_sure=True)))

    def _keep_results(self, test: cst.BaseExpression) -> cst.BaseExpression:
        if not isinstance(test, cst.Comparison) or len(test.comparisons) > 1:
            return test
        left, target = test.left, test.comparisons[0]
        right = target.comparator
        keeps_right = not isinstance(target.operator, cst.In | cst.NotIn) and self._needs_keeping(right)
        keeps_left = self._needs_keeping(left) or (
            self._needs_keeping(right) and not isinstance(left, cst.Name | cst.NamedExpr) and not _is_literal(left)
        )
        if not (keeps_left or keeps_right) or _is_not_none(test):
            return test
        first = self._scope.new_local("actual")
        if first is None:
            return test
        if keeps_left:
            self._values.append(f"{{{first}!r}}")
            left = _kept(first, left)
        else:
            self._show(left, has_effects=True)
        if keeps_right:
            second = (self._scope.new_local("expected") or first) if keeps_left else first
            self._values.append(f"{{{second}!r}}")
            target = target.with_changes(comparator=_kept(second, right))
        elif not isinstance(target.operator, cst.In | cst.NotIn):
            self._show(right, has_effects=False)  # whatever the left side did, the right was read after it
        return test.with_changes(left=left, comparisons=[target])

    def _needs_keeping(self, node: cst.BaseExpression) -> bool:
        if isinstance(node, cst.Attribute | cst.Subscript | cst.Call) and _field(node) is None:
            return True
        return not isinstance(node, cst.NamedExpr) and not self._is_plain_read(node)

    def _operands(self, node: cst.BaseExpression, is_sure: bool) -> Iterator[cst.BaseExpression]:
        """The parts worth showing. A part that a short circuit may have passed over is not sure."""
        match node:
            case cst.Name(value=name):
                if self._scope.module.is_variable(name) and (is_sure or self._scope.is_surely_bound(name)):
                    yield node
            case cst.NamedExpr(target=inner) | cst.UnaryOperation(expression=inner) | cst.Await(expression=inner):
                yield from self._operands(inner, is_sure)
            case cst.IfExp(test=inner) | cst.BaseComp(for_in=cst.CompFor(iter=inner)):
                yield from self._operands(inner, is_sure)
            case cst.BooleanOperation() | cst.BinaryOperation():
                yield from self._operands(node.left, is_sure)
                yield from self._operands(node.right, is_sure and isinstance(node, cst.BinaryOperation))
            case cst.Comparison():
                yield from self._compared(node, is_sure)
            case cst.FormattedString(parts=parts):
                for piece in parts:
                    if isinstance(piece, cst.FormattedStringExpression):
                        yield from self._operands(piece.expression, is_sure)
            case cst.Tuple() | cst.List() | cst.Set():
                for element in node.elements:
                    yield from self._operands(element.value, is_sure)
            case cst.Attribute() | cst.Subscript() | cst.Call() if self._can_read_again(node, is_sure):
                yield node
                yield from self._keys(node, is_sure)
            case cst.Call(func=cst.Name(value="isinstance"), args=[cst.Arg(value=value, star=""), _]):
                kind = cst.Call(cst.Name("type"), [cst.Arg(flattened(value))])
                for part in self._operands(value, is_sure):
                    yield kind if part is value and self._scope.module.is_builtin("type") else part
            case cst.Call(func=function, args=arguments):
                if isinstance(function, cst.Attribute) and isinstance(function.value, cst.Name):
                    yield from self._operands(function.value, is_sure)
                for argument in arguments:
                    yield from self._operands(argument.value, is_sure)

    def _compared(self, node: cst.Comparison, is_sure: bool) -> Iterator[cst.BaseExpression]:
        if not _is_not_none(node):
            yield from self._operands(node.left, is_sure)
        elif isinstance(node.left, cst.Call):  # the value is None; what matters is the key
            for argument in node.left.args:
                yield from self._operands(argument.value, is_sure)
        else:
            yield from self._keys(node.left, is_sure)
        for index, target in enumerate(node.comparisons):
            # A container that is searched may be the whole checkpoint.
            if not isinstance(target.operator, cst.In | cst.NotIn) or isinstance(target.comparator, _DISPLAYS):
                yield from self._operands(target.comparator, is_sure and index == 0)

    def _keys(self, node: cst.BaseExpression, is_sure: bool) -> Iterator[cst.BaseExpression]:
        """In ``weights[name].shape``, the name tells which tensor is wrong."""
        while isinstance(node, cst.Attribute | cst.Subscript):
            for part in node.slice if isinstance(node, cst.Subscript) else ():
                if isinstance(part.slice, cst.Index):
                    yield from self._operands(part.slice.value, is_sure)
            node = node.value

    def _can_read_again(self, node: cst.BaseExpression, is_sure: bool) -> bool:
        if not is_sure or not self._is_plain_read(node):
            return False
        if isinstance(node, cst.Attribute) and isinstance(node.value, cst.Name):
            return node.value.value in ("self", "cls") or self._scope.module.is_variable(node.value.value)
        return not self._has_effects  # a call may have taken the item away

    def _is_plain_read(self, node: cst.CSTNode) -> bool:
        """Attributes, items and lengths count as plain, unless this file defines code that may run behind them."""
        module = self._scope.module
        match node:
            case cst.Call(func=cst.Name(value="len" | "type" as name), args=[cst.Arg(value=value, star="")]):
                has_code = name == "len" and module.is_function("__len__")
                return module.is_builtin(name) and not has_code and self._is_plain_read(value)
            case cst.Attribute(attr=cst.Name(value=name)) if any(
                map(module.is_function, (name, "__getattr__", "__getattribute__"))
            ):
                return False
            case cst.Subscript() if module.is_function("__getitem__") or module.is_function("__missing__"):
                return False
            case cst.StarredElement() | cst.ComparisonTarget(operator=cst.In() | cst.NotIn()):
                return False  # these use up an iterator
        return not matchers.matches(node, _ACTIONS) and all(map(self._is_plain_read, node.children))


def _kept(name: str, value: cst.BaseExpression) -> cst.BaseExpression:
    return parenthesized(cst.NamedExpr(cst.Name(name), value))


def _is_literal(node: cst.BaseExpression) -> bool:
    return not matchers.findall(node, matchers.Name())


def _is_not_none(test: cst.Comparison) -> bool:
    target = test.comparisons[0]
    return isinstance(target.operator, cst.IsNot) and code_of(target.comparator) == "None"


def _field(node: cst.BaseExpression) -> str | None:
    """``{name=}``, where every supported Python allows the expression in an f-string."""
    text = _spelled(node)
    return None if any(character in text for character in '"\\#\n{}') else f"{{{text}=}}"


def _spelled(node: cst.BaseExpression) -> str:
    return code_of(cst.ensure_type(flattened(bare(node)).visit(_SingleQuotes()), type(node)))


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


class _SingleQuotes(OutsideStrings):
    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        node = updated_node
        if isinstance(node, cst.SimpleString) and node.quote == '"' and not set("'\\") & set(node.raw_value):
            return node.with_changes(value=f"{node.prefix}'{node.raw_value}'")
        return node
