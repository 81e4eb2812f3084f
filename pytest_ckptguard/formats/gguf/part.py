"""The earlier path of ``ARCHITECTURE``."""

from pytest_ckptguard.formats.gguf.container import ARCHITECTURE as ARCHITECTURE
