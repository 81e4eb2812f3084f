"""The ONNX format, with its external data."""

from pytest_ckptguard.formats.onnx.container import OnnxContainer
from pytest_ckptguard.formats.onnx.rules import RULES


class Onnx(OnnxContainer):
    """The reader and writer, with the rules that the catalogue applies."""

    rules = RULES
