"""The one error that the validator raises, and how a value from a file is shown in its message."""

import json

_LONGEST_SHOWN = 120


class MalformedCheckpoint(ValueError):
    """A checkpoint breaks a rule of its format or of its contract. The message begins with the file at fault.

    Names in a checkpoint are anyone's text, so the message has its control characters escaped and is one line.
    ``is_absent`` says that something is not there, as after a partial download, and not that it is damaged.
    """

    def __init__(self, message: str, *, is_absent: bool = False) -> None:
        super().__init__(printable(message))
        self.is_absent = is_absent


def printable(text: str) -> str:
    """The text with a backslash escape for each character that a terminal would obey or could not encode."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def shown(value: object) -> str:
    """A value as JSON spells it, cut to a length that suits a message."""
    try:
        return shortened(json.dumps(value, ensure_ascii=False))
    except (ValueError, RecursionError):
        return "a value that is too large to show"


def shortened(text: str) -> str:
    """The text, or its start if it is too long for a message."""
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
