"""Blank out the syntax that is newer than the running Python, so that ``ast`` can read the rest of the file.

libcst parses every version. Each ``Assert`` and each block that it finds keeps its place; only the smallest parts that
``ast`` refuses are replaced. This runs as a script, from standard input to standard output, because libcst's parser
can overflow the stack and take its process down.
"""

import ast
import re
import sys

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider


class _Blanker(cst.CSTVisitor):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, text: str) -> None:
        super().__init__()
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self.characters = list(text)

    def on_visit(self, node: cst.CSTNode) -> bool:
        is_string = type(node).__name__ in ("FormattedString", "TemplatedString", "ConcatenatedString")
        return not is_string and not self._parses(node)

    def on_leave(self, original_node: cst.CSTNode) -> None:
        node = original_node
        if isinstance(node, cst.TypeParameters):
            self._replace(self._span(node.lbracket)[0], self._span(node.rbracket)[1], "")
        elif isinstance(node, cst.ExceptHandler | cst.ExceptStarHandler) and node.type:
            self._replace(self._span(node)[0] + len("except"), self._span(node.type)[1], " _")
        elif isinstance(node, cst.BaseExpression | cst.BaseSmallStatement) and not self._parses(node):
            start, end = self._span(node)
            reads_mode = re.search(r"__debug__|flags\.optimize", "".join(self.characters[start:end]))
            self._replace(start, end - 1, "(__debug__" if reads_mode else 'f"')
            self.characters[end - 1] = ")" if reads_mode else '"'

    def _parses(self, node: cst.CSTNode) -> bool:
        if not isinstance(node, cst.BaseExpression | cst.BaseSmallStatement):
            return False
        text = "".join(self.characters[slice(*self._span(node))])
        try:
            ast.parse(f"({text})" if isinstance(node, cst.BaseExpression) else text)
        except SyntaxError:
            return False
        return True

    def _replace(self, start: int, end: int, text: str) -> None:
        """Write ``text`` over the span, and keep the number of each line and the column of all that follows."""
        letters = iter(text)
        for index in range(start, end):
            self.characters[index] = "\\\n" if self.characters[index].endswith("\n") else next(letters, " ")

    def _span(self, node: cst.CSTNode) -> tuple[int, int]:
        place = self.get_metadata(PositionProvider, node)
        start, end = (self._line_starts[point.line - 1] + point.column for point in (place.start, place.end))
        return start, end


if __name__ == "__main__":
    sys.setrecursionlimit(4000)  # generated files have hundreds of adjacent string literals
    source = sys.stdin.buffer.read().decode()
    blanker = _Blanker(source)
    MetadataWrapper(cst.parse_module(source), unsafe_skip_copy=True).visit(blanker)
    sys.stdout.buffer.write("".join(blanker.characters).encode())
