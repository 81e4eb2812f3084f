"""Files that no format recognises."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import Config, Extent, Format, read_head
from pytest_ckptguard.formats.content import CHUNK, Changes, Span, read_all
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.validator import MalformedCheckpoint
from pytest_ckptguard.validator.files import refuse_stand_in


class Unknown(Format):
    """A file that is not parsed. It can still be cut, replaced and moved."""

    name = "an unknown format"

    def __init__(self, file: Path, why_unparsed: str = "", files: Sequence[str] = ()) -> None:
        """``files`` names all files of a checkpoint that has several, the main one first."""
        super().__init__(file.with_name(files[0]) if files else file)
        self.why_unparsed = why_unparsed
        self.files = {name: Extent(0, _end_before_padding(self.folder / name)) for name in files or [file.name]}

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        return True

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        if tensors:
            raise CheckpointError(f"{self.file.name} is in an unknown format, so tensors cannot be written to it")
        return {}


def describe_unknown(file: Path) -> str | None:
    """What a failed download has left, in words that follow the file's name."""
    try:
        refuse_stand_in("", read_head(file))
    except MalformedCheckpoint as error:
        return str(error).lstrip()
    return None


def _end_before_padding(file: Path) -> int:
    """Zeros or white space at the end may be padding, and cutting that leaves a valid file."""
    size = end = file.stat().st_size
    while end:
        start = max(end - CHUNK, 0)
        kept = read_all(Span.of(file, start, end)).rstrip(b"\0 \t\r\n")
        if kept:
            return start + len(kept)
        end = start
    return size
