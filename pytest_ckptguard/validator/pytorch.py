"""The parser of what ``torch.save`` writes: a pickle of tensors, and one storage of bytes for each."""

import io
import math
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from .archives import Zip
from .errors import MalformedCheckpoint, shortened, shown
from .files import CUT_SHORT, HEADER_LIMIT, BoundedStream, PastEnd, PastLimit
from .ftw import DTYPE_SIZES
from .info import OTHER, TensorInfo, Weights
from .pickles import BadPickle, Built, Global, Persistent, Pickle, read_pickle

PICKLE = "data.pkl"
IS_LIST = "is_list"  # in the metadata of a file that holds a list, and no dict of names
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_NEWEST_VERSION = 99  # torch reads versions up to 10; this leaves room for those to come
_RANK_LIMIT = 64
_STORAGE_DTYPES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128"},
}
_PLAIN_TENSORS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_STORAGE_RECORD = re.compile(r"[^/]+/data/[0-9]+")


class _Storage(NamedTuple):
    key: str
    dtype: str | None  # None for a type that is not known, such as a quantised one
    length: int

    @property
    def nbytes(self) -> int | None:
        return self.length * DTYPE_SIZES[self.dtype] if self.dtype else None


class _Unlisted(Exception):
    """The file holds a tensor that cannot be described by a dtype and a shape."""


def is_pytorch_zip(archive: Zip) -> bool:
    """Whether it has the pickle or a storage, in the one folder at its top."""
    return any(name.partition("/")[2] == PICKLE or _STORAGE_RECORD.fullmatch(name) for name in archive.members)


def is_legacy(head: bytes) -> bool:
    """Whether a file begins as torch's did before version 1.6, in any protocol of pickle."""
    return _LEGACY_MAGIC.to_bytes(10, "little") in head[:32] or str(_LEGACY_MAGIC).encode() in head[:32]


def parse_zip(archive: Zip, name: str) -> Weights:
    """Check a zip file of ``torch.save``. Its format is "other" if its tensors cannot all be listed."""
    top = next(iter(archive.members)).partition("/")[0]
    if f"{top}/{PICKLE}" not in archive.members:
        raise MalformedCheckpoint(f"{name} has no {PICKLE} in its first folder, so nothing describes its storages")
    _check_records(archive, top, name)
    if archive.members[f"{top}/{PICKLE}"].file_size > HEADER_LIMIT:
        return Weights(name, OTHER, (name,))
    data = archive.read(f"{top}/{PICKLE}", HEADER_LIMIT)
    try:
        saved = _read(BoundedStream(io.BytesIO(data), len(data)), f"{name}: {PICKLE}")
    except PastEnd:
        raise MalformedCheckpoint(f"{name}: {PICKLE} is a pickle that lacks its end") from None
    except PastLimit:
        return Weights(name, OTHER, (name,))
    offsets = {}
    for storage in _storages(saved):
        record = f"{top}/data/{storage.key}"
        if record not in archive.members:
            raise MalformedCheckpoint(
                f"{name}: {PICKLE} names the storage data/{shortened(storage.key)}, which is absent"
            )
        found = archive.members[record].file_size
        if storage.nbytes not in (None, found):
            raise MalformedCheckpoint(
                f"{name}: the storage data/{shortened(storage.key)} has {found} bytes, "
                f"but {PICKLE} gives it {storage.length} elements of {storage.dtype}, which take {storage.nbytes}"
            )
        if storage.key not in offsets:
            offsets[storage.key] = archive.offset(record)
    return _listed(saved, offsets, name)


def parse_legacy(stream: BinaryIO, size: int, name: str) -> Weights:
    """As ``parse_zip``, for the older format: five pickles, and then each storage after its count of elements."""
    stream.seek(0)
    bounded = BoundedStream(stream, size)
    try:
        *_, saved, order = [_read(bounded, name) for _ in range(5)]
    except PastEnd:
        raise MalformedCheckpoint(f"{name} ends inside the pickle that describes its tensors; {CUT_SHORT}") from None
    except PastLimit:
        return Weights(name, OTHER, (name,))
    storages = {storage.key: storage for storage in _storages(saved)}
    offsets, end = {}, stream.tell()
    for key in order.root.items.values() if isinstance(order.root, Built) else ():
        nbytes = storages[key].nbytes if isinstance(key, str) and key in storages else None
        if nbytes is None:
            return Weights(name, OTHER, (name,))
        offsets[key] = end + 8
        end += 8 + nbytes
    if end > size:
        raise MalformedCheckpoint(f"{name}: the last storage ends at byte {end}, but the file has {size}; {CUT_SHORT}")
    return _listed(saved, offsets, name)


def _read(stream: BoundedStream, place: str) -> Pickle:
    try:
        return read_pickle(stream)
    except BadPickle as error:
        raise MalformedCheckpoint(f"{place} is a damaged pickle: {shortened(str(error))}") from None


def _check_records(archive: Zip, top: str, name: str) -> None:
    """Refuse what torch's reader refuses before it opens the pickle."""

    def text(*records: str) -> str | None:
        found = [f"{top}/{record}" for record in records if f"{top}/{record}" in archive.members]
        return archive.read(found[0], 64).decode(errors="replace").strip() if found else None

    version, order = text(".data/version", "version"), text("byteorder")
    if version is None:
        raise MalformedCheckpoint(f"{name} has no record of its version, without which torch does not open it")
    if not (version.isdecimal() and 1 <= int(version) <= _NEWEST_VERSION):
        raise MalformedCheckpoint(f"{name}: the version is {shown(version)}, which is no version of torch's format")
    if order not in (None, "little", "big"):
        raise MalformedCheckpoint(f"{name}: the byteorder is {shown(order)}, not little or big")


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _storage(reference: Any) -> _Storage | None:
    match reference:
        case Persistent(key=("storage", Global(name=kind), str(key), _, count, *_)) if _is_count(count):
            return _Storage(key, _STORAGE_DTYPES.get(kind.removesuffix("Storage")), count)
    return None


def _storages(saved: Pickle) -> Iterator[_Storage]:
    return filter(None, map(_storage, saved.references))


def _listed(saved: Pickle, offsets: dict[str, int], file: str) -> Weights:
    """The tensors by their dotted paths. None is listed if one lies elsewhere, as in a module that was pickled."""
    if saved.is_list and "pytorch_model" in file.rpartition("/")[2]:
        raise MalformedCheckpoint(f"{file} holds a list, and loaders need a dict that maps names to tensors")
    tensors, used = {}, set()
    try:
        for name, call in _leaves(saved.root):
            key, tensors[name] = _tensor(call, offsets, file, name)
            used.add(key)
    except _Unlisted:
        tensors = {}
    if not tensors or not used.issuperset(offsets):
        return Weights(file, OTHER, (file,))
    return Weights(file, "pytorch", (file,), tensors, {IS_LIST: True} if saved.is_list else {})


def _leaves(root: Any) -> Iterator[tuple[str, Built]]:
    """Each call that makes a tensor, in dicts, lists and tuples of any depth."""
    pending, seen, letters = [("", root)], set(), 0
    while pending:
        path, value = pending.pop()
        if isinstance(value, Built) and isinstance(value.maker, Global) and value.maker.name.startswith("_rebuild"):
            yield path, value
        elif (isinstance(value, Built) or type(value) is tuple) and id(value) not in seen:
            seen.add(id(value))  # a container may hold itself
            items = value.items.items() if isinstance(value, Built) else list(enumerate(value))
            for key, item in reversed(items):
                if isinstance(item, Built | tuple):
                    pending.append((f"{path}.{key}" if path else str(key), item))
                    letters += len(pending[-1][0])
                    if letters > HEADER_LIMIT:
                        raise _Unlisted


def _plain_arguments(call: Any) -> tuple[Any, ...]:
    """The arguments that describe the tensor, inside any parameter or subclass that wraps it."""
    maker, arguments = call.maker, call.arguments
    for _ in range(4):
        name = maker.name if isinstance(maker, Global) and maker.module.startswith("torch") else ""
        if type(arguments) is not tuple or not arguments:
            break
        if name in _PLAIN_TENSORS and len(arguments) >= (7 if name.endswith("v3") else 4):
            return (*arguments[:4], arguments[6] if name.endswith("v3") else None)
        if name.startswith("_rebuild_parameter") and isinstance(arguments[0], Built):
            maker, arguments = arguments[0].maker, arguments[0].arguments
        elif name.startswith("_rebuild_from_type") and len(arguments) == 4:
            maker, arguments = arguments[0], arguments[2]
    raise _Unlisted


def _tensor(call: Built, offsets: dict[str, int], file: str, name: str) -> tuple[str, TensorInfo]:
    """The key of the tensor's storage, and the tensor."""
    reference, start, shape, strides, own_dtype = _plain_arguments(call)
    storage = _storage(reference)
    if storage is None or storage.nbytes is None or storage.key not in offsets:
        raise _Unlisted
    dtype = own_dtype.name if isinstance(own_dtype, Global) else storage.dtype
    are_tuples = type(shape) is tuple and type(strides) is tuple and len(shape) == len(strides) <= _RANK_LIMIT
    if (
        dtype is None
        or dtype not in DTYPE_SIZES
        or not are_tuples
        or not all(map(_is_count, (start, *shape, *strides)))
    ):
        raise _Unlisted
    width, count = DTYPE_SIZES[dtype], math.prod(shape)
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if count and (last + 1) * width > storage.nbytes:
        raise MalformedCheckpoint(
            f"{file}: {shortened(name)} of shape {shown(shape)} reaches byte {(last + 1) * width} of its storage, "
            f"which has {storage.nbytes}; it may have been saved after a sharded training had freed it"
        )
    return storage.key, TensorInfo(file, dtype, shape, offsets[storage.key] + start * width, count * width)
