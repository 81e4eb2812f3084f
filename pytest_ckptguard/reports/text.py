"""The former home of ``counted`` and ``printable``."""

from pytest_ckptguard.text import counted, printable

__all__ = ["counted", "printable"]
