"""The FTW format."""

from pytest_ckptguard.formats.ftw.container import FtwContainer
from pytest_ckptguard.formats.ftw.rules import INDEX_RULES
from pytest_ckptguard.formats.ftw.variants import CONTENTS, VALID_RULES

RULES = {"index": INDEX_RULES, "valid": VALID_RULES, "contents": CONTENTS}


class Ftw(FtwContainer):
    """The reader and writer, with the rules that the catalogue applies."""

    rules = RULES
