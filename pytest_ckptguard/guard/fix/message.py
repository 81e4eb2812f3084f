"""Write the message for an assert that has none: the condition, and the values that made it false."""

import textwrap
from collections.abc import Sequence

from pytest_ckptguard.guard.fix.values import Value


def message_literals(condition: str, shown: Sequence[Value], width: int) -> list[str]:
    """String literals to be written one after the other, each at most ``width`` long where that can be."""
    expected = f"expected {condition}"
    fields = [_field(value) for value in shown]
    whole = f'f"{_in_f_string(expected)}, got {", ".join(fields)}"' if fields else f'"{_escaped(expected)}"'
    if len(whole) <= width:
        return [whole]
    words = expected + (", " if fields else "")
    lines = textwrap.wrap(
        words,
        max(width - 2, 20),
        expand_tabs=False,
        replace_whitespace=False,
        drop_whitespace=False,
        break_long_words=False,
        break_on_hyphens=False,
    )
    values = [f"{value}, " for value in fields[:-1]] + fields[-1:]
    rows = ["got "] if values else []
    for value in values:
        if rows[-1] != "got " and len(rows[-1] + value) + 3 > width:
            rows.append("")
        rows[-1] += value
    return [f'"{_escaped(line)}"' for line in lines] + [f'f"{row}"' for row in rows]


def _field(value: Value) -> str:
    return f"{{{value.code}=}}" if value.label == value.code else f"{_in_f_string(value.label)}={{{value.code}!r}}"


def _in_f_string(text: str) -> str:
    return _escaped(text).replace("{", "{{").replace("}", "}}")


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
