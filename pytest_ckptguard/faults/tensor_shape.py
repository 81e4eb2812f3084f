"""The group ``tensor-shape``: one tensor has a shape that the model cannot use."""

from collections.abc import Callable, Iterator

from pytest_ckptguard.faults.case import Case, Fault
from pytest_ckptguard.faults.tensor_case import replacing, tensor_case
from pytest_ckptguard.formats.tensor import Shape
from pytest_ckptguard.workspace import CaseWorkspace

GROUP = "tensor-shape"
# Gets the shape and the smallest step along its last axis, which is a block in a quantised tensor.
Reshape = Callable[[Shape, int], Shape]


def _stepped(axis: int, direction: int) -> Reshape:
    def reshape(shape: Shape, block: int) -> Shape:
        sizes = list(shape)
        if sizes:
            sizes[axis] += direction * (block if axis == -1 or len(sizes) == 1 else 1)
        return tuple(sizes) if all(size > 0 for size in sizes) else shape

    return reshape


def _without_a_rank(shape: Shape, _: int) -> Shape:
    # Without a leading axis of 1, a tensor acts as before, and in GGUF it is the same tensor.
    if not shape or set(shape[:-1]) == {1} or shape == (1,):
        return shape
    return (*shape[:-2], shape[-2] * shape[-1]) if len(shape) > 1 else ()


def _broadcasting(shape: Shape, _: int) -> Shape:
    axis = next((axis for axis, size in enumerate(shape) if size > 1), None)
    return shape if axis is None else (*shape[:axis], 1, *shape[axis + 1 :])


FAULTS: tuple[Fault[Reshape], ...] = (
    Fault("grow-first", "the first axis is one longer", _stepped(0, 1)),
    Fault("shrink-first", "the first axis is one shorter", _stepped(0, -1)),
    Fault("grow-last", "the last axis is one longer, or one block if it is quantised", _stepped(-1, 1)),
    Fault("shrink-last", "the last axis is one shorter, or one block if it is quantised", _stepped(-1, -1)),
    Fault("transpose", "the last two axes are swapped", lambda shape, _: (*shape[:-2], *shape[-2:][::-1])),
    # torch takes (1,) for a scalar, as its old checkpoints have it.
    Fault("add-rank", "there is one more axis", lambda shape, _: (*shape, 1) if shape else (2,)),
    Fault("drop-rank", "the last two axes are merged, or a vector is a scalar", _without_a_rank),
    Fault("broadcast", "an axis has size 1, so that it would broadcast", _broadcasting),
    Fault("zero-size", "the first axis has size 0", lambda shape, _: (0, *shape[1:]) if shape else shape),
)


def cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    stored = workspace.layout.format
    for name in workspace.structure.targets(exhaustive):
        valid = stored.tensors[name]
        block = valid.packing.elements if valid.packing else 1
        has_free_rows = workspace.structure.has_free_rows(name)
        seen = {valid.shape}
        for fault in FAULTS:
            shape = fault.how(valid.shape, block)
            if shape in seen or (shape[-1] if shape else 1) % block:
                continue
            seen.add(shape)
            if has_free_rows and shape[1:] == valid.shape[1:] and all(shape):
                continue
            tensor = valid.resized(shape)
            if stored.can_store(name, tensor):
                detail = f"has the shape {shape}, not {valid.shape}"
                values = (str(shape), str(list(shape)), *(str(size) for size in shape if size not in valid.shape))
                yield tensor_case(
                    workspace, GROUP, fault.name, name, detail, replacing(workspace, name, tensor), *values
                )
