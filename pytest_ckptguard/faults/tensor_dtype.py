"""The group ``tensor-dtype``: integers where floats belong."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pytest_ckptguard.faults.case import Case, Fault
from pytest_ckptguard.faults.private_copy import PrivateCopy
from pytest_ckptguard.faults.tensor_case import replacing, tensor_case
from pytest_ckptguard.formats.base import Config

GROUP = "tensor-dtype"
INTEGER = Fault("integer", "a float tensor is stored as integers of the same width", None)
FAULTS = (INTEGER,)


def cases(copy: PrivateCopy, exhaustive: bool) -> Iterator[Case]:
    stored = copy.layout.format
    if _is_quantised(copy.anatomy.config):
        return
    for name in copy.anatomy.targets(exhaustive, lambda name: stored.tensors[name].is_float):
        valid = stored.tensors[name]
        tensor = replace(valid, dtype=np.dtype(f"int{8 * valid.dtype.itemsize}"))
        if stored.can_store(name, tensor):
            detail = f"has the dtype {tensor.dtype}, not {valid.dtype}"
            values = tensor.dtype.name, f"I{8 * valid.dtype.itemsize}"
            yield tensor_case(copy, GROUP, INTEGER.name, name, detail, replacing(copy, name, tensor), *values)


def _is_quantised(config: Config) -> bool:
    return any(
        (key in ("quantization_config", "quantization") and value) or (isinstance(value, dict) and _is_quantised(value))
        for key, value in config.items()
    )
