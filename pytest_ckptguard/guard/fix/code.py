"""Print libcst nodes: as they were written, on one line, or indented further."""

from typing import Any, TypeVar

import libcst as cst
from libcst import matchers

Node = TypeVar("Node", bound=cst.CSTNode)

_NOTHING = cst.SimpleWhitespace("")
_SPACE = cst.SimpleWhitespace(" ")


def code_of(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)


def count_comments(node: cst.CSTNode) -> int:
    return len(matchers.findall(node, matchers.Comment())) if "#" in code_of(node) else 0


def owns_parentheses(node: cst.BaseExpression) -> bool:
    """Whether the parentheses are part of what the expression means."""
    return isinstance(node, cst.Tuple | cst.GeneratorExp | cst.Yield)


def bare(node: cst.BaseExpression) -> cst.BaseExpression:
    return node if owns_parentheses(node) else node.with_changes(lpar=(), rpar=())


def parenthesized(node: cst.BaseExpression) -> cst.BaseExpression:
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def flattened(node: Node) -> Node:
    """Without line breaks and comments, but for those in strings."""
    return cst.ensure_type(node.visit(_Flatten()), type(node))


def indented(node: Node, extra: str) -> Node:
    return cst.ensure_type(node.visit(_Indent(extra)), type(node))


class _OutsideStrings(cst.CSTTransformer):
    """In ``f"{a =}"`` even the spaces are part of the value."""

    def on_visit(self, node: cst.CSTNode) -> bool:
        return type(node).__name__ not in ("FormattedString", "TemplatedString")


class _Flatten(_OutsideStrings):
    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        match node := updated_node:
            case cst.ParenthesizedWhitespace():
                return _SPACE
            case cst.SimpleWhitespace(value=value) if "\n" in value:
                return _SPACE
            case cst.LeftParen() | cst.LeftSquareBracket() | cst.LeftCurlyBrace():
                return node.with_changes(whitespace_after=_NOTHING)
            case cst.RightParen() | cst.RightSquareBracket() | cst.RightCurlyBrace():
                return node.with_changes(whitespace_before=_NOTHING)
            case cst.Dot():
                return cst.Dot(whitespace_before=_NOTHING, whitespace_after=_NOTHING)
            case cst.Call(args=[*others, last]):
                last = last.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=_NOTHING)
                return node.with_changes(args=[*others, last], whitespace_before_args=_NOTHING)
            case cst.Tuple() | cst.List() | cst.Set() | cst.Dict() if node.elements:
                *elements, final = node.elements
                return node.with_changes(elements=[*elements, final.with_changes(comma=cst.MaybeSentinel.DEFAULT)])
        return node


class _Indent(_OutsideStrings):
    def __init__(self, extra: str) -> None:
        super().__init__()
        self._extra = extra

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        match node := updated_node:
            case cst.ParenthesizedWhitespace(last_line=space):
                return node.with_changes(last_line=cst.SimpleWhitespace(self._extra + space.value))
            case cst.EmptyLine(comment=cst.Comment(), whitespace=space):
                return node.with_changes(whitespace=cst.SimpleWhitespace(self._extra + space.value))
        return node
