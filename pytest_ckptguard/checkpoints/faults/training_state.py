"""The group ``training-state``: the state of a PyTorch optimizer does not fit its parameters.

``Optimizer.load_state_dict`` only counts the parameters. Any other misfit shows at the first step, or never.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pytest_ckptguard.checkpoints.faults.case import (
    Case,
    Fault,
    MustRefuse,
    Section,
)
from pytest_ckptguard.checkpoints.parts.part import Kind
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.json_text import without
from pytest_ckptguard.formats.pytorch.container import TorchSaved
from pytest_ckptguard.formats.pytorch.tree import is_optimizer
from pytest_ckptguard.formats.tensor import Shape

GROUP = "training-state"
WRONG_SHAPE = Fault("moment-shape", "a moment, such as `exp_avg`, is longer than its parameter")
BROADCAST = Fault("moment-broadcast", "a moment has one value, so that it would broadcast")
MISSING = Fault("moment-missing", "the state of a parameter lacks one of its moments")
SWAPPED = Fault("states-swapped", "two parameters of different shapes have each other's state")
UNLISTED = Fault("state-unlisted", "there is state for a parameter that no group lists")
FEWER = Fault("parameter-missing", "a group lists one parameter too few")
MORE = Fault("parameter-extra", "a group lists one parameter too many")
GROUP_MISSING = Fault("group-missing", "the last group of parameters is gone")
FAULTS = (WRONG_SHAPE, BROADCAST, MISSING, SWAPPED, UNLISTED, FEWER, MORE, GROUP_MISSING)

Moments = dict[Any, dict[str, Shape]]  # the shape of each moment, by parameter and then by name


def cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    """The cases of a workspace that shows one optimizer. A parameter may lack all state, so that is no fault."""
    stored = workspace.layout.format
    if not isinstance(stored, TorchSaved) or not is_optimizer(stored.node):
        return
    moments: Moments = {}
    for parameter, state in stored.node["state"].items():
        tensors = {name: stored.tensors.get(f"state.{parameter}.{name}") for name in _keys(state)}
        shapes = {name: tensor.shape for name, tensor in tensors.items() if tensor and tensor.size > 1}
        if shapes:
            moments[parameter] = shapes
    case = partial(_case, workspace, stored)
    yield from _moment_cases(case, stored, moments, exhaustive)
    yield from _parameter_cases(case, stored.node, moments)


def _moment_cases(case: Callable[..., Case], stored: TorchSaved, moments: Moments, exhaustive: bool) -> Iterator[Case]:
    states = stored.node["state"]
    every = [(parameter, name) for parameter, shapes in moments.items() for name in shapes]
    last_of_each_name = {name: (parameter, name) for parameter, name in every}
    for parameter, name in every if exhaustive else last_of_each_name.values():
        target, state, shape = f"state.{parameter}.{name}", states[parameter], moments[parameter][name]
        for fault, wrong in ((WRONG_SHAPE, (shape[0] + 1, *shape[1:])), (BROADCAST, (1,) * len(shape))):
            changed = {**states, parameter: {**state, name: state[name].new_ones(wrong)}}
            yield case(fault, target, f"has the shape {wrong}, not {shape}", state=changed)
        if len(state) > 1:
            yield case(MISSING, target, "is missing", state={**states, parameter: without(state, name)})


def _parameter_cases(case: Callable[..., Case], optimizer: dict[str, Any], moments: Moments) -> Iterator[Case]:
    states, groups = optimizer["state"], optimizer["param_groups"]
    first = next(iter(moments), None)
    other = next((parameter for parameter in moments if moments[parameter] != moments[first]), None)
    if other is not None:
        swapped = {**states, first: states[other], other: states[first]}
        yield case(SWAPPED, f"state.{first}", f"is swapped with state.{other}, which has other shapes", state=swapped)
    if not isinstance(groups, list) or not all("params" in _keys(group) and group["params"] for group in groups):
        return
    listed = [parameter for group in groups for parameter in group["params"]]
    if not listed:
        return
    new = max(listed) + 1 if all(type(parameter) is int for parameter in listed) else "ckptguard_unknown"
    if moments:
        yield case(UNLISTED, f"state.{new}", "belongs to no parameter", state={**states, new: states[first]})
    *earlier, last = groups
    target, parameters = f"param_groups.{len(earlier)}", list(last["params"])
    for fault, wrong in ((FEWER, parameters[:-1]), (MORE, [*parameters, new])):
        detail = f"lists {len(wrong)} parameters, not {len(parameters)}"
        yield case(fault, target, detail, param_groups=[*earlier, {**last, "params": wrong}])
    yield case(GROUP_MISSING, target, "is missing", param_groups=earlier)


def _case(workspace: CaseWorkspace, stored: TorchSaved, fault: Fault, target: str, detail: str, **changed: Any) -> Case:
    """A case in which the optimizer has the entries ``changed`` in place of its own."""
    write = workspace.writer(lambda: workspace.layout.placed(stored.with_node({**stored.node, **changed})))
    words = [word for word in target.split(".") if not word.isdigit()]
    names = (target, *words, "optimizer", "parameter")
    return Case(GROUP, fault.name, target, f"the optimizer's {target} {detail}", write, MustRefuse(names))


def _keys(node: Any) -> list[Any]:
    return list(node) if isinstance(node, dict) else []


SECTIONS = (Section(GROUP, Kind.OPTIMIZER, FAULTS, cases),)
