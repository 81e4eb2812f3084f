"""The groups of the catalogue. Collection needs them, so this module imports nothing that makes a case."""

from enum import Enum, auto
from typing import NamedTuple

REFERENCES_GROUP = "references"  # it runs only where the setting of that name is given
BOTH_MODES = "both-modes"  # of the one case that compares the modes; no marker can name it


class Compared(Enum):
    """How the result of a case is compared with that of its control."""

    NOT_AT_ALL = auto()  # the case is another model
    EXACTLY = auto()
    BY_NUMBERS = auto()  # where the case states the model differently, names, order and dtypes may differ
    # With what transformers computes. The argument `token_ids` turns such a group on.
    WITH_REFERENCE = auto()


class Group(NamedTuple):
    """A group of the catalogue, and how its cases are treated."""

    name: str
    module: str = ""  # in this package, with the list SECTIONS; without one, all cases come from the formats' rules
    why_empty: str = ""  # the usual reason why a checkpoint has no case
    is_default: bool = True  # else it runs only when a marker names it
    is_valid: bool = False  # its cases are valid checkpoints, so it belongs to the marker valid_variants
    may_decline: bool = False  # a loader need not support its cases
    is_recorded: bool = False  # the baseline records which of its cases load, so that none is lost unnoticed
    varies: bool = False  # its cases come from an installed library, so a stored id that it lacks is not stale
    compared: Compared = Compared.EXACTLY


_NO_WEIGHTS = "every tensor is a known buffer, or half of a tied pair"
_NO_FLOATS = "the checkpoint has no float weights"
_NO_FIELDS = "the config has none of the fields that `ckptguard faults` lists"
_NO_SIZES = "the tensors confirm none of the config's sizes (`ckptguard faults` lists the fields)"
_NO_TOKENS = "the checkpoint has no token id and no tokenizer, or nothing gives the size of its vocabulary"

GROUPS = {
    group.name: group
    for group in (
        Group("tensor-shape", "tensors", _NO_WEIGHTS),
        Group("tensor-missing", "tensors", _NO_WEIGHTS),
        Group("config", "config", _NO_FIELDS),
        Group("file", "file"),
        Group("header"),
        Group("index", compared=Compared.BY_NUMBERS),
        Group("config-values", "config_values", _NO_FIELDS),
        Group("training-state", "training_state", "no PyTorch optimizer is among the parts that are tried"),
        Group("tensor-dtype", "tensors", f"{_NO_FLOATS}, or its config says that it is quantised", is_default=False),
        Group("tensor-values", "tensors", _NO_FLOATS, is_default=False),
        Group("config-absent", "config", _NO_SIZES, is_default=False),
        Group("tokens", "tokens", _NO_TOKENS, is_default=False),
        Group("valid", "valid", is_valid=True),
        Group(
            "forms",
            "forms.sections",
            "the checkpoint has no other form that is known to be the same model",
            is_valid=True,
            may_decline=True,
            is_recorded=True,
            compared=Compared.BY_NUMBERS,
        ),
        Group(
            "options",
            "options.sections",
            "no option of this architecture adds a tensor",
            is_default=False,
            is_valid=True,
            may_decline=True,
            is_recorded=True,
            varies=True,
            compared=Compared.WITH_REFERENCE,
        ),
        Group(
            "contents",
            why_empty="the checkpoint's format has no rules for other contents",
            is_default=False,
            is_valid=True,
            compared=Compared.NOT_AT_ALL,
        ),
        Group(
            REFERENCES_GROUP,
            "references",
            "the setting `references` matches nothing",
            is_valid=True,
            compared=Compared.NOT_AT_ALL,
        ),
    )
}


def group_named(name: str) -> Group:
    """Return a group of the catalogue, or a plain one for the name of a project's own fault fixture."""
    return GROUPS.get(name) or Group(name)
