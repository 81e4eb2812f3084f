"""The safetensors format."""

from pytest_ckptguard.formats.safetensors.container import SafetensorsContainer, encode_safetensors
from pytest_ckptguard.formats.safetensors.rules import RULES

__all__ = ["Safetensors", "encode_safetensors"]


class Safetensors(SafetensorsContainer):
    """The reader and writer, with the rules that the catalogue applies."""

    rules = RULES
