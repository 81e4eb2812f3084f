"""Find in a module's syntax tree the keys that it looks up in a config, and the words that it has for a field.

These are only candidates. A builder is asked about each of them before it enters a contract.
"""

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pytest_ckptguard.support.files import bytes_if_readable

CONFIG_NAMES = ("config", "cfg", "args")  # what the code of a model calls its config


class _Clause(NamedTuple):
    """A simple statement, the head of a compound one, or a parameter with its default."""

    names: str  # its variables, attributes and strings, with spaces between them
    words: tuple[str, ...]


class _Code(NamedTuple):
    clauses: list[_Clause]
    arguments: list[str]  # as in kwargs.pop("key")
    attributes: list[str]  # as in getattr(config, "key", None)


def words_near(files: Iterable[str], name: str) -> list[str]:
    """The strings of one word in the clauses that mention a name, or in all clauses if it is empty."""
    clauses = [clause for file in files for clause in _code(file).clauses if name in clause.names]
    return list(dict.fromkeys(word for clause in clauses for word in clause.words if word != name))


def keyword_keys(file: str) -> list[str]:
    """The keys that the code takes out of its ``kwargs``."""
    return _code(file).arguments


def attribute_keys(file: str) -> list[str]:
    """The attributes that the code asks a config for by ``getattr`` or ``hasattr``."""
    return _code(file).attributes


@cache
def _code(file: str) -> _Code:
    code = _Code([], [], [])
    for parts in _clauses(ast.parse(bytes_if_readable(Path(file))).body):
        names, strings = [], []
        for node in (node for part in parts for node in ast.walk(part)):
            match node:
                case ast.Name(id=name) | ast.Attribute(attr=name) | ast.arg(arg=name):
                    names.append(name)
                case ast.Constant(value=str(text)) if _is_word(text):
                    strings.append(text)
                case ast.Call(
                    func=ast.Attribute(value=ast.Name(id="kwargs"), attr="pop" | "get"),
                    args=[ast.Constant(value=str(key)), *_],
                ):
                    code.arguments.append(key)
                case ast.Call(
                    func=ast.Name(id="getattr" | "hasattr"),
                    args=[ast.Name(id=owner) | ast.Attribute(attr=owner), ast.Constant(value=str(key)), *_],
                ) if owner in CONFIG_NAMES:
                    code.attributes.append(key)
        if strings:
            code.clauses.append(_Clause(" ".join([*names, *strings]), tuple(strings)))
    return code


def _clauses(statements: Iterable[ast.AST]) -> Iterator[list[ast.AST]]:
    for statement in statements:
        children = list(ast.iter_child_nodes(statement))
        blocks = [child for child in children if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case)]
        if isinstance(statement, ast.FunctionDef):
            parameters = statement.args
            yield from map(list, zip(reversed(parameters.args), reversed(parameters.defaults), strict=False))
        elif isinstance(statement, ast.Match):
            yield [statement.subject, *(case.pattern for case in statement.cases)]
        else:
            yield [child for child in children if child not in blocks]
        yield from _clauses(blocks)


def _is_word(text: str) -> bool:
    return bool(text) and all(character.isalnum() or character in "_*-" for character in text)
