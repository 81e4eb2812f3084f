"""Write the message for an assert that has none: the condition, and the short values that made it false.

The message reads a value again, so it shows only what a second read cannot change: names, attributes, items and sizes.
It uses plain ``{value}`` fields, which are all that TorchScript compiles.
"""

import ast
import re
from collections.abc import Iterator

from pytest_ckptguard.guard.fix.names import LocalNames

MAX_VALUE_LENGTH = 80
_MAX_VALUES = 6
_READING_CALL = re.compile(
    r"(?:len|int|type|abs|isinstance|hasattr)\(.*\)|(?:tuple|list)\(.*(?:shape|size\(\))\)"
    r"|.*\.(?:size|dim|ndimension|numel|nelement|element_size|stride|get_shape|get)\([^()]*\)"
)
# The words in the names of numbers, shapes and names.
_SHORT_NAME = re.compile(
    r"(?i)^(?:n|num)_|(?:^|_)(?:[ijn]|num|numel|count|total|size|len|length|n?dims?|rank|shape|width|height|offset|idx"
    r"|id|heads|nbytes|d?type|device|name|key|path|version|magic)$"
)
_LITERALS = (ast.Constant, ast.JoinedStr)
_EFFECTS = (ast.Call, ast.Await, ast.Yield, ast.YieldFrom, ast.NamedExpr, ast.Lambda, ast.comprehension)


def is_only_values(message: ast.expr) -> bool:
    """Whether an assert's own message is no sentence but values, as in ``assert n == total, (name, n)``."""
    is_values = isinstance(message, ast.Tuple | ast.List) or (is_plain_read(message) and _is_short(message))
    parts = getattr(message, "elts", [message])
    return is_values and not isinstance(message, _LITERALS) and all(map(_fits_a_field, parts))


def is_plain_read(node: ast.expr) -> bool:
    """Whether evaluating this a second time gives the same value, and has no effect."""
    effects = (inner for inner in ast.walk(node) if isinstance(inner, _EFFECTS))
    return all(isinstance(effect, ast.Call) and _READING_CALL.fullmatch(ast.unparse(effect)) for effect in effects)


def message_fields(statement: ast.Assert, names: LocalNames, kept: str | None) -> list[str]:
    """Return pieces of an f-string such as ``n={n}``. The variable ``kept`` holds the condition's left operand."""
    fields = []
    for part in getattr(statement.msg, "elts", [statement.msg] if statement.msg else []):
        if isinstance(part, ast.Constant):
            fields.append(_in_f_string(str(part.value)))
        elif isinstance(part, ast.JoinedStr):
            fields.append(f"{{{ast.unparse(part)}}}")
        else:
            fields.append(_field(part, ast.unparse(part), _is_short(part)))
    # A call may have changed the objects that it was given, as `weights.pop(name)` does.
    calls = [node for node in ast.walk(statement.test) if isinstance(node, ast.Call) and not is_plain_read(node)]
    changed = {_root(call.func) for call in calls} | {getattr(part, "id", None) for call in calls for part in call.args}
    shown = {field.partition("={")[0] for field in fields}
    for node, is_short, was_read in _operands(statement.test, failed_as=False, was_read=True):
        code = ast.unparse(node)
        if code.startswith("type(") and {"torch", "nn"} & names.module.used:
            continue  # TorchScript's type() takes only tensors
        if kept and node is getattr(statement.test, "left", None):
            code = kept
        elif isinstance(node, ast.Name):
            if not names.module.is_variable(code) or not (was_read or names.is_surely_bound(code)):
                continue
        elif not (was_read and is_plain_read(node) and _fits_a_field(node)) or _root(node) in changed:
            continue
        elif not isinstance(node, ast.Call) and _root(node) != "self" and not names.module.is_variable(_root(node)):
            continue  # an attribute of a module or class, such as torch.float32, says what it is
        field = _field(node, code, is_short)
        label = field.partition("={")[0]
        if label not in shown and len(fields) < _MAX_VALUES and (is_short or names.module.is_builtin("str")):
            shown.add(label)
            fields.append(field)
    return fields


def message_literals(condition: str, fields: list[str], width: int) -> list[str]:
    """Return string literals to be written one after the other, each at most ``width`` long where that can be."""
    expected = "expected " + (condition if "'" in condition else condition.replace('"', "'"))
    whole = f'f"{_in_f_string(expected)}, got {", ".join(fields)}"' if fields else f'"{_escaped(expected)}"'
    if len(whole) <= width:
        return [whole]
    words = expected + (", " if fields else "")
    lines = re.findall(rf"(?s).{{1,{max(width - 3, 20)}}}(?: |$)|[^ ]+ ?", words)  # cut after a space
    rows = ["got "] if fields else []
    for value in [f"{field}, " for field in fields[:-1]] + fields[-1:]:
        if rows[-1] != "got " and len(rows[-1] + value) + 3 > width:
            rows.append("")
        rows[-1] += value
    return [f'"{_escaped(line)}"' for line in lines] + [f'f"{row}"' for row in rows]


def _operands(test: ast.expr, failed_as: bool | None, was_read: bool) -> Iterator[tuple[ast.expr, bool, bool]]:
    """Yield each part that is worth showing, whether it is sure to be short, and whether it is sure to have been read.

    ``failed_as`` is the truth of ``test`` when the assert fails, where that is known.
    """
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            yield from _operands(inner, None if failed_as is None else not failed_as, was_read)
        case ast.BoolOp(op=operator, values=values):
            reads_all = failed_as == isinstance(operator, ast.And)
            for value in values:
                yield from _operands(value, failed_as if reads_all else None, was_read)
                was_read = was_read and reads_all
        case ast.Compare(left=left, ops=operators, comparators=others):
            are_short = isinstance(operators[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE | ast.In | ast.NotIn)
            are_short = are_short or any(map(_is_short, (left, *others)))
            is_identity = isinstance(operators[0], ast.Is | ast.IsNot)
            for position, side in enumerate((left, *others)):
                is_searched = position > 0 and isinstance(operators[position - 1], ast.In | ast.NotIn)
                is_telling = not is_identity or (isinstance(operators[0], ast.Is) and _is_short(side))
                if is_telling and not is_searched:  # either may be a whole model
                    yield from ((term, are_short, was_read and position < 2) for term in _terms(side))
                yield from ((key, True, was_read and position < 2) for key in _keys(side))
        case ast.Call(func=ast.Name(id="isinstance"), args=[tested, _]):
            yield ast.Call(ast.Name("type"), [tested], []), True, was_read
            yield from ((key, True, was_read) for key in _keys(tested))
        case _:
            for part in getattr(test, "args", []) if isinstance(test, ast.Call) else [test]:
                yield from ((term, True, was_read) for term in _terms(part) if _is_short(term))
                yield from ((key, True, was_read) for key in _keys(part))


def _terms(node: ast.expr) -> list[ast.expr]:
    """Take arithmetic, tuples and f-strings apart: of ``(vocab, 2 * hidden)``, the two names are of interest."""
    if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Tuple | ast.List | ast.JoinedStr | ast.FormattedValue):
        return [term for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr) for term in _terms(part)]
    if isinstance(node, ast.NamedExpr):
        return [node.target]
    return [node] if isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call) else []


def _keys(node: ast.expr) -> list[ast.expr]:
    """In ``weights[name].shape``, the name tells which tensor is wrong."""
    match node:
        case ast.Subscript(value=owner, slice=key) | ast.Call(func=ast.Attribute(value=owner, attr="get"), args=[key]):
            return _keys(owner) + _terms(key)
        case ast.Attribute(value=inner) | ast.Call(func=ast.Name(), args=[inner]) | ast.Call(func=inner):
            return _keys(inner)
    return []


def _is_short(node: ast.expr) -> bool:
    """Whether the code shows that this is a number, a shape or a name."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return bool(_SHORT_NAME.search(name))
        case ast.Call(func=ast.Name(id="tuple" | "list"), args=[inner]) | ast.Subscript(value=inner):
            return _is_short(inner)
        case ast.Call(func=inner):
            return _is_short(inner)
        case ast.BinOp():
            return any(map(_is_short, (node.left, node.right)))
    return isinstance(node, (*_LITERALS, ast.Tuple))


def _root(node: ast.expr) -> str:
    """The first variable in an expression, such as ``weights`` in ``len(weights[name].shape)``."""
    match node:
        case ast.Call(func=ast.Name(), args=[inner, *_]) | ast.Call(func=inner):
            return _root(inner)
        case ast.Attribute(value=inner) | ast.Subscript(value=inner):
            return _root(inner)
    return getattr(node, "id", "")


def _fits_a_field(node: ast.expr) -> bool:
    """Whether every Python reads this code the same between the braces of an f-string."""
    return not re.search(r'["\\#]|^[{*]|lambda|yield|:=', ast.unparse(node))


def _field(node: ast.expr, code: str, is_short: bool) -> str:
    value = code if is_short else f"str({code})[:{MAX_VALUE_LENGTH}]"
    return f"{_in_f_string(ast.unparse(node))}={{{value}}}"


def _in_f_string(text: str) -> str:
    return _escaped(text).replace("{", "{{").replace("}", "}}")


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
