"""The names of the groups. Collection needs them, so this module imports nothing of the catalogue."""

from typing import NamedTuple

VALID_GROUP = "valid"
FORMS_GROUP = "forms"
CONTENTS_GROUP = "contents"
REFERENCES_GROUP = "references"
BOTH_MODES = "both-modes"  # of the one case that compares the modes; no marker can name it


class Group(NamedTuple):
    """A group of the catalogue."""

    name: str
    is_valid: bool = False  # its cases must load, so it belongs to the marker valid_variants
    is_default: bool = True  # else it runs only when a marker names it


GROUPS = {
    group.name: group
    for group in (
        Group("tensor-shape"),
        Group("tensor-missing"),
        Group("config"),
        Group("file"),
        Group("header"),
        Group("index"),
        Group("config-values"),
        Group("training-state"),
        Group("tensor-dtype", is_default=False),
        Group("tensor-values", is_default=False),
        Group("config-absent", is_default=False),
        Group("tokens", is_default=False),
        Group(VALID_GROUP, is_valid=True),
        Group(FORMS_GROUP, is_valid=True),
        Group(CONTENTS_GROUP, is_valid=True, is_default=False),
        Group(REFERENCES_GROUP, is_valid=True),
    )
}
