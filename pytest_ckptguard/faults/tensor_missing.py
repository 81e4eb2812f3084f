"""The group ``tensor-missing``: something that the model needs is not stored."""

from collections.abc import Iterator

from pytest_ckptguard.faults.case import Case, Fault
from pytest_ckptguard.faults.config_ties import layers_by_stack
from pytest_ckptguard.faults.private_copy import PrivateCopy
from pytest_ckptguard.faults.tensor_case import removing, tensor_case
from pytest_ckptguard.faults.tensor_names import spoken_names

GROUP = "tensor-missing"
TENSOR = Fault("tensor", "one tensor is gone", None)
LAYER = Fault("layer", "a whole layer is gone: the last if the config counts them, else the one before it", None)
FAULTS = (TENSOR, LAYER)


def cases(copy: PrivateCopy, exhaustive: bool) -> Iterator[Case]:
    for name in copy.anatomy.targets(exhaustive, lambda name: copy.anatomy.needs_any([name])):
        yield tensor_case(copy, GROUP, TENSOR.name, name, "is missing", removing(copy, name))
    yield from _layer_cases(copy, exhaustive)


def _layer_cases(copy: PrivateCopy, exhaustive: bool) -> Iterator[Case]:
    anatomy = copy.anatomy
    counted = {stack for setting in anatomy.settings for stack in setting.stacks}
    for stack, layers in layers_by_stack({name: anatomy.places[name] for name in anatomy.weights}).items():
        # Where nothing counts the layers, a model without its last is only a smaller model.
        needed = sorted(layers) if stack in counted else sorted(layers)[:-1]
        for layer in needed if exhaustive else needed[-1:]:
            gone = [
                name for name, place in anatomy.places.items() if (place.stack, *place.numbers[:1]) == (stack, layer)
            ]
            if not anatomy.needs_any(gone):
                continue
            target = f"{stack}{layer}"
            names = (target, "layer", *dict.fromkeys(form for name in gone for form in spoken_names(name)))
            description = f"every tensor of the layer {target} is missing"
            write = copy.writer(removing(copy, *gone))
            yield Case(GROUP, LAYER.name, target, description, write, names, role=f"{stack}*")
