"""Hide the user name and password of each URL in a text."""

import re

_LOGIN = re.compile(
    r"""
    (?P<start> \w:// | https?:[/\\] (?!/) )  # a URL that was taken for a path has lost a slash
    (?:
        [^\s"/\\:\[]* : (?!\d+[/?\#]) (?: (?!:[/\\]) [^\s"@] )* @  # a user and a password, which is not a port
        | (?: (?<=http://) | (?<=https://) ) [^\s"/?\#@]+ @  # a token in the user's place
    )
    (?: [^\s"/@]* @ )*  # people do not escape an @ in a password
    """,
    re.VERBOSE | re.IGNORECASE,
)


def hide_passwords(text: str, mask: str = "***@") -> str:
    """Return the text with ``mask`` in place of each ``user:password@``."""
    return _LOGIN.sub(rf"\g<start>{mask}", text) if "@" in text else text
