"""The group ``tensor-missing``: something that the model needs is not stored."""

from collections.abc import Iterator

from pytest_ckptguard.faults.case import Case, Fault
from pytest_ckptguard.faults.tensor_case import removing, tensor_case
from pytest_ckptguard.model.config_ties import layers_by_stack
from pytest_ckptguard.model.tensor_names import spoken_names
from pytest_ckptguard.workspace import CaseWorkspace

GROUP = "tensor-missing"
TENSOR = Fault("tensor", "one tensor is gone", None)
LAYER = Fault("layer", "a whole layer is gone: the last if the config counts them, else the one before it", None)
FAULTS = (TENSOR, LAYER)


def cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    for name in workspace.structure.targets(exhaustive, lambda name: workspace.structure.needs_any([name])):
        yield tensor_case(workspace, GROUP, TENSOR.name, name, "is missing", removing(workspace, name))
    yield from _layer_cases(workspace, exhaustive)


def _layer_cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    structure = workspace.structure
    counted = {stack for setting in structure.settings for stack in setting.stacks}
    for stack, layers in layers_by_stack({name: structure.places[name] for name in structure.weights}).items():
        # Where nothing counts the layers, a model without its last is only a smaller model.
        needed = sorted(layers) if stack in counted else sorted(layers)[:-1]
        for layer in needed if exhaustive else needed[-1:]:
            gone = [
                name for name, place in structure.places.items() if (place.stack, *place.numbers[:1]) == (stack, layer)
            ]
            if not structure.needs_any(gone):
                continue
            target = f"{stack}{layer}"
            names = (target, "layer", *dict.fromkeys(form for name in gone for form in spoken_names(name)))
            description = f"every tensor of the layer {target} is missing"
            write = workspace.writer(removing(workspace, *gone))
            yield Case(GROUP, LAYER.name, target, description, write, names, role=f"{stack}*")
