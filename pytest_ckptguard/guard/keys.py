"""What the baseline knows a finding by: the same after a move, a reformat, or a change of Python version."""

import ast
import os
import zlib

from pytest_ckptguard.guard.source import MAX_BYTES

_MAX_LENGTH = 80
_MAX_CHUNKS = 64  # of a larger file, only the size and the start are compared


def expression_key(expression: ast.expr) -> str:
    return shorten(ast.unparse(_portable(expression)).replace("lambda :", "lambda:"))


def shorten(text: str) -> str:
    if len(text) <= _MAX_LENGTH:
        return text
    return f"{text[: _MAX_LENGTH - 12]}... {zlib.crc32(text.encode()):08x}"


def content_key(path: str) -> str:
    """A checksum that line ends do not affect, so that checkouts on Windows agree with the others."""
    checksum = 0
    try:
        if not os.path.isfile(path):
            return "no content"
        with open(path, encoding="latin-1") as file:
            for _ in range(_MAX_CHUNKS):
                checksum = zlib.crc32(file.read(MAX_BYTES).encode("latin-1"), checksum)
            if file.read(1):
                checksum ^= os.path.getsize(path)
    except OSError:
        return "no content"
    return f"content {checksum:08x}"


def _portable(node: ast.AST) -> ast.AST:
    """A copy without the forms that ``ast.unparse`` spells differently from one version to the next."""
    if type(node).__name__ in ("JoinedStr", "TemplateStr"):
        return ast.Name("f'...'")
    if isinstance(node, ast.Constant):
        return ast.Name(ascii(node.value)) if isinstance(node.value, str) else node
    fields = {name: _portable_field(value) for name, value in ast.iter_fields(node)}
    if isinstance(node, ast.comprehension) and isinstance(node.target, ast.Tuple):
        fields["target"] = ast.Name(", ".join(map(ast.unparse, node.target.elts)))
    return type(node)(**fields)


def _portable_field(value: object) -> object:
    if isinstance(value, list):
        return [_portable_field(element) for element in value]
    return _portable(value) if isinstance(value, ast.AST) else value
