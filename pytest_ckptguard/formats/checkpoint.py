"""``Checkpoint``: a config and tensors in memory, to build a valid checkpoint or to edit one into a fault."""

import copy
import json
import math
import os
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.content import Entry, Span, read_all, write_entry
from pytest_ckptguard.formats.from_transformers import TOKENIZER_FILES, save_tiny_model
from pytest_ckptguard.formats.json_text import is_count
from pytest_ckptguard.formats.layout import Layout, make_folders
from pytest_ckptguard.formats.safetensors import encode_safetensors
from pytest_ckptguard.formats.tensor import Array, Tensor, dtype_named, is_float
from pytest_ckptguard.validator.names import MODEL_CONFIG

WEIGHTS_FILE = "model.safetensors"
HELD_FILE_LIMIT = 16 << 20  # a smaller side file is kept in memory, so that a draft outlives what it was read from


class Checkpoint:
    """A checkpoint in memory. Edit ``config``, a dict, or ``tensors``, numpy arrays by name, then ``write`` it."""

    def __init__(self, config: Mapping[str, Any] | None = None, tensors: Mapping[str, Array] | None = None) -> None:
        self.config: dict[str, Any] = dict(config or {})
        self._tensors: dict[str, Array | _Random] = dict(tensors or {})
        self._has_unmade = False
        self._has_config = config is not None
        self._origin: Layout | None = None
        self._files: dict[str, Entry] = {}

    def __repr__(self) -> str:
        return f"<Checkpoint with {len(self._tensors)} tensors>"

    @property
    def tensors(self) -> dict[str, Array]:
        """The arrays by name. Those of ``synthetic`` are made only now, so that one too large is refused at once."""
        if self._has_unmade:
            for name, value in self._tensors.items():
                if isinstance(value, _Random):
                    self._tensors[name] = value.array(name)
            self._has_unmade = False
        return cast("dict[str, Array]", self._tensors)

    @tensors.setter
    def tensors(self, tensors: dict[str, Any]) -> None:
        self._tensors = tensors

    def sizes(self) -> dict[str, int]:
        """The number of bytes in each tensor."""
        values = self._tensors.items()
        return {name: (value if isinstance(value, _Random) else np.asarray(value)).nbytes for name, value in values}

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        """A private copy of the checkpoint in a file or a folder."""
        try:
            layout = Layout.read(Path(os.path.abspath(path)))
        except CheckpointError as error:
            raise CheckpointError(f"{path}: {error}") from None
        if layout.format.why_unparsed:
            raise CheckpointError(f"{path}: {layout.format.file.name} is not read: {layout.format.why_unparsed}")
        tensors = {name: tensor.array() for name, tensor in layout.format.tensors.items()}
        draft = cls(_copy(layout.config), tensors)
        draft._origin = layout
        for name in layout.names:
            span = Span.of(layout.root / name)
            draft._files[name] = read_all(span) if len(span) < HELD_FILE_LIMIT else span
        return draft

    @classmethod
    def synthetic(
        cls,
        config: Mapping[str, Any] | None = None,
        tensors: Mapping[str, Sequence[int] | Array] | None = None,
        *,
        dtype: str = "float32",
        seed: int = 0,
    ) -> "Checkpoint":
        """Random values for each shape in ``tensors``, fixed by the name and ``seed``. An array is taken as it is."""
        checkpoint = cls(_copy(config))
        checkpoint._tensors = {
            name: shape.copy() if isinstance(shape, np.ndarray) else _Random.of(name, shape, dtype, seed)
            for name, shape in (tensors or {}).items()
        }
        checkpoint._has_unmade = True
        return checkpoint

    @classmethod
    def from_transformers(
        cls, model_type: str, *, tokenizer: bool = False, full_state_dict: bool = False, **overrides: Any
    ) -> "Checkpoint":
        """A tiny model of this type whose sizes all differ. ``overrides`` are config fields. Nothing is downloaded.

        ``tokenizer`` adds a tokenizer that fits the vocabulary. ``full_state_dict`` also stores the tensors that
        transformers leaves out, such as both halves of a tied pair.
        """
        with tempfile.TemporaryDirectory() as folder:
            save_tiny_model(Path(folder), model_type, overrides, tokenizer, full_state_dict)
            saved = cls.read(folder)
        draft = cls(saved.config, saved.tensors)
        draft._files = {name: entry for name, entry in saved._files.items() if name in TOKENIZER_FILES}
        return draft

    def write(self, folder: str | os.PathLike[str]) -> Path:
        """Write into ``folder``, in the format that was read, else as safetensors. Returns what a loader takes."""
        folder = Path(folder)
        files = self._encode()
        folder.mkdir(parents=True, exist_ok=True)
        # Staged, so that a failure leaves the folder as it was, and no link in it is written through.
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            for number, entry in enumerate(files.values()):
                write_entry(Path(staging, str(number)), entry)
            for number, (name, entry) in enumerate(files.items()):
                if entry is None:
                    (folder / name).unlink(missing_ok=True)
                else:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    os.replace(Path(staging, str(number)), folder / name)
        make_folders(folder, self._origin.empty_folders if self._origin else ())
        return folder / self._origin.path.name if self._origin and not self._origin.is_folder else folder

    def _encode(self) -> dict[str, Entry]:
        origin, files = self._origin, dict(self._files)
        tensors = {name: self._tensor(name, array) for name, array in self.tensors.items()}
        if origin is None:
            widest_first = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))  # keeps all aligned
            files[WEIGHTS_FILE] = encode_safetensors(widest_first, {"format": "pt"})
        elif origin.format.config is not None:
            return files | origin.placed(origin.format.encode(tensors, self.config))
        else:
            files |= origin.with_tensors(tensors)
        if self._has_config or self.config != {}:
            if origin and not origin.is_folder:
                raise CheckpointError(f"{origin.path.name} has no place for a config; read the folder that it is in")
            text = _config_text(self.config)
            if origin is None or text != _config_text(origin.config):
                files[(origin and origin.config_file) or MODEL_CONFIG] = text
        return files

    def _tensor(self, name: str, value: Any) -> Tensor:
        array = np.asarray(value)
        if not isinstance(name, str) or array.dtype.hasobject:
            raise CheckpointError(f"tensors must map names to arrays of numbers, and has {name!r}: {value!r:.80}")
        read = self._origin.format.tensors.get(name) if self._origin else None
        if not (read and read.packing and array.dtype == np.uint8 and array.ndim):
            return Tensor.of(array)
        if array.shape == (read.nbytes,):
            return Tensor(read.dtype, read.shape, array.tobytes, read.packing)
        if array.shape[-1] % read.packing.nbytes:
            raise CheckpointError(
                f"a row of {name} must be whole {read.packing.name} blocks of {read.packing.nbytes} bytes"
            )
        return Tensor.of(array, read.packing)


def _copy(config: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return None if config is None else copy.deepcopy(dict(config))


def _config_text(config: Any) -> bytes:
    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise TypeError(f"it holds {value!r}")

    try:
        return json.dumps(config, indent=2, default=plain).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"the config cannot be written as JSON: {error}") from None


class _Random(NamedTuple):
    """An array of random values that has not been made yet."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    seed: int

    @classmethod
    def of(cls, name: str, shape: Sequence[int], dtype: str, seed: int) -> "_Random":
        if not isinstance(shape, Sequence) or not all(isinstance(size, np.integer) or is_count(size) for size in shape):
            raise CheckpointError(f"the shape of {name} must be a tuple of sizes, such as (37, 16), not {shape!r}")
        try:
            return cls(tuple(map(int, shape)), dtype_named(dtype), seed)
        except TypeError:
            raise CheckpointError(f"dtype must be a name such as 'float32' or 'bfloat16', not {dtype!r}") from None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def array(self, name: str) -> Array:
        generator = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        if is_float(self.dtype):
            return np.asarray(generator.standard_normal(self.shape, np.float32)).astype(self.dtype, copy=False)
        return np.asarray(generator.integers(0, 100, self.shape)).astype(self.dtype, copy=False)
