"""Tell whether code may do more than look at values."""

import ast

_ONLY_LOOK = ("len", "isinstance", "issubclass", "hasattr", "callable", "all", "any", "type", "tuple", "min", "max")


def may_have_effect(code: ast.AST) -> bool:
    """Tell whether the code assigns, waits, or calls anything but a built-in that only looks."""
    return any(
        isinstance(node, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom)
        or (isinstance(node, ast.Call) and ast.unparse(node.func) not in _ONLY_LOOK)
        for node in ast.walk(code)
    )
