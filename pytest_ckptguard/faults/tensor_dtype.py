"""The group ``tensor-dtype``: integers where floats belong."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pytest_ckptguard.faults.case import Case, Fault
from pytest_ckptguard.faults.tensor_case import replacing, tensor_case
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.workspace import CaseWorkspace

GROUP = "tensor-dtype"
INTEGER = Fault("integer", "a float tensor is stored as integers of the same width", None)
FAULTS = (INTEGER,)


def cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    stored = workspace.layout.format
    if _is_quantised(workspace.structure.config):
        return
    for name in workspace.structure.targets(exhaustive, lambda name: stored.tensors[name].is_float):
        valid = stored.tensors[name]
        tensor = replace(valid, dtype=np.dtype(f"int{8 * valid.dtype.itemsize}"))
        if stored.can_store(name, tensor):
            detail = f"has the dtype {tensor.dtype}, not {valid.dtype}"
            values = tensor.dtype.name, f"I{8 * valid.dtype.itemsize}"
            yield tensor_case(workspace, GROUP, INTEGER.name, name, detail, replacing(workspace, name, tensor), *values)


def _is_quantised(config: Config) -> bool:
    return any(
        (key in ("quantization_config", "quantization") and value) or (isinstance(value, dict) and _is_quantised(value))
        for key, value in config.items()
    )
