import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_ckptguard.support.text import counted, printable, printable_block, shortened


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("a\x1b[31m\n\u202e\ud800", r"a\x1b[31m\n\u202e\ud800"),
        ("::error::x", r"\x3a:error::x"),
        ("  said ::stop-commands::x", r"  said \x3a:stop-commands::x"),
        ("a##[error]b##vso[task.complete]", r"a\x23#[error]b\x23#vso[task.complete]"),
    ],
)
def test_commands_to_a_terminal_or_a_runner_are_escaped(text, shown):
    assert printable(text) == shown


@pytest.mark.parametrize("text", ["tests/a.py::Zoo::test[llama][-O]", "file/empty:a.pt::ema::w", "模型 ## a"])
def test_ids_and_ordinary_text_stay_as_they_are(text):
    assert printable(text) == text


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.sampled_from([":", "::", "#", "##", "[", " ", "\n", "\r", "\t", "\x85", "a"])).map("".join))
def test_no_line_of_a_block_is_a_command(text):
    assert printable(printable(text)) == printable(text)
    lines = printable_block(text).splitlines()
    assert [line for line in lines if line.lstrip().startswith("::") or "##[" in line or not line.isprintable()] == []


def test_a_block_keeps_its_lines():
    assert printable_block("one\r\n\n\ttwo\x00\n", "  ") == "  one\n\n          two\\x00"


def test_counts_and_long_texts():
    assert [counted(1, "case"), counted(1200, "family", "families")] == ["1 case", "1,200 families"]
    assert [shortened("abcdef", 6), shortened("abcdefg", 6)] == ["abcdef", "abc..."]
