"""A reader and a writer of FTW v1: one JSON index, and shards that are slices of one byte stream."""

from ftw.fields import FormatError
from ftw.reader import Reader, load_weights
from ftw.writer import write

__all__ = ["FormatError", "Reader", "load_weights", "write"]
