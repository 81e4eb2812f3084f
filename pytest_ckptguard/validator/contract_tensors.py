"""Compare a set of tensors with a model of a contract.

Each formula is evaluated once for a role, or once for a layer if it uses the layer's number. The names that the role
should have are then looked up, so a tensor costs one string and one look-up.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from .contract_config import ConfigValues, Violation, has_prediction_layers
from .contract_format import INDICES, PLACEHOLDER, Model, Role, stacks_of
from .formula import UNKNOWN, Formula, truth
from .info import TensorInfo, Unchecked, Weights

_OLD_ENDINGS = {".weight": ".gamma", ".bias": ".beta"}
_PLAIN_TYPES = ("float16", "bfloat16", "float32", "float64")
_DENSEST_PACKING = 32  # weights of one bit each, in an int32
_LONGEST_GAP = 32  # after so many absent members in a row, a list is taken to have ended
_USUAL_COUNT = 1024
_FIRST_NUMBER = re.compile(r"(?<![^._/])\d+(?![^./])")

_Sizes = tuple[list[int] | None, ...]  # for each axis the sizes that it may have, or None for any


class _Run(NamedTuple):
    """The members of one numbered list, such as the experts of one layer."""

    outer: dict[str, int]  # the indices of the lists around it
    starts: list[str]  # each member's name, up to and with its number


class _Gap(NamedTuple):
    """A tensor that is not as the contract says, unless tensors that the contract does not know explain it."""

    pattern: str
    name: str
    indices: dict[str, int]
    sizes: _Sizes | None


def find_prefix(model: Model, tensors: Mapping[str, TensorInfo]) -> tuple[str, int]:
    """What the names of the model's body begin with in this checkpoint, and how many of its roles are found there."""
    anchors = tuple(
        PLACEHOLDER.sub("0", pattern[len(model.prefix) :])
        for pattern in model.tensors
        if pattern.startswith(model.prefix)
    )
    hits = {prefix: sum(prefix + anchor in tensors for anchor in anchors) for prefix in (model.prefix, "")}
    if not any(hits.values()):
        dotted = tuple(f".{anchor}" for anchor in anchors)
        endings = [(name, anchor) for name in tensors if name.endswith(dotted) for anchor in dotted]
        found = Counter(name[: 1 - len(anchor)] for name, anchor in endings if name.endswith(anchor))
        # Another part of a larger model may share a few names by chance.
        usual = sum(role.when.text == "True" for name, role in model.tensors.items() if name.startswith(model.prefix))
        hits.update({prefix: count for prefix, count in found.items() if 2 * count > usual})
    return max(hits.items(), key=lambda hit: hit[1])


def outer_prefix(declared: str, prefix: str) -> str | None:
    """What the names of the task head begin with, given the body's prefix. None if the body was saved by itself."""
    outer, found, _ = f".{prefix}".rpartition(f".{declared}")
    return f"{outer}."[1:] if found else None


class TensorCheck:
    """One comparison. After ``violations`` is exhausted, ``unchecked`` lists what could not be judged."""

    def __init__(self, values: ConfigValues, weights: Weights) -> None:
        self._values, self._model, self._weights = values, values.model, weights
        self._prefix = find_prefix(self._model, weights.tensors)[0]
        self._outer = outer_prefix(self._model.prefix, self._prefix)
        self.unknown = dict(weights.tensors)  # those that no role has claimed
        self.unchecked: list[Unchecked] = []
        self._runs: dict[str, list[_Run]] = {"": [_Run({}, [""])]}
        self._found: dict[str, list[str]] = defaultdict(list)
        self._gaps: list[_Gap] = []
        self._undecided: list[_Gap] = []
        self._companions: dict[str, set[str]] = {}  # by role, the unknown tensors of the layers that have it
        self._room: dict[tuple[str, int], int] = {}  # by role and layer, the values that could stand in for it

    def claim(self) -> None:
        """Take the tensors that the model describes out of ``unknown``."""
        for pattern, role in self._model.tensors.items():
            self._claim(pattern, role)

    def violations(self) -> Iterator[Violation]:
        self.claim()
        yield from self._surplus_members()
        # Whatever the condition is, it is the same for all layers, so one layer shows whether the others need it.
        self._gaps += [gap for gap in self._undecided if self._found[gap.pattern]]
        for gap in self._gaps:
            if gap.name in self._weights.tensors:
                yield from self._wrong_shape(gap)
            elif self._is_needed(gap):
                yield from self._missing(gap)
        for name in self.unknown:
            self._pass_over(name, "the contract does not describe it")

    def _stored_name(self, pattern: str) -> str:
        declared = self._model.prefix
        if pattern.startswith(declared):
            return self._prefix + pattern[len(declared) :]
        return (self._outer or "") + pattern

    def _runs_of(self, stack: str) -> list[_Run]:
        if stack not in self._runs:
            *outer, _ = stacks_of(stack)
            parent = outer[-1] if outer else ""
            between = (stack[len(parent) :] if outer else self._stored_name(stack))[: -len("{i}")]
            members = [
                ({**run.outer, INDICES[len(outer) - 1]: number} if outer else {}, start + between)
                for run in self._runs_of(parent)
                for number, start in enumerate(run.starts)
            ]
            zeros = dict.fromkeys(INDICES, 0)
            endings = [_filled(role[len(stack) :], zeros) for role in self._model.tensors if role.startswith(stack)]
            self._runs[stack] = []
            for indices, start in members:
                count = self._members_to_check(self._stated_count(stack, indices), start, endings)
                self._runs[stack].append(_Run(indices, [f"{start}{number}" for number in range(count)]))
        return self._runs[stack]

    def _stated_count(self, stack: str, indices: dict[str, int]) -> int | None:
        formula = self._model.counts.get(stack)
        return _whole(self._values.evaluate(formula, indices)) if formula else None

    def _members_to_check(self, count: int | None, start: str, endings: list[str]) -> int:
        """As many as the config counts, or else as are stored. An absurd count is cut, so that it costs no time."""

        def is_stored(number: int) -> bool:
            return any(f"{start}{number}{ending}" in self._weights.tensors for ending in endings)

        if count is not None and (count <= _LONGEST_GAP or (count <= _USUAL_COUNT and is_stored(count - 1))):
            return count
        stored = number = 0
        while number < stored + _LONGEST_GAP:
            if is_stored(number):
                stored = number + 1
            number += 1
        return stored if count is None else min(count, stored + _LONGEST_GAP)

    def _claim(self, pattern: str, role: Role) -> None:
        """Take the role's tensors out of ``unknown``, and note those that are absent or have another shape."""
        stacks = stacks_of(pattern)
        stack = stacks[-1] if stacks else ""
        ending = pattern[len(stack) :] if stacks else self._stored_name(pattern)
        index = INDICES[len(stacks) - 1] if stacks else ""
        varies = any(index in formula.names for formula in (role.when, *_formulas(role)))
        for run in self._runs_of(stack):
            names = [start + ending for start in run.starts]
            if varies:
                for number, name in enumerate(names):
                    self._claim_alike(pattern, role, [name], {**run.outer, index: number}, "")
            elif names:
                self._claim_alike(pattern, role, names, run.outer, index)

    def _claim_alike(self, pattern: str, role: Role, names: list[str], indices: dict[str, int], index: str) -> None:
        """Claim tensors that all have the same condition and shape. ``index`` is the one that runs through them."""
        take = self.unknown.pop
        tensors = [take(name, None) for name in names]
        belongs = truth(self._values.evaluate(role.when, indices))
        sizes = self._sizes(role, indices)
        first = tensors[0]
        if first and belongs is not False and sizes is not None and None not in sizes:
            shapes = [tensor and tensor.shape for tensor in tensors]
            if shapes.count(first.shape) == len(shapes) and _wrong_axis(first.shape, sizes) is None:
                self._found[pattern] += names
                return
        for number, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
            if tensor is None and _old_name(name) in self.unknown:
                name = _old_name(name)
                tensor = take(name)
            gap = _Gap(pattern, name, {**indices, index: number} if index else indices, sizes)
            if tensor is not None:
                self._found[pattern].append(name)
                if belongs is False:
                    self._pass_over(name, "the config gives the model no such tensor")
                elif sizes is not None and _wrong_axis(tensor.shape, sizes) is not None:
                    self._gaps.append(gap)
                elif sizes is None or None in sizes:
                    self._pass_over(name, "the contract does not give its whole shape for this config")
            elif name in self._weights.tensors:
                continue  # another role has the same name under this prefix
            elif belongs is True:
                self._gaps.append(gap)
            elif belongs is UNKNOWN and _is_uniform(role.when):
                self._undecided.append(gap)

    def _sizes(self, role: Role, indices: dict[str, int]) -> _Sizes | None:
        if role.shape is None:
            return None
        axes: list[list[int] | None] = []
        for dimension in role.shape:
            sizes = [_whole(self._values.evaluate(formula, indices)) for formula in dimension]
            known = [size for size in sizes if size is not None]
            axes.append(known if known and len(known) == len(sizes) else None)
        return tuple(axes)

    def _surplus_members(self) -> Iterator[Violation]:
        """Find a layer or an expert that is stored, though the config does not count it."""
        if not self.unknown:
            return
        for stack, formula in self._model.counts.items():
            if stack.count("{") == 1 and has_prediction_layers(self._values.config):
                continue
            patterns = [pattern for pattern in self._model.tensors if pattern.startswith(stack)]
            for run in self._runs_of(stack):
                count = self._stated_count(stack, run.outer)
                if count is None:
                    continue
                numbers = {**dict.fromkeys(INDICES, 0), **run.outer, INDICES[len(run.outer)]: max(count, 0)}
                names = [_filled(self._stored_name(pattern), numbers) for pattern in patterns]
                surplus = next((name for name in names if name in self.unknown), None)
                if surplus:
                    message = f"{self.unknown[surplus].file}: {surplus} is stored, but {self._counted(formula)}"
                    yield Violation("counts", stack, "", message)

    def _counted(self, formula: Formula) -> str:
        return f"{self._values.describe(formula)} in {self._values.file}"

    def _wrong_shape(self, gap: _Gap) -> Iterator[Violation]:
        tensor, role, sizes = self._weights.tensors[gap.name], self._model.tensors[gap.pattern], gap.sizes or ()
        if _module_of(gap.name) in self._unknown_modules or (self._is_quantised and "float" not in tensor.dtype):
            self._pass_over(gap.name, "it seems to be quantised, and its shape is not that of its values")
            return
        texts = [" or ".join(formula.text for formula in dimension) or "any" for dimension in role.shape or ()]
        wanted = [" or ".join(map(str, dict.fromkeys(choices))) if choices else "any" for choices in sizes]
        defaulted = self._values.defaulted(_formulas(role))
        message = (
            f"{tensor.file}: {gap.name} has the shape {tensor.shape}, "
            f"but {_as_tuple(texts)} is {_as_tuple(wanted)} in {self._values.file}"
        )
        if defaulted:
            message += f", which leaves {' and '.join(defaulted)} to the default"
        axis = _wrong_axis(tensor.shape, sizes)
        yield Violation("tensors", gap.pattern, "shape" if axis is None or axis < 0 else axis, message)

    def _is_needed(self, gap: _Gap) -> bool:
        model, role = self._model, self._model.tensors[gap.pattern]
        # A body that was saved by itself has no task head, whatever class the config names.
        is_head_of_bare_body = not gap.pattern.startswith(model.prefix) and self._outer is None
        if not role.required or is_head_of_bare_body:
            return False
        for other, condition in role.tied_to.items():
            if self._stored_name(other) in self._weights.tensors and truth(self._values.evaluate(condition)):
                return False
        return not any(gap.pattern.startswith(module) for module in self._absent_modules)

    @cached_property
    def _absent_modules(self) -> list[tuple[str, ...]]:
        found = [pattern for pattern, names in self._found.items() if names]
        return [module for module in self._model.optional if not any(name.startswith(module) for name in found)]

    def _missing(self, gap: _Gap) -> Iterator[Violation]:
        if self._has_stand_in(gap):
            reason = "it is absent, but tensors that the contract does not describe may take its place"
            self.unchecked.append(Unchecked(self._weights.file, reason, gap.name))
            return
        message = f"{self._weights.file}: {gap.name} is missing"
        role = self._model.tensors[gap.pattern]
        for stack in stacks_of(gap.pattern):
            member = _filled(self._stored_name(stack), gap.indices)
            if stack in self._model.counts and not any(name.startswith(f"{member}.") for name in self._weights.tensors):
                message += f", like all of {member}, but {self._counted(self._model.counts[stack])}"
                break
        else:
            reasons = [formula for formula in (role.when, *role.tied_to.values()) if formula.names]
            if reasons:
                message += f", but {self._counted(reasons[0])}"
        yield Violation("tensors", gap.pattern, "required", message)

    def _has_stand_in(self, gap: _Gap) -> bool:
        """Whether the tensor may be there in another form: quantised, fused with others, or under another name."""
        if _module_of(gap.name) in self._unknown_modules:
            return True
        is_sized = gap.sizes is not None and None not in gap.sizes
        count = math.prod(min(choices) for choices in gap.sizes or () if choices)
        if not gap.indices:
            counts = self._unknown_by_layer.get(None, {}).values()
            return count in counts if is_sized else bool(counts)
        # What the layers that have this tensor hold beside it, such as a buffer, does not replace it.
        if gap.pattern not in self._companions:
            layers = {_layer_of(name)[0] for name in self._found[gap.pattern]}
            self._companions[gap.pattern] = {role for i in layers for role in self._unknown_by_layer.get(i, ())}
        key = gap.pattern, gap.indices["i"]
        if key not in self._room:
            others = self._unknown_by_layer.get(gap.indices["i"], {})
            self._room[key] = sum(others[role] for role in others if role not in self._companions[gap.pattern])
        return self._room[key] >= max(count, 1)

    @cached_property
    def _unknown_by_layer(self) -> dict[int | None, dict[str, int]]:
        """How many values each unknown tensor has, by its layer and by the rest of its name."""
        layers: dict[int | None, dict[str, int]] = defaultdict(dict)
        for name, tensor in self.unknown.items():
            layer, role = _layer_of(name)
            packing = 1 if tensor.dtype in _PLAIN_TYPES or layer is None else _DENSEST_PACKING
            layers[layer][role] = packing * math.prod(tensor.shape)
        return layers

    @cached_property
    def _unknown_modules(self) -> set[str]:
        """Every beginning of an unknown name that ends at a dot or an underscore."""
        return {
            name[: separator.start()]
            for name in self.unknown
            if not name.endswith(".bias")
            for separator in re.finditer(r"[._]", name)
        }

    @cached_property
    def _is_quantised(self) -> bool:
        config = self._values.config
        return self._weights.format != "gguf" and any("quantiz" in key and config[key] for key in config)

    def _pass_over(self, name: str, reason: str) -> None:
        self.unchecked.append(Unchecked(self._weights.tensors[name].file, reason, name))


def _formulas(role: Role) -> list[Formula]:
    return [formula for dimension in role.shape or () for formula in dimension]


def _is_uniform(condition: Formula) -> bool:
    """Whether a condition is known to have one value for all layers."""
    return not set(condition.names) & set(INDICES) and "unknown" not in condition.text


def _whole(value: Any) -> int | None:
    if type(value) is float and value.is_integer():
        return int(value)
    return value if type(value) is int and abs(value) < 1 << 256 else None


def _wrong_axis(shape: tuple[int, ...], sizes: _Sizes) -> int | None:
    """The first axis that has none of its sizes, or -1 if the rank differs."""
    if len(shape) != len(sizes):
        return -1
    return next((axis for axis, choices in enumerate(sizes) if choices and shape[axis] not in choices), None)


def _filled(pattern: str, indices: Mapping[str, int]) -> str:
    return PLACEHOLDER.sub(lambda match: str(indices[match[1]]), pattern)


def _old_name(name: str) -> str:
    """The name that checkpoints converted from TensorFlow give to the parameters of a norm."""
    module, dot, ending = name.rpartition(".")
    return module + _OLD_ENDINGS.get(dot + ending, dot + ending)


def _module_of(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias")


def _layer_of(name: str) -> tuple[int | None, str]:
    """The first number in a name, and the name without it."""
    number = _FIRST_NUMBER.search(name)
    if number is None or len(number[0]) > 9:
        return None, name
    return int(number[0]), name[: number.start()] + name[number.end() :]


def _as_tuple(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
