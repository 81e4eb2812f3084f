"""Read and parse a source file as Python would, within limits that keep a huge one from taking the process down."""

import ast
import io
import os
import re
import stat
import sys
import tokenize
import warnings
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice

from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.guard.statements import DEFINITIONS, qualify, walk_statements

MAX_BYTES = 2 * 1024 * 1024
MAX_TOKENS = 180_000  # the parser takes up to 700 bytes for each
MAX_NEWER_TOKENS = 80_000  # libcst takes more, and is slow
TOO_DEEP = "it is nested more deeply than Python's parser allows"

_NEWER_SYNTAX_SECONDS = 30
_TOKEN = r"""(?s)#[^\n]*|\"\"\".*?\"\"\"|'''.*?'''|\w+|\S"""


class Unreadable(CkptguardError):
    """A source file cannot be read or parsed. The message says why, as a clause about the file."""

    def __init__(self, reason: str, line: int = 1) -> None:
        super().__init__(reason)
        self.line = line


class Source:
    """A parsed file. ``text`` has the file's own line ends; ``lines`` and ``tree`` do not depend on them."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._plain = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
        self._parsed = self._plain
        if _has_more_tokens(self._plain, MAX_TOKENS):
            raise Unreadable(f"it has more than {MAX_TOKENS:,} tokens, which is the limit")
        try:
            self.tree = parse(self._plain)
        except SyntaxError as error:
            self.tree = self._parse_newer_syntax(error)

    @cached_property
    def lines(self) -> list[str]:
        return self._plain.split("\n")

    @cached_property
    def definitions(self) -> list[tuple[ast.stmt, str]]:
        """Every function and class, with its qualified name."""
        statements = walk_statements(self.tree)
        return [(node, qualify(holder, node.name)) for node, holder in statements if isinstance(node, DEFINITIONS)]

    @cached_property
    def comments(self) -> list[tokenize.TokenInfo]:
        tokens = tokenize.generate_tokens(io.StringIO(self._parsed).readline)
        try:
            return [token for token in tokens if token.type == tokenize.COMMENT]
        except (tokenize.TokenError, SyntaxError) as error:
            raise Unreadable(f"Python cannot split it into tokens: {error.args[0]}") from None

    @cached_property
    def _parsed_lines(self) -> list[str]:
        return self.lines if self._parsed is self._plain else self._parsed.split("\n")

    def column(self, line: int, byte_offset: int) -> int:
        """Turn a column of ``ast``, which counts bytes, into one that counts characters."""
        return len(self._parsed_lines[line - 1].encode()[:byte_offset].decode())

    def _parse_newer_syntax(self, error: SyntaxError) -> ast.Module:
        line = error.lineno or 1
        if error.msg.startswith(("too many nested", "too many levels")):
            raise Unreadable(TOO_DEEP, line)
        reason = f"Python {sys.version_info.major}.{sys.version_info.minor} cannot parse it: {error.msg}"
        if _has_more_tokens(self._plain, MAX_NEWER_TOKENS):
            raise Unreadable(f"{reason} (newer syntax is read only up to {MAX_NEWER_TOKENS:,} tokens)", line)
        self._parsed = _in_older_syntax(self._plain)
        if self._parsed:
            with suppress(SyntaxError):
                return parse(self._parsed)
        raise Unreadable(reason, line)


def _has_more_tokens(text: str, limit: int) -> bool:
    if len(text) * 3 <= limit:
        return False
    # A statement, or a field of an f-string, takes as much memory as two more tokens.
    left = limit - 2 * sum(map(text.count, "\n;{"))
    return left < 0 or (len(text) > left and any(islice(re.finditer(_TOKEN, text), left, None)))


@lru_cache(maxsize=4)
def _in_older_syntax(text: str) -> str:
    import subprocess

    command = [sys.executable, "-W", "ignore", os.path.join(os.path.dirname(__file__), "newer_syntax.py")]
    try:
        child = subprocess.run(
            command, input=text.encode(), capture_output=True, timeout=_NEWER_SYNTAX_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return child.stdout.decode()


def read_bytes(path: str) -> bytes:
    """Read a regular file that is within the size limit."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise Unreadable("it is a folder that cannot be listed")
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise Unreadable("it is not a regular file")
        if status.st_size > MAX_BYTES:
            raise Unreadable(f"it is larger than {MAX_BYTES >> 20} MiB, which is the limit")
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        is_dangling = isinstance(error, FileNotFoundError) and os.path.islink(path)
        raise Unreadable("it is a link to nothing" if is_dangling else f"reading failed: {error.strerror}") from None


def encoding_of(data: bytes) -> str:
    """Return the encoding that the byte order mark or the coding line gives, else UTF-8."""
    lines = (match[0] for match in re.finditer(rb"[^\r\n]*(?:\r\n?|\n|$)", data))  # a lone CR ends a line too
    try:
        return tokenize.detect_encoding(lines.__next__)[0]
    except SyntaxError as error:
        raise Unreadable(f"it is not utf-8 text, and has no valid coding line ({error})") from None


def decode(data: bytes) -> str:
    """Decode source as Python does, but keep its line ends."""
    if b"\0" in data:
        raise Unreadable("it has NUL bytes, as UTF-16 does, and Python cannot run it; save it as UTF-8")
    encoding = encoding_of(data)
    try:
        return data.decode(encoding)
    except (UnicodeError, LookupError) as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise Unreadable(f"it is not {encoding} text; save it as UTF-8, or give it a coding line", line) from None


def read_source(path: str) -> Source:
    return Source(decode(read_bytes(path)))


def parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # under -W error, a doubtful escape would be a syntax error
            return ast.parse(text)
    except (RecursionError, MemoryError):
        raise Unreadable(TOO_DEEP) from None
    except ValueError as error:
        raise Unreadable(f"Python cannot parse it: {error}") from None
