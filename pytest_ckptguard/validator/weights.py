"""Reading one file of weights, in whichever format it is, with any files that the format itself names."""

import posixpath
import re
from pathlib import Path
from typing import BinaryIO

from . import archives, arrays, ftw, names, other_formats, pytorch
from .errors import MalformedCheckpoint
from .files import CUT_SHORT, HEAD_SIZE, ZIP, format_by_content, is_text, opened, refuse_zeros, text_in_place_of
from .gguf import read_gguf
from .info import OTHER, TensorInfo, Weights
from .onnx import check_onnx
from .safetensors import read_safetensors

# Names that promise a header. Any other file, such as weights.bin, may be bare data.
_HAS_HEADER = re.compile(
    r"(\.(pth?|ckpt|np[yz]|h5|hdf5|keras|onnx|nemo|msgpack|tflite|sft|ot)|(pytorch|adapter)_model[^/]*\.bin)$"
)
# Names whose loaders take only formats that are known here.
_KNOWN_FORMAT = re.compile(r"(\.(np[yz]|h5|hdf5|keras|onnx|nemo|tflite|metadata)|(pytorch|adapter)_model[^/]*\.bin)$")
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]")
_LONGEST_MESSAGE = 1 << 16  # a longer file of bare data is not taken for a server's answer


def read_file(root: Path, name: str, strict: bool) -> Weights:
    """Read and check the file ``name`` in ``root``."""
    if name.endswith(ftw.INDEX_NAME):
        return ftw_weights(root, name, strict)
    found = name.rpartition(".")[2]  # the format, by the suffix or else by the content
    if found not in ("safetensors", "gguf"):
        with opened(root, name) as (stream, size):
            head = stream.read(HEAD_SIZE)
            found = format_by_content(head) or OTHER
            if found not in ("safetensors", "gguf"):
                return _read_other(root, name, stream, size, head)
        if _KNOWN_FORMAT.search(name) or (strict and _HAS_HEADER.search(name) and not name.endswith(".sft")):
            raise MalformedCheckpoint(f"{name} is a {found} file, which is not the format that its name stands for")
    if found == "safetensors":
        header = read_safetensors(root, name)
        return Weights(name, found, (name,), header.tensors, header.metadata or {})
    parts = read_gguf(root, name, strict)
    first = next(iter(parts))
    tensors = {key: tensor for part in parts.values() for key, tensor in part.tensors.items()}
    return Weights(first, found, tuple(parts), tensors, parts[first].metadata)


def ftw_weights(root: Path, name: str, strict: bool) -> Weights:
    """Read and check an FTW index, whatever its name."""
    index = ftw.read_ftw(root, name, strict)
    shards = [ftw.shard_path(name, shard) for shard in ftw.in_stream_order(index["shards"])]
    metadata = {key: value for key, value in index.items() if key not in ftw.HEADER and key not in ftw.TOP_FIELDS}
    return Weights(name, "ftw", (name, *shards), ftw.ftw_tensors(index, name), metadata)


def _read_other(root: Path, name: str, stream: BinaryIO, size: int, head: bytes) -> Weights:
    """Read a file that is neither safetensors nor GGUF, and which begins with ``head``."""
    if head.startswith((ZIP, archives.ZIP_END)):
        return _read_zip(archives.Zip(stream, size, name), name)
    if pytorch.is_legacy(head):
        return pytorch.parse_legacy(stream, size, name)
    stream.seek(0)
    if posixpath.basename(name) == names.DCP_METADATA:
        return Weights(name, OTHER, (name, *other_formats.check_dcp(root, name, stream, size)))
    if name.endswith(".onnx") and any(head) and not is_text(head) and head[4:8] != b"ORTM":
        return Weights(name, OTHER, (name, *check_onnx(root, name, stream, size)))
    if head.startswith(arrays.MAGIC):
        return _read_array(name, stream, size)
    if not _check_known_format(name, stream, size, head):
        _refuse_accident(name, stream, size, head)
    return Weights(name, OTHER, (name,))


def _weights(name: str, format_name: str, tensors: dict[str, TensorInfo] | None) -> Weights:
    return Weights(name, format_name if tensors else OTHER, (name,), tensors or {})


def _read_zip(archive: archives.Zip, name: str) -> Weights:
    if archive.is_readable and pytorch.is_pytorch_zip(archive):
        return pytorch.parse_zip(archive, name)
    if archive.is_readable and name.endswith(".npz"):
        return _weights(name, "npz", arrays.parse_npz(archive, name))
    return Weights(name, OTHER, (name,))


def _read_array(name: str, stream: BinaryIO, size: int) -> Weights:
    if name.endswith(".npz"):
        raise MalformedCheckpoint(f"{name} is one .npy array, and not a zip archive of them")
    start = stream.read(arrays.HEADER_LIMIT)
    array = arrays.parse_npy(lambda count: start[:count], size, name)
    return _weights(name, "npy", {posixpath.basename(name).removesuffix(".npy"): array} if array else None)


def _check_known_format(name: str, stream: BinaryIO, size: int, head: bytes) -> bool:
    """Look for the cut in a format whose tensors are not listed. Returns False if the format is not known."""
    has_header = bool(_HAS_HEADER.search(name))
    if archives.is_tar(head):
        archives.check_tar(stream, size, name)
    elif has_header and head.startswith(archives.GZIP):
        archives.check_gzip(stream, size, name)
        return not name.endswith(".bin")  # torch.load unpacks nothing
    elif head[4:8] == b"TFL3":
        other_formats.require_size(name, size, other_formats.tflite_size(stream, size))
    elif name.endswith(".msgpack") and not is_text(head) and any(head):
        other_formats.require_size(name, size, other_formats.msgpack_size(stream, size))
    elif (has_header or name.endswith(".pkl")) and _PICKLE_START.match(head):
        other_formats.check_pickle(stream, size, name)
    elif head.startswith(other_formats.HDF5) or name.endswith((".h5", ".hdf5", ".keras")):
        needed = other_formats.hdf5_size(stream, size)
        other_formats.require_size(name, size, needed or 0)
        return needed is not None
    else:
        return head[4:8] == b"ORTM"
    return True


def _refuse_accident(name: str, stream: BinaryIO, size: int, head: bytes) -> None:
    """Refuse a file of no known format, if its name shows that it should have been something else."""
    has_header = bool(_HAS_HEADER.search(name))
    if has_header:
        refuse_zeros(name, head)
        if any(magic.startswith(head) for magic in (ZIP, other_formats.HDF5, arrays.MAGIC)):
            raise MalformedCheckpoint(f"{name} has only {size} bytes; {CUT_SHORT}")
    stream.seek(0)
    is_bare = name.endswith(".bin") and size <= _LONGEST_MESSAGE
    if (has_header and is_text(head)) or (is_bare and is_text(stream.read(size))):
        if other_formats.is_whole_pickle(stream, size):  # the first protocol of pickle is text
            return
        raise text_in_place_of(name)
    if _KNOWN_FORMAT.search(name):
        raise MalformedCheckpoint(f"{name} is not in the format that its name stands for, or {CUT_SHORT}")
