"""Tells whether a model that is loaded into again gets other weights than it got the first time."""

from collections.abc import Callable

from pytest_ckptguard.checkpoints.engine.digest import Digest
from pytest_ckptguard.checkpoints.engine.members import difference, far_apart


def how_later_loads_differ(first: Digest, load_again: Callable[[], Digest]) -> str:
    """Describe how the arrays of later loads differ from those of the first. Empty unless that is repeatable.

    Weights that are drawn at random differ each time, and prove nothing. State that a load leaves behind gives the
    same arrays again: at every later load, or at every other one where two loads undo each other.
    """
    later = [load_again().members for _ in range(2)]
    if not any(far_apart(first.members, members) for members in later):
        return ""
    for members in later:
        again = load_again().members
        differing = far_apart(first.members, members)
        repeated = [name for name in differing if name in again and again[name].digest == members[name].digest]
        if repeated:
            return difference(first.members, members, repeated)
    return ""
