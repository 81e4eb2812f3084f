import ast
import os
import random

import libcst
import pytest
from guard_projects import findings_in, needs_posix, rewritten, scan

from pytest_ckptguard.guard.prefilter import might_hold_finding
from pytest_ckptguard.guard.source import MAX_BYTES, MAX_TOKENS

SOURCE = "# a\ndef läd(x):\n    assert x, 'é'\n    assert x  # ckptguard: allow known\n"
NEWER = """\
type Shape[T = int] = tuple[T, ...]
lazy import json
class Reader[
    T,

    *Ts,
]:
    def load[É](self, d, *rest: *Ts): assert d[*rest], f"{d["é"]}"
try: pass
except* OSError: assert t"{d}"
try: pass
except KeyError, OSError:
    x = [*row for row in d], {**row for row in d}, f"{
        d  # a comment
    }" "é"; assert x
assert d  # ckptguard: allow known
y = f"{"a" if __debug__ else "b"}"
"""


@pytest.mark.parametrize(
    "data",
    [
        SOURCE.encode("utf-8-sig"),
        SOURCE.replace("\n", "\r\n").encode(),
        SOURCE.replace("\n", "\r").encode(),
        SOURCE.replace("# a", "# -*- coding: latin-1 -*-").encode("latin-1"),
        SOURCE.replace("# a", "# coding: utf-8-unix").encode(),
        SOURCE.replace("# a", "# coding: iso-latin-1-unix").encode("latin-1"),
        SOURCE.replace("    ", "\t").encode(),
        SOURCE.replace("# a", "\f").replace("    assert x,", "\f    assert x,").encode(),
        SOURCE.replace("# a", "# \u2028\x85\x0b").encode(),
        SOURCE.replace("'é'", r"'\d'").rstrip().encode(),
    ],
    ids=["bom", "crlf", "cr", "latin-1", "emacs", "emacs-latin", "tabs", "form-feeds", "odd-breaks", "bad-escape"],
)
@pytest.mark.filterwarnings("error")
def test_source_as_people_save_it(tmp_path, data):
    assert [(found.line, found.rule, found.function) for found in findings_in(tmp_path, data)] == [(3, "assert", "läd")]


def test_syntax_newer_than_this_python(tmp_path):
    try:
        libcst.parse_module(NEWER)
    except libcst.ParserSyntaxError:
        pytest.skip("this libcst is older than the syntax")
    assert [(found.line, found.column, found.rule, found.function) for found in findings_in(tmp_path, NEWER)] == [
        (8, 39, "assert", "Reader.load"),
        (10, 18, "assert", None),
        (15, 13, "assert", None),
        (17, 1, "debug-only", None),
    ]


def test_newer_syntax_is_fixed_in_place():
    source = 'def load[É](d): assert d, f"{d["é"]}"  # why\n'
    assert rewritten(source).text == 'def load[É](d):\n    if not d:  # why\n        raise ValueError(f"{d["é"]}")\n'


UNREADABLE = {
    "syntax": (b"assert x\ndef (:\n", "cannot parse it"),
    "not-utf-8": (b"assert x, '\xe9'\n", "not utf-8 text"),
    "utf-16": ("assert x\n".encode("utf-16"), "NUL bytes"),
    "coding": (b"# coding: nonsense\nassert x\n", "unknown encoding: nonsense"),
    "bytes": (b"#" * (MAX_BYTES + 1), "larger than 2 MiB"),
    "tokens": (b"assert x\n" + b"1," * MAX_TOKENS, "more than 180,000 tokens"),
    "statements": (b"assert x\n" + b"x\n" * 70_000, "more than 180,000 tokens"),
    "fields": (b'assert f"""' + b"{x}" * 100_000 + b'"""', "more than 180,000 tokens"),
    "brackets": (b"assert " + b"(" * 5000 + b")" * 5000, "nested more deeply"),
    "indents": (b"".join(b" " * n + b"if x:\n" for n in range(200)) + b" " * 200 + b"assert x", "nested more deeply"),
    "operators": (b"assert " + b"-" * 50_000 + b"x", "nested more deeply"),
    "overflows-libcst": (b"assert x\nlazy lazy\n" + b"x=" + b"a+" * 30_000 + b"a", "cannot parse it"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_that_cannot_be_checked_is_a_finding(tmp_path, name):
    data, reason = UNREADABLE[name]
    [finding] = findings_in(tmp_path, data)
    assert finding.rule == "unreadable"
    assert reason in finding.detail


@needs_posix
def test_a_pipe_and_a_dangling_link_are_findings(tmp_path):
    os.mkfifo(tmp_path / "a.py")
    (tmp_path / "b.py").symlink_to("gone.py")
    assert [found.detail for found in scan(tmp_path, ["."]).findings] == [
        "it is not a regular file",
        "it is a link to nothing",
    ]


@pytest.mark.parametrize(
    "source",
    [
        "x = '#'; assert y",
        "x = '\\''; assert y  # '",
        'x = r"\\\\"; assert y  # "',
        '# it\'s """\nassert y\n# """',
        'x = """a\\"""b"""; assert y',
        'x = f"{d["#"]}"; assert y',
        """x = f"{d['}'] + "#"}"; assert y""",
        'x = f"{1 if sys.flags.optimize else 0}"',
        "x = (sys.flags.  # a\n optimize)",
        '"""never closed\nassert y\ndef f():\n    """Doc."""',
    ],
)
def test_the_prefilter_loses_nothing_among_strings(source):
    assert might_hold_finding(source.encode())


def test_the_prefilter_spares_the_parse_of_examples_in_docstrings():
    assert not might_hold_finding(b'"""Example:\nassert flags.optimize\n"""\nx = f"{a[\'b\']:{c}}"  # so: assert y\n')


FRAGMENTS = [
    *["assert x", "assert(x)", "sys.flags.optimize", "__debug__", "x", "x = 1", "if x:", "{x}", "{", "}", "\\"],
    *["\n", "\n", "\r\n", "\r", "\\\n", ";", "; ", " ", "\f", "#", "'", '"', "'''", '"""'],
]
QUOTES = ["'", '"', "'''", '"""']


def random_source(rng):
    """Code, strings and comments, each filled with pieces that look like the others."""
    pieces = []
    for _ in range(rng.randint(1, 4)):
        filling, quote = "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 4))), rng.choice(QUOTES)
        string = rng.choice(["", "", "r", "b", "f", "rf", "Fr"]) + quote + filling + quote
        pieces.append(rng.choice([string, string, "#" + filling, filling, rng.choice(FRAGMENTS[:3])]))
        pieces.append(rng.choice(["\n", "\r\n", "; ", "\nif x: "]))
    return "".join(pieces) + "x"


def is_suspect(node):
    names = (getattr(node, "id", None), getattr(node, "attr", None))
    return isinstance(node, ast.Assert) or names[0] == "__debug__" or names[1] == "optimize"


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
def test_the_prefilter_passes_every_file_in_which_ast_finds_something():
    rng = random.Random(0)
    found = spared = 0
    for _ in range(10_000):
        source = random_source(rng)
        try:
            tree = ast.parse(source)
        except SyntaxError:
            continue
        passes = might_hold_finding(source.encode())
        if any(map(is_suspect, ast.walk(tree))):
            assert passes, source
            found += 1
        spared += not passes and "assert" in source
    assert found > 500
    assert spared > 100
