"""GGUF's tensor types. The table of quantised ones grows, so it comes from the gguf package."""

from collections.abc import Callable

import numpy as np

from pytest_ckptguard.formats.base import import_extra
from pytest_ckptguard.formats.content import Content
from pytest_ckptguard.formats.tensor import Packing, Shape, Tensor, dtype_named

MAX_RANK = 4
MAX_NAME = 64
_PLAIN = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64", 30: "bfloat16"}


def typed(code: int, shape: Shape, content: Callable[[], Content]) -> Tensor | None:
    if code in _PLAIN:
        return Tensor(dtype_named(_PLAIN[code]), shape, content)
    packing = _packings().get(code)
    return Tensor(np.dtype(np.uint8), shape, content, packing) if packing else None


def code_of(tensor: Tensor) -> int | None:
    names = {code: kind.name for code, kind in _packings().items()} if tensor.packing else _PLAIN
    return next((code for code, name in names.items() if name == tensor.type_name), None)


def has_whole_blocks(tensor: Tensor) -> bool:
    return tensor.packing is None or (bool(tensor.shape) and tensor.shape[-1] % tensor.packing.elements == 0)


def _packings() -> dict[int, Packing]:
    gguf = import_extra("gguf", "gguf", "a GGUF file with quantised tensors")
    return {kind.value: Packing(kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
