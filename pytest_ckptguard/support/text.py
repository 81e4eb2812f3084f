"""Format counts, and make text from checkpoints, loaders and source files safe to print."""

import re

from pytest_ckptguard.support.passwords import hide_passwords

ELLIPSIS = "..."

# GitHub Actions obeys a line that starts with "::", and "##[" anywhere in a line; Azure Pipelines obeys "##vso[".
# Any word may come to start a line when text is wrapped. The "::" inside a node id or a case id is harmless.
_CI_COMMAND = re.compile(r"(?<!\S):(?=:)|#(?=#(?:vso)?\[)")


def printable(text: str) -> str:
    """Return the text as one line that neither a terminal nor a CI runner takes for a command.

    Control characters, invisible marks, lone surrogates and the first character of a CI command become Python escapes.
    The password of a URL is hidden.
    """
    text = hide_passwords(text)
    if not text.isprintable():
        text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return _CI_COMMAND.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def printable_block(text: str, indent: str = "    ") -> str:
    """Return the text with its own lines, each indented and made printable."""
    lines = text.replace("\r\n", "\n").rstrip("\n").split("\n")
    return "\n".join((indent + printable(line.expandtabs())).rstrip() for line in lines)


def shortened(text: str, limit: int) -> str:
    """Cut the text to ``limit`` characters, of which the last three are dots."""
    if len(text) <= limit:
        return text
    return hide_passwords(text)[: limit - len(ELLIPSIS)] + ELLIPSIS  # after the cut, a password may not be known as one


def counted(number: int, noun: str, plural: str = "") -> str:
    """Return "1 case" or "1,200 cases"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
