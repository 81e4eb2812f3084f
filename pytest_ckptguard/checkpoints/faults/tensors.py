"""The groups that damage one tensor or layer: its shape, its presence, its dtype or its values."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from pytest_ckptguard.checkpoints.faults.case import (
    Case,
    Change,
    Fault,
    MustRefuse,
    Section,
)
from pytest_ckptguard.checkpoints.faults.changes import skipped_for
from pytest_ckptguard.checkpoints.model.config_fields import EXPERTS
from pytest_ckptguard.checkpoints.model.config_sizes import layers_by_stack
from pytest_ckptguard.checkpoints.model.tensor_names import spoken_names
from pytest_ckptguard.checkpoints.parts.part import Kind
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace, Writer
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.content import first_bytes
from pytest_ckptguard.formats.tensor import Shape, Tensor

# Gets the shape and the smallest step along its last axis, which is a block in a quantised tensor.
Reshape = Callable[[Shape, int], Shape]
_EXPERT = re.compile(r".*\.experts\.\d+(?=\.)")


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


def _doubled(shape: Shape, _: int) -> Shape:
    return (2 * shape[0], *shape[1:]) if shape else shape


SHAPE_FAULTS = (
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
    # A check that a size is a multiple of the heads or of a block catches `grow-first` by luck.
    Fault("double-first", "the first axis is twice as long", _doubled),
)
_FITS_THE_GRAPH = "the model's graph does not fix the shape of this tensor, so no other is sure to be wrong"
_IN_THE_FIRST_LAYER = ("grow-first", "shrink-last")
TENSOR = Fault("tensor", "one tensor is gone")
LAYER = Fault("layer", "a whole layer is gone: the last if the config counts them, else the one before it")
EXPERT = Fault("expert", "every tensor of one expert is gone")
MISSING_FAULTS = (TENSOR, LAYER, EXPERT)
INTEGER = Fault("integer", "a float tensor is stored as integers of the same width")
VALUE_FAULTS = (
    Fault("nan", "the last value is NaN", float("nan")),
    Fault("infinity", "the last value is infinite, where the dtype allows that", float("inf")),
)


def shape_cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    """The cases of ``tensor-shape``: one tensor has a shape that the model cannot use."""
    lasts = {names[-1] for names in workspace.structure.roles().values()}
    for name in workspace.structure.targets(exhaustive):
        cases = list(_wrong_shapes(workspace, name))
        if not cases and workspace.layout.format.holds_graph:
            unsure = Change(workspace.write, name, name, role=workspace.structure.places[name].role)
            yield skipped_for(_FITS_THE_GRAPH, unsure).as_case("tensor-shape", SHAPE_FAULTS[0])
        elif exhaustive or name in lasts:
            yield from cases
        else:
            # The last of the role shows which shapes a check misses. This one only shows whether it is checked at all.
            yield from [case for case in cases if case.fault in _IN_THE_FIRST_LAYER] or cases[:1]


def _wrong_shapes(workspace: CaseWorkspace, name: str) -> Iterator[Case]:
    stored = workspace.layout.format
    valid = stored.tensors[name]
    block = valid.packing.elements if valid.packing else 1
    has_free_rows = workspace.structure.has_free_rows(name)
    seen = {valid.shape}
    for fault in SHAPE_FAULTS:
        shape = fault.how(valid.shape, block)
        if shape in seen or (shape[-1] if shape else 1) % block:
            continue
        seen.add(shape)
        if has_free_rows and shape[1:] == valid.shape[1:] and all(shape):
            continue
        tensor = valid.resized(shape)
        is_free = workspace.structure.has_free_shape(name) and tensor.size == valid.size
        if stored.can_store(name, tensor) and not (is_free or stored.graph_allows(name, tensor)):
            detail = f"has the shape {shape}, not {valid.shape}"
            values = (str(shape), str(list(shape)), *(str(size) for size in shape if size not in valid.shape))
            yield _case(workspace, "tensor-shape", fault, name, tensor, detail, *values)


def missing_cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    """The cases of ``tensor-missing``: a tensor or a layer that the model needs is not stored."""
    structure = workspace.structure
    for name in structure.targets(exhaustive, lambda name: structure.needs_any([name])):
        yield _case(workspace, "tensor-missing", TENSOR, name, None, "is missing")
    counted = {stack for setting in structure.settings for stack in setting.stacks}
    for stack, layers in layers_by_stack({name: structure.places[name] for name in structure.weights}).items():
        # Where nothing counts the layers, a model without its last is only a smaller model.
        needed = sorted(layers) if stack in counted else sorted(layers)[:-1]
        for layer in needed if exhaustive else needed[-1:]:
            gone = [name for name, at in structure.places.items() if at.stack == stack and at.numbers[0] == layer]
            if structure.needs_any(gone):
                target = f"{stack}{layer}"
                names = (target, "layer", *dict.fromkeys(form for name in gone for form in spoken_names(name)))
                description = f"every tensor of the layer {target} is missing"
                write = replacing(workspace, dict.fromkeys(gone))
                yield Case(
                    "tensor-missing", LAYER.name, target, description, write, MustRefuse(names), role=f"{stack}*"
                )
    yield from _expert_cases(workspace)


def _expert_cases(workspace: CaseWorkspace) -> Iterator[Case]:
    structure = workspace.structure
    # Where nothing counts the experts, a model with fewer is only a smaller model.
    if not any(setting.field is EXPERTS and setting.is_confirmed for setting in structure.settings):
        return
    numbered = {
        found[0]: structure.places[name].numbers for name in structure.weights if (found := _EXPERT.match(name))
    }
    if numbered:
        target = max(numbered, key=numbered.__getitem__)
        gone = [name for name in structure.tensors if name.startswith(f"{target}.")]
        names = (target, "expert", *dict.fromkeys(form for name in gone for form in spoken_names(name)))
        write = replacing(workspace, dict.fromkeys(gone))
        description = f"every tensor of the expert {target} is missing"
        yield Case("tensor-missing", EXPERT.name, target, description, write, MustRefuse(names))


def dtype_cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    """The cases of ``tensor-dtype``: integers stand where floats belong."""
    stored = workspace.layout.format
    if is_quantised(workspace.structure.config):
        return
    for name in workspace.structure.targets(exhaustive, lambda name: _has_integer_twin(stored.tensors[name])):
        valid = stored.tensors[name]
        bits = 8 * valid.dtype.itemsize
        tensor = replace(valid, dtype=np.dtype(f"int{bits}"))
        if stored.can_store(name, tensor) and not stored.graph_allows(name, tensor):
            detail = f"has the dtype {tensor.dtype}, not {valid.dtype}"
            yield _case(workspace, "tensor-dtype", INTEGER, name, tensor, detail, f"int{bits}", f"I{bits}")


def value_cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    """The cases of ``tensor-values``: a value is not finite."""
    tensors = workspace.layout.format.tensors
    for name in workspace.structure.targets(exhaustive, lambda name: tensors[name].is_float and tensors[name].size > 0):
        for fault in VALUE_FAULTS:
            with np.errstate(all="ignore"):
                value = np.array(fault.how, np.float32).astype(tensors[name].dtype)
            shown = str(fault.how)
            if str(float(value)) == shown:
                tensor = _ending_with(tensors[name], value.tobytes())
                detail = f"has {shown} as its last value"
                yield _case(workspace, "tensor-values", fault, name, tensor, detail, shown, fault.name, "NaN")


def replacing(workspace: CaseWorkspace, replacements: Mapping[str, Tensor | None]) -> Writer:
    """Write the checkpoint with these tensors in place of its own. None leaves a tensor out."""

    def tensors() -> dict[str, Tensor]:
        merged = {**workspace.layout.format.tensors, **replacements}
        return {name: tensor for name, tensor in merged.items() if tensor is not None}

    return workspace.writer(lambda: workspace.layout.with_tensors(tensors()))


def renaming(workspace: CaseWorkspace, new_names: Mapping[str, str]) -> Writer:
    """Write the checkpoint with these tensors under their new names."""
    tensors = workspace.layout.format.tensors
    return workspace.writer(lambda: workspace.layout.with_tensors({new_names.get(n, n): tensors[n] for n in tensors}))


def _case(
    workspace: CaseWorkspace, group: str, fault: Fault, name: str, tensor: Tensor | None, detail: str, *values: str
) -> Case:
    write = replacing(workspace, {name: tensor})
    role = workspace.structure.places[name].role
    refusal = MustRefuse(spoken_names(name), values)
    return Case(group, fault.name, name, f"{name} {detail}", write, refusal, role, tensor=name)


def is_quantised(config: Config) -> bool:
    """Whether the config, or a part of it, says how the weights are quantised."""
    if config.get("quantization_config") or config.get("quantization"):
        return True
    return any(is_quantised(value) for value in config.values() if isinstance(value, dict))


def _has_integer_twin(tensor: Tensor) -> bool:
    return tensor.is_float and tensor.dtype.itemsize <= 8  # numpy's longdouble is wider than any integer


def _ending_with(tensor: Tensor, last: bytes) -> Tensor:
    return replace(tensor, content=lambda: [*first_bytes(tensor.content(), tensor.nbytes - len(last)), last])


SECTIONS = (
    Section("tensor-shape", Kind.TENSORS, SHAPE_FAULTS, shape_cases),
    Section("tensor-missing", Kind.TENSORS, MISSING_FAULTS, missing_cases),
    Section("tensor-dtype", Kind.TENSORS, [INTEGER], dtype_cases),
    Section("tensor-values", Kind.TENSORS, VALUE_FAULTS, value_cases),
)
