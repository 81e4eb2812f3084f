"""A PyTorch state dict in a snapshot. torch reads and writes it, and touches none of its values."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_ckptguard.checkpoints.snapshots.sparse import require_sparse_files
from pytest_ckptguard.checkpoints.snapshots.tensor_table import TensorSpec, to_table
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import import_extra

SUFFIXES = (".bin", ".pt", ".pth")
_PURPOSE = "a snapshot of a PyTorch file"


def record_pytorch(root: Path, name: str) -> dict[str, Any]:
    """The snapshot's entry for one file, which must map names to tensors."""
    torch = import_extra("torch", "torch", _PURPOSE)
    try:
        state = torch.load(root / name, "cpu", weights_only=True, mmap=zipfile.is_zipfile(root / name))
    except Exception as error:  # torch raises half a dozen classes for a file that it cannot read
        reason = str(error).partition("\n")[0]
        raise CheckpointError(f"{name} cannot be read as a PyTorch state dict: {reason}") from None
    is_plain = isinstance(state, Mapping) and all(
        isinstance(key, str) and torch.is_tensor(value) for key, value in state.items()
    )
    if not is_plain:
        raise CheckpointError(f"{name} holds more than names with tensors; use the checkpoint itself as a reference")
    specs = {
        key: TensorSpec(str(value.dtype).removeprefix("torch."), tuple(value.shape)) for key, value in state.items()
    }
    return {"tensors": to_table(specs)}


def write_pytorch(tensors: Mapping[str, TensorSpec], path: Path) -> None:
    """Write a state dict of zeros. Under ``skip_data``, torch seeks past each tensor's bytes."""
    torch = import_extra("torch", "torch", _PURPOSE)
    from torch._subclasses import FakeTensorMode  # the way that the documentation of skip_data shows

    path.parent.mkdir(parents=True, exist_ok=True)
    require_sparse_files(path.parent)
    with FakeTensorMode():
        state = {name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, (dtype, shape) in tensors.items()}
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(state, path)
