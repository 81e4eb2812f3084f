"""What the groups that damage one tensor have in common."""

from collections.abc import Callable

from pytest_ckptguard.faults.case import Case
from pytest_ckptguard.faults.private_copy import PrivateCopy
from pytest_ckptguard.faults.tensor_names import spoken_names
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.tensor import Tensor


def tensor_case(
    copy: PrivateCopy, group: str, fault: str, name: str, detail: str, changes: Callable[[], Changes], *values: str
) -> Case:
    role = copy.anatomy.places[name].role
    return Case(group, fault, name, f"{name} {detail}", copy.writer(changes), spoken_names(name), values, name, role)


def replacing(copy: PrivateCopy, name: str, tensor: Tensor) -> Callable[[], Changes]:
    return lambda: copy.layout.with_tensors({**copy.layout.format.tensors, name: tensor})


def removing(copy: PrivateCopy, *names: str) -> Callable[[], Changes]:
    gone = set(names)
    return lambda: copy.layout.with_tensors({n: t for n, t in copy.layout.format.tensors.items() if n not in gone})
