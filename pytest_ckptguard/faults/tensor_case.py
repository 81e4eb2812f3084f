"""What the groups that damage one tensor have in common."""

from collections.abc import Callable

from pytest_ckptguard.faults.case import Case
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.model.tensor_names import spoken_names
from pytest_ckptguard.workspace import CaseWorkspace


def tensor_case(
    workspace: CaseWorkspace,
    group: str,
    fault: str,
    name: str,
    detail: str,
    changes: Callable[[], Changes],
    *values: str,
) -> Case:
    role = workspace.structure.places[name].role
    return Case(
        group, fault, name, f"{name} {detail}", workspace.writer(changes), spoken_names(name), values, name, role
    )


def replacing(workspace: CaseWorkspace, name: str, tensor: Tensor) -> Callable[[], Changes]:
    return lambda: workspace.layout.with_tensors({**workspace.layout.format.tensors, name: tensor})


def removing(workspace: CaseWorkspace, *names: str) -> Callable[[], Changes]:
    gone = set(names)
    return lambda: workspace.layout.with_tensors(
        {n: t for n, t in workspace.layout.format.tensors.items() if n not in gone}
    )
