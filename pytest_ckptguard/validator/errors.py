"""What the validator raises and warns of, and how a value from a file is shown in a message."""

import json
import re

_LONGEST_SHOWN = 120
# A Path has made one slash of the two, or a backslash.
_URL_PASSWORD = re.compile(r"(\w:[/\\]{1,2})[^\s/\\:]{0,256}:(?!\d+/)\S{0,2048}@")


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
    """The text less any URL's password, and with an escape for each character that a terminal would obey."""
    text = _without_passwords(text)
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
    if len(text) > _LONGEST_SHOWN:  # the cut could hide that it is a URL
        text = _without_passwords(text)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def _without_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(r"\1***@", text) if "@" in text else text
