"""Rules that hold for every format with a JSON index that lists shard files."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_ckptguard.formats.base import NOT_A_FILE, NOT_FOUND, Edit, Indexed, Rule
from pytest_ckptguard.formats.common_rules import DEEP_JSON, UNESCAPED
from pytest_ckptguard.formats.content import DANGLING_LINK, Entry, Folder, Span
from pytest_ckptguard.formats.json_text import NOT_UTF8, Json, dump, not_utf8, respaced, reversed_keys


def text_rule(name: str, summary: str, text: Callable[[Json], bytes], *names: str) -> Rule:
    """A rule that replaces the index with ``text(index)``."""

    def edits(stored: Indexed) -> Iterator[Edit]:
        yield Edit(lambda _: {stored.file.name: text(stored.index)}, stored.file.name, names=names)

    return Rule(name, summary, edits)


def _syntax_rule(name: str, summary: str, text: Callable[[Json], bytes], *names: str) -> Rule:
    """A fault of the whole text, for which the file's name is all that a refusal need say."""

    def edits(stored: Indexed) -> Iterator[Edit]:
        file = stored.file.name
        yield Edit(lambda _: {file: text(stored.index)}, file, names=(file, *names))

    return Rule(name, summary, edits)


def _unescaped(index: Json) -> bytes:
    return json.dumps({**index, "ckptguard": UNESCAPED}, ensure_ascii=False).encode()


def shard_rule(name: str, summary: str, entry: Callable[[Path], Entry], *os_errors: type[OSError]) -> Rule:
    """A rule that replaces the sample shard with ``entry(its path)``."""

    def edits(stored: Indexed) -> Iterator[Edit]:
        if shard := stored.sample_shard():
            yield Edit(lambda _: {shard: entry(stored.folder / shard)}, shard, names=(shard,), os_errors=os_errors)

    return Rule(name, summary, edits)


SYNTAX_RULES = (
    _syntax_rule("json-cut", "the index lacks its closing brace", lambda index: dump(index).rstrip()[:-1], "json"),
    _syntax_rule("not-utf8", "the index is not UTF-8", lambda index: not_utf8({**index, "ckptguard": NOT_UTF8}), "utf"),
    _syntax_rule("not-object", "the index is a list", lambda index: dump([index]), "object", "root"),
    _syntax_rule("json-deep", "the index opens 100,000 lists", lambda _: DEEP_JSON, "json", "nest"),
)
SHARD_RULES = (
    shard_rule("shard-absent", "a listed shard is absent", lambda _: None, *NOT_FOUND),
    shard_rule("shard-dangling", "a shard is a link to nothing", lambda _: DANGLING_LINK, *NOT_FOUND),
    shard_rule("shard-folder", "a shard is a folder", lambda _: Folder(), *NOT_A_FILE),
    shard_rule("shard-short", "a shard lacks its last byte", lambda path: Span(path, 0, path.stat().st_size - 1)),
)
VALID_RULES = (
    text_rule("index-key-order", "the index's keys are in reverse order", lambda index: dump(reversed_keys(index))),
    text_rule("index-whitespace", "the index has tabs, spaces and CRLF", respaced),
    text_rule("index-utf8", "the index holds UTF-8 that is not escaped", _unescaped),
)
