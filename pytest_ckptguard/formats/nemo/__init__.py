"""NeMo's .nemo format."""

from pytest_ckptguard.formats.nemo.container import NemoContainer
from pytest_ckptguard.formats.nemo.rules import RULES


class Nemo(NemoContainer):
    """The reader and writer, with the rules that the catalogue applies."""

    rules = RULES
