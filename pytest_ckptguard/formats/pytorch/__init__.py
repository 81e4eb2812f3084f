"""The PyTorch zip format."""

from pytest_ckptguard.formats.pytorch.container import PyTorchContainer
from pytest_ckptguard.formats.pytorch.rules import RULES


class PyTorch(PyTorchContainer):
    """The reader and writer, with the rules that the catalogue applies."""

    rules = RULES
