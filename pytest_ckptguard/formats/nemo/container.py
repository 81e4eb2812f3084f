"""Reads and writes a .nemo file: a tar archive, plain or gzipped, that holds a YAML config and a PyTorch file."""

import contextlib
import copy
import gzip
import io
import posixpath
import tarfile
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import HEAD_SIZE, Config, Extent, Format, Unparsed
from pytest_ckptguard.formats.content import Changes, read_all
from pytest_ckptguard.formats.pytorch.container import LegacyPyTorch, PyTorchContainer, TorchSaved
from pytest_ckptguard.formats.tensor import Tensor

CONFIG = "model_config.yaml"
WEIGHTS = "model_weights.ckpt"
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_HEADER_SIZE = 10
_TAR_MAGIC, _TAR_MAGIC_OFFSET = b"ustar", 257
_READ_ERRORS = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile)


class Member(NamedTuple):
    """An entry of the archive. ``data`` is empty for a folder or a link."""

    info: tarfile.TarInfo
    data: bytes

    @property
    def name(self) -> str:
        """The path without the `./` that NeMo puts before it."""
        return posixpath.normpath(self.info.name)

    def with_fields(self, **fields: object) -> "Member":
        """The member with other values in its header."""
        info = copy.copy(self.info)
        info.pax_headers = {}  # they would override the fields
        for field, value in fields.items():
            setattr(info, field, value)
        return Member(info, self.data)

    def holding(self, data: bytes) -> "Member":
        return Member(self.with_fields(size=len(data)).info, data)


class NemoContainer(Format):
    """The archive, kept in memory as ``members``. Its tensors are those of the PyTorch file inside."""

    name = "NeMo"

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        data = file.read_bytes()
        self.is_gzipped = data.startswith(_GZIP_MAGIC)
        try:
            with tarfile.open(fileobj=io.BytesIO(data)) as archive:
                self.members = [Member(info, _data_of(archive, info)) for info in archive]
        except _READ_ERRORS as error:
            raise CheckpointError(f"{file.name} is a cut or damaged tar archive ({error})") from None
        config, weights = self.member(CONFIG), self.member(WEIGHTS)
        self.config = self._read_config(config.data)
        self._weights = self._read_weights(weights.data)
        self.tensors, self.shared = self._weights.tensors, self._weights.shared
        others = (member for member in self.members if member.info.isfile() and member.name not in (CONFIG, WEIGHTS))
        self.unread = [*self._weights.unread, *(member.name for member in others)]
        # A reader may stop after these two, so a cut must reach them.
        end = max(member.info.offset_data + member.info.size for member in (config, weights))
        if self.is_gzipped:
            self.files = {file.name: Extent(_GZIP_HEADER_SIZE, _gzipped_length(data, end))}
        else:
            self.files = {file.name: Extent(tarfile.BLOCKSIZE, end)}

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        if not (head.startswith(_GZIP_MAGIC) or head.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET)):
            return False
        with contextlib.suppress(*_READ_ERRORS), tarfile.open(file) as archive:
            return any(posixpath.normpath(info.name) == CONFIG for info in archive)
        return False

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        new = {}
        if tensors != self.tensors:
            (saved,) = self._weights.encode(tensors, self._weights.config).values()
            new[WEIGHTS] = read_all(saved)  # type: ignore[arg-type]
        # Not by ==, for which True is 1.
        if repr(config) != repr(self.config):
            new[CONFIG] = dump_yaml(config)
        return self.files_with(each.holding(new[each.name]) if each.name in new else each for each in self.members)

    def can_store(self, name: str, tensor: Tensor) -> bool:
        return self._weights.can_store(name, tensor)

    def member(self, name: str) -> Member:
        """The file of this name. Of several, the last counts, as in any tar archive."""
        for member in reversed(self.members):
            if member.name == name and member.info.isfile():
                return member
        raise Unparsed(f"it has no file {name}; models that NeMo saves in shards are not read")

    def files_with(self, members: Iterable[Member]) -> Changes:
        """The file with these members, compressed as the valid one is."""
        return {self.file.name: self.compressed(tarred(members))}

    def compressed(self, archive: bytes) -> bytes:
        """The archive, gzipped if the valid file is."""
        return gzipped(archive) if self.is_gzipped else archive

    def _read_config(self, data: bytes) -> Config:
        import yaml  # slow to import, and every worker imports this module

        try:
            config = yaml.safe_load(data)
        except yaml.constructor.ConstructorError as error:
            raise Unparsed(f"its {CONFIG} holds more than plain values ({error.problem})") from None
        except (yaml.YAMLError, ValueError) as error:
            raise CheckpointError(f"{self.file.name}: {CONFIG} is not valid YAML: {error}") from None
        if not isinstance(config, dict):
            raise CheckpointError(f"{self.file.name}: {CONFIG} must hold a mapping, not {type(config).__name__}")
        return config

    def _read_weights(self, data: bytes) -> TorchSaved:
        # A PyTorch file is loaded whole, so it need not stay on disk.
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, WEIGHTS)
            file.write_bytes(data)
            for kind in (PyTorchContainer, LegacyPyTorch):
                if kind.recognises(file, data[:HEAD_SIZE]):
                    return kind(file)
        raise Unparsed(f"its {WEIGHTS} is not a PyTorch file")


def tarred(members: Iterable[Member], tar_format: int = tarfile.PAX_FORMAT) -> bytes:
    """An archive of the members, not compressed."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for member in members:
            archive.addfile(member.info, io.BytesIO(member.data))
    return buffer.getvalue()


def gzipped(data: bytes, level: int = 1) -> bytes:
    """With a fixed date, so that a case is the same on every run."""
    return gzip.compress(data, level, mtime=0)


def dump_yaml(config: object, flow_style: bool = False) -> bytes:
    """The config as YAML, with its keys in their order."""
    import yaml

    try:
        return yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=flow_style).encode()
    except yaml.YAMLError as error:
        raise CheckpointError(f"the config cannot be written as YAML: {error}") from None


def _data_of(archive: tarfile.TarFile, info: tarfile.TarInfo) -> bytes:
    stream = archive.extractfile(info) if info.isfile() else None
    return stream.read() if stream else b""


def _gzipped_length(data: bytes, wanted: int) -> int:
    """How much of a gzip file it takes to get its first ``wanted`` bytes."""
    decompressor, used = zlib.decompressobj(zlib.MAX_WBITS | 16), 0
    for step in (1 << 16, 1 << 8, 1):
        while used < len(data):
            trial = decompressor.copy()
            gained = len(trial.decompress(data[used : used + step]))
            if gained >= wanted or trial.eof:
                break
            decompressor, used, wanted = trial, used + step, wanted - gained
    return used + 1
