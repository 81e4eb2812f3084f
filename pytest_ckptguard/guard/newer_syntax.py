"""Respell syntax that is newer than the running Python, so that ``ast`` can read the file.

Every line keeps its number and every statement its columns. This runs as a script, from standard input to
standard output, because libcst's parser can overflow the stack and take its process down.
"""

import ast
import re
import sys

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

_STRINGS = ("FormattedString", "TemplatedString", "ConcatenatedString")


class _Respeller(cst.CSTVisitor):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self.characters = list(text)

    def on_visit(self, node: cst.CSTNode) -> bool:
        kind = type(node).__name__  # by name, since an older libcst lacks the newest classes
        if kind in _STRINGS:
            self._respell_string(node)
            return False
        match node:
            case cst.TypeParameters(lbracket=opening, rbracket=closing):
                self._blank(self._span(opening)[0], self._span(closing)[1])
                return False
            case cst.TypeAlias():
                self._put(self._span(node)[0], "_:  ")
            case cst.ExceptStarHandler() | cst.Index(star=str()):
                self._blank_stars(node)
            case (
                cst.BaseSimpleComp(elt=cst.StarredElement() as starred)
                | cst.Annotation(annotation=cst.StarredElement() as starred)
            ):
                self._blank_stars(starred)
            case _ if kind == "StarredDictComp":
                self._blank_stars(node)
            case _ if kind in ("LazyImport", "LazyImportFrom"):
                self._put(self._span(node)[0], "0;  ")
        if isinstance(node, cst.ExceptHandler | cst.ExceptStarHandler) and isinstance(node.type, cst.Tuple):
            self._join_exceptions(node.type)
        return True

    def _join_exceptions(self, classes: cst.Tuple) -> None:
        for element in () if classes.lpar else classes.elements[:-1]:
            self._put(self._text.index(",", self._span(element.value)[1]), "|")

    def _respell_string(self, node: cst.CSTNode) -> None:
        start, end = self._span(node)
        literal = self._text[start:end]
        try:
            ast.parse(f"({literal})")
        except SyntaxError:
            self._blank(start, end)
            if mode := re.search(r"__debug__|flags\.optimize", literal):  # better a finding too many than one lost
                self._put(start, "(")
                self._put(start + mode.start(), "__debug__")
                self._put(end - 1, ")")
            else:
                self._put(start, 'f"')
                self._put(end - 1, '"')

    def _blank_stars(self, node: cst.CSTNode) -> None:
        first = self._text.index("*", self._span(node)[0])
        self._blank(first, first + 1 + self._text.startswith("**", first))

    def _blank(self, start: int, end: int) -> None:
        self.characters[start:end] = ["\\\n" if character == "\n" else " " for character in self._text[start:end]]

    def _put(self, start: int, text: str) -> None:
        self.characters[start : start + len(text)] = text

    def _span(self, node: cst.CSTNode) -> tuple[int, int]:
        place = self.get_metadata(PositionProvider, node)
        start, end = (self._line_starts[point.line - 1] + point.column for point in (place.start, place.end))
        return start, end


def in_older_syntax(text: str) -> str:
    respeller = _Respeller(text)
    MetadataWrapper(cst.parse_module(text), unsafe_skip_copy=True).visit(respeller)
    return "".join(respeller.characters)


if __name__ == "__main__":
    sys.setrecursionlimit(4000)  # generated files have hundreds of adjacent string literals
    sys.stdout.buffer.write(in_older_syntax(sys.stdin.buffer.read().decode()).encode())
