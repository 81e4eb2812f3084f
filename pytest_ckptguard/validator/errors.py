"""What the validator raises and warns of, and how a value from a file is shown in a message."""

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


class UnknownWord(MalformedCheckpoint):
    """A config has a word, such as an activation, that the contract does not know. It may be newer than the contract.

    It is refused all the same, since a loader that ignored it would compute another model.
    """


class UncheckedWarning(UserWarning):
    """A contract was given, and the main weights were not held to it."""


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
