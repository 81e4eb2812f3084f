"""The group ``tensor-values``: a value that is not finite."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pytest_ckptguard.faults.case import Case, Fault
from pytest_ckptguard.faults.tensor_case import replacing, tensor_case
from pytest_ckptguard.formats.content import Piece, first_bytes
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.workspace import CaseWorkspace

GROUP = "tensor-values"
FAULTS = (
    Fault("nan", "the last value is NaN", float("nan")),
    Fault("infinity", "the last value is infinite, where the dtype allows that", float("inf")),
)


def cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    tensors = workspace.layout.format.tensors
    for name in workspace.structure.targets(exhaustive, lambda name: tensors[name].is_float and tensors[name].size > 0):
        for fault in FAULTS:
            with np.errstate(all="ignore"):
                value = np.array(fault.how, np.float32).astype(tensors[name].dtype)
            if str(float(value)) == str(fault.how):
                changes = replacing(workspace, name, _ending_with(tensors[name], value.tobytes()))
                detail = f"has {fault.how} as its last value"
                yield tensor_case(
                    workspace, GROUP, fault.name, name, detail, changes, str(fault.how), fault.name, "NaN"
                )


def _ending_with(tensor: Tensor, last: bytes) -> Tensor:
    def content() -> Iterator[Piece]:
        yield from first_bytes(tensor.content(), tensor.nbytes - len(last))
        yield last

    return replace(tensor, content=content)
