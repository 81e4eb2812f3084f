"""The NumPy .npz format."""

from pytest_ckptguard.formats.npz.container import NpzContainer
from pytest_ckptguard.formats.npz.rules import RULES


class Npz(NpzContainer):
    """The reader and writer, with the rules that the catalogue applies."""

    rules = RULES
