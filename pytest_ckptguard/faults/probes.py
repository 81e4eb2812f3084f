"""Checkpoints that show whether a loader's result depends on a tensor."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from pytest_ckptguard.faults.tensors import replacing
from pytest_ckptguard.formats.content import chunks
from pytest_ckptguard.formats.tensor import Array, Tensor
from pytest_ckptguard.workspace import CaseWorkspace, Writer


def changed(workspace: CaseWorkspace, names: Collection[str]) -> Writer:
    """Write a valid checkpoint in which these tensors, and those tied to them, have other finite values."""
    ties = workspace.structure.ties
    chosen = {ties.get(name, name) for name in names}
    tensors = workspace.layout.format.tensors
    return replacing(workspace, {name: _changed(tensors[name]) for name in tensors if ties.get(name, name) in chosen})


def removed(workspace: CaseWorkspace, name: str) -> Writer:
    """Write the checkpoint without this tensor."""
    return replacing(workspace, {name: None})


def _changed(tensor: Tensor) -> Tensor:
    def content() -> Iterator[bytes]:
        rest = b""
        for chunk in chunks(tensor.content()):
            data = rest + chunk
            values = np.frombuffer(data, tensor.dtype, len(data) // tensor.dtype.itemsize)
            rest = data[values.nbytes :]
            # In a quantised block, the lowest bit of a byte is never the top of a scale's exponent.
            yield (values ^ 1 if tensor.packing else _other_values(values)).tobytes()

    return replace(tensor, content=content)


def _other_values(values: Array) -> Array:
    """Far enough to survive a cast to a narrower type. What was positive, or an index in range, stays so."""
    if values.dtype == np.bool_:
        return ~values
    with np.errstate(all="ignore"):
        if values.dtype.kind in "iu":
            return np.where(values > 0, values - 1, values + 1).astype(values.dtype)
        wide = values.astype(np.float32) if values.dtype.itemsize < 4 else values
        finite = np.where(np.isfinite(wide), wide, 0)
        return np.where(np.abs(finite) > 1, finite / 2, finite + 1).astype(values.dtype)
