"""Writes a file as ``torch.save`` would. It does without torch, which a loader of safetensors may not have."""

import math
import pickle
import pickletools
from collections.abc import Iterator, Mapping, Sequence

from pytest_ckptguard.formats.archive import Member, zipped
from pytest_ckptguard.formats.tensor import Tensor

STORAGES = {
    **{"float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16", "bool": "Bool"},
    **{"int64": "Long", "int32": "Int", "int16": "Short", "int8": "Char", "uint8": "Byte"},
}
_PROTOCOL = pickle.PROTO + b"\2"


def torch_archive(value: object) -> Iterator[bytes]:
    """A file that holds plain values."""
    return _zipped(_plain(value), ())


def torch_state_dict(tensors: Mapping[str, Tensor]) -> Iterator[bytes]:
    """A file that holds these tensors, whose types are among ``STORAGES``."""
    items = (_plain(name) + _tensor(tensor, str(key)) for key, (name, tensor) in enumerate(tensors.items()))
    return _zipped(pickle.EMPTY_DICT + pickle.MARK + b"".join(items) + pickle.SETITEMS, list(tensors.values()))


def _zipped(opcodes: bytes, tensors: Sequence[Tensor]) -> Iterator[bytes]:
    texts = {"data.pkl": _PROTOCOL + opcodes + pickle.STOP, "version": b"3\n"}
    members = [Member(f"archive/{name}", 0, bytes).holding(text) for name, text in texts.items()]
    storages = [Member(f"archive/data/{key}", tensor.nbytes, tensor.content) for key, tensor in enumerate(tensors)]
    return zipped([*members, *storages])


def _tensor(tensor: Tensor, key: str) -> bytes:
    kind = _global("torch", f"{STORAGES[tensor.type_name]}Storage")
    storage = _tuple(_plain("storage"), kind, _plain(key), _plain("cpu"), _plain(tensor.size)) + pickle.BINPERSID
    strides = tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
    hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(storage, *map(_plain, (0, tuple(tensor.shape), strides, False)), hooks)
    return _global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _plain(value: object) -> bytes:
    return pickletools.optimize(pickle.dumps(value, 2))[len(_PROTOCOL) : -len(pickle.STOP)]


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE
