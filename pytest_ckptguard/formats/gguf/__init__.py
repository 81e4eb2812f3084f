"""The GGUF format."""

from pytest_ckptguard.formats.gguf.container import ARCHITECTURE, GgufContainer
from pytest_ckptguard.formats.gguf.rules import RULES

__all__ = ["ARCHITECTURE", "Gguf"]


class Gguf(GgufContainer):
    """The reader and writer, with the rules that the catalogue applies."""

    rules = RULES
