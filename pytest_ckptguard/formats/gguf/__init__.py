"""The GGUF format."""

from pytest_ckptguard.formats.gguf.container import GgufContainer
from pytest_ckptguard.formats.gguf.rules import HEADER_RULES, INDEX_RULES
from pytest_ckptguard.formats.gguf.variants import CONTENTS, FORM_RULES, VALID_RULES
from pytest_ckptguard.validator.gguf import ARCHITECTURE

__all__ = ["ARCHITECTURE", "Gguf"]

RULES = {"header": HEADER_RULES, "index": INDEX_RULES, "valid": VALID_RULES, "forms": FORM_RULES, "contents": CONTENTS}


class Gguf(GgufContainer):
    """The reader and writer, with the rules that the catalogue applies."""

    rules = RULES
