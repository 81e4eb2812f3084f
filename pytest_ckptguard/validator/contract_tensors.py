"""Compare a set of tensors with a model of a contract.

Each formula is evaluated once for a role, or once for a layer if it uses the layer's number. The names that the role
should have are then looked up, so a tensor costs one string and one look-up.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import dropwhile, repeat
from typing import Any, NamedTuple

from .contract_config import ConfigValues, Violation, has_prediction_layers
from .contract_format import INDICES, PLACEHOLDER, Model, Role, stacks_of
from .contract_quantised import QuantisedWeights, describes_parts, is_quantised, quantisation_of
from .contract_shapes import Sizes, as_text, as_tuple, is_channels_last, is_conv1d, least_count, wrong_axis
from .contract_stand_ins import StandIns, module_of
from .errors import shortened, shown
from .formula import UNKNOWN, Formula, truth
from .info import TensorInfo, Unchecked, Weights
from .tensor_table import outlines_of

_OLD_ENDINGS = {".weight": ".gamma", ".bias": ".beta"}
_LONGEST_GAP = 32  # after so many absent members in a row, a list is taken to have ended
_USUAL_COUNT = 1024
_LARGEST_SIZE = 1 << 2048  # Python refuses to print a much larger number
_CLASSES = "architectures"
_PRETRAINING = ("MaskedLM", "PreTraining")
_NOT_LANGUAGE = re.compile(r"vis(ion|ual)|image|audio|projector|connector|(^|[._])(mtp|vit)[._]")


class _Run(NamedTuple):
    """The members of one numbered list, such as the experts of one layer."""

    outer: dict[str, int]  # the indices of the lists around it
    starts: list[str]  # each member's name, up to and with its number


class _Gap(NamedTuple):
    """A tensor that is not as the contract says, unless tensors that the contract does not know explain it."""

    pattern: str
    name: str
    indices: dict[str, int]
    sizes: Sizes | None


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
    """One comparison of a set of tensors with a model.

    After ``violations`` is exhausted, ``unchecked`` lists the tensors that could not be judged, and ``doubts`` has a
    sentence for each reason why the model as a whole is not proved to be there.
    """

    def __init__(self, values: ConfigValues, weights: Weights) -> None:
        self._values, self._model, self._weights = values, values.model, weights
        is_folded = weights.format != "gguf" and not describes_parts(self._model.tensors)
        self._stored = outlines_of(weights.tensors)
        self._quantised = QuantisedWeights(self._stored if is_folded else {}, values.config)
        self._tensors = self._quantised.folded() if is_folded else self._stored
        self._prefix = find_prefix(self._model, self._tensors)[0]
        self._outer = outer_prefix(self._model.prefix, self._prefix)
        self.unknown = dict(self._tensors)  # those that no role has claimed
        self.unchecked: list[Unchecked] = []
        self.doubts: list[str] = []
        self._runs: dict[str, list[_Run]] = {"": [_Run({}, [""])]}
        self._found: dict[str, list[str]] = defaultdict(list)
        self._gaps: list[_Gap] = []
        self._undecided: list[_Gap] = []
        self._stand_ins = StandIns(self.unknown, self._quantised.parts, self._found)
        self._unmarked: dict[str, bool] = {}  # by role, whether it is a convolution in MLX's order

    @property
    def found(self) -> int:
        """How many of the tensors the model describes, once they are claimed."""
        return len(self._tensors) - len(self.unknown)

    def claim(self) -> None:
        """Take the tensors that the model describes out of ``unknown``."""
        for pattern, role in self._model.tensors.items():
            self._claim(pattern, role)

    def violations(self) -> Iterator[Violation]:
        """Claim the tensors, and yield each way in which they contradict the model."""
        self.claim()
        self._doubt_names()
        yield from self._surplus_members()
        # Whatever the condition is, it is the same for all layers, so one layer shows whether the others need it.
        self._gaps += [gap for gap in self._undecided if self._found[gap.pattern]]
        if self._weights.format == "gguf":  # llama.cpp demands most of what the learned model has in every block
            for name in {gap.pattern: gap.name for gap in self._undecided if not self._found[gap.pattern]}.values():
                self._doubt(name, "no block has such a tensor, and the contract's own model has")
        if self._quantised.is_only_stated:
            self.doubts.append(f"{self._values.file} says that it is quantised, and no weight is")
        self._add_presumed_head()
        for gap in self._gaps:
            yield from self._judge(gap)
        if not self._has_layers:
            self.doubts.append("the contract describes none of its layers")
        for name in self.unknown:
            self._pass_over(name, "the contract does not describe it")

    def _judge(self, gap: _Gap) -> Iterator[Violation]:
        is_stored = gap.name in self._tensors
        if not is_stored and not self._is_needed(gap):
            return
        if not is_stored and (module := self._absent_module_of(gap)):
            if self._needs_head and _CLASSES in self._model.tensors[gap.pattern].when.names:
                name = self._stored_name(module).rstrip(".")
                self.doubts.append(f"all of {name} is absent, though the class that {self._values.file} names has it")
        elif self._has_other_names:
            self._doubt(gap.name, f"the tensors have other names, such as {shortened(next(iter(self.unknown)))}")
        elif gap.name in self._quantised.parts:
            yield from self._wrong_parts(gap)
        elif is_stored:
            yield from self._wrong_shape(gap)
        else:
            yield from self._missing(gap)

    def _doubt_names(self) -> None:
        declared = self._model.prefix
        if not self.found:
            example = f", such as {shortened(next(iter(self._tensors)))}" if self._tensors else ""
            self.doubts.insert(0, f"the contract describes none of its tensors{example}")
        # transformers adds or strips its own prefix, once. In a pickle, the second may be the key of a nested dict.
        elif self._prefix not in ("", declared, declared if self._weights.format == "pytorch" else declared * 2):
            extra = self._prefix.removesuffix(declared) if self._prefix.endswith(f".{declared}") else self._prefix
            self.doubts.insert(
                0,
                f"its names begin with {shown(extra)}, which the contract does not have; "
                "a loader that does not strip this prefix finds none of them",
            )

    def _add_presumed_head(self) -> None:
        """Where the config names no known class and no task head is stored, look for the head that was learned."""
        heads = {
            name: role
            for name, role in self._model.tensors.items()
            if _CLASSES in role.when.names and not stacks_of(name)
        }
        if self._has_known_class or any(self._found[name] for name in heads):
            return
        presumed: dict[str, Any] = {_CLASSES: self._model.architectures[:1]}
        for pattern, role in heads.items():
            if truth(self._values.evaluate(role.when, presumed)) is not True:
                continue
            gap = _Gap(pattern, self._stored_name(pattern), {}, self._sizes(role, {}))
            if not self._values.config.get(_CLASSES):
                self._gaps.append(gap)
            elif self._is_needed(gap) and not self._absent_module_of(gap):
                self._doubt(gap.name, "it is absent, and the contract does not know whether the config's class has it")

    @cached_property
    def _has_known_class(self) -> bool:
        classes = self._values.config.get(_CLASSES)
        return isinstance(classes, list) and bool(classes) and classes[0] in self._model.architectures

    @property
    def _needs_head(self) -> bool:
        """Whether the config's class is known, and is no pretraining class, which bare encoders go on naming."""
        is_bare = self._outer is None
        return self._has_known_class and not (is_bare and self._values.config[_CLASSES][0].endswith(_PRETRAINING))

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
                stated = self._stated_count(stack, indices)
                count = self._members_to_check(stated, start, endings)
                if count and stated is None and stack in self._model.counts:
                    cause = self._why_unknown([self._model.counts[stack]])
                    self.doubts.append(f"the length of {start.removesuffix('.')} is not known, since {cause}")
                self._runs[stack].append(_Run(indices, [f"{start}{number}" for number in range(count)]))
        return self._runs[stack]

    def _stated_count(self, stack: str, indices: dict[str, int]) -> int | None:
        formula = self._model.counts.get(stack)
        return _whole(self._values.evaluate(formula, indices)) if formula else None

    def _members_to_check(self, count: int | None, start: str, endings: list[str]) -> int:
        """As many as the config counts, or else as are stored. An absurd count is cut, so that it costs no time."""

        def is_stored(number: int) -> bool:
            return any(f"{start}{number}{ending}" in self._tensors for ending in endings)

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
        varies = any(index in formula.names for formula in (role.when, *role.size_formulas))
        for run in self._runs_of(stack):
            names = [start + ending for start in run.starts]
            if varies:
                for number, name in enumerate(names):
                    self._claim_alike(pattern, role, [name], {**run.outer, index: number}, "")
            elif names:
                self._claim_alike(pattern, role, names, run.outer, index)

    def _claim_alike(self, pattern: str, role: Role, names: list[str], indices: dict[str, int], index: str) -> None:
        """Claim tensors that all have the same condition and shape. ``index`` is the one that runs through them."""
        take, quantised = self.unknown.pop, self._quantised
        tensors = [*map(take, names, repeat(None))]
        belongs = truth(self._values.evaluate(role.when, indices))
        sizes = self._sizes(role, indices)
        first = tensors[0]
        if first and belongs is not False and sizes is not None and None not in sizes:
            shapes = [tensor and tensor.shape for tensor in tensors]
            if quantised.parts and not quantised.parts.keys().isdisjoint(names):
                fits = all(name in quantised.parts and not quantised.judge(name, sizes) for name in names)
            else:
                fits = shapes.count(first.shape) == len(shapes) and wrong_axis(first.shape, sizes) is None
            if fits:
                self._found[pattern] += names
                return
        for number, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
            if tensor is None and _old_name(name) in self.unknown:
                name = _old_name(name)
                tensor = take(name)
            gap = _Gap(pattern, name, {**indices, index: number} if index else indices, sizes)
            if tensor is not None:
                self._found[pattern].append(name)
                self._note_stored(gap, role, belongs)
            elif name not in self._tensors:  # or else another role has the same name under this prefix
                self._note_absent(gap, role, belongs)

    def _note_stored(self, gap: _Gap, role: Role, belongs: Any) -> None:
        if gap.name in self._quantised.parts:
            fits = not self._quantised.judge(gap.name, gap.sizes)
        else:
            fits = gap.sizes is None or wrong_axis(self._tensors[gap.name].shape, gap.sizes) is None
        unknown = [axis for axis, sizes in zip(role.shape or (), gap.sizes or (), strict=True) if axis and not sizes]
        if belongs is False and not fits and _CLASSES in role.when.names and not self._has_known_class:
            self._doubt(gap.name, "it has another shape than in the classes that the contract knows")
        elif belongs is False:
            self._pass_over(gap.name, "the config gives the model no such tensor")
        elif not fits:
            self._gaps.append(gap)
        elif unknown:
            self._doubt(gap.name, f"its shape is not known, since {self._why_unknown(unknown[0])}")
        elif gap.sizes is None or None in gap.sizes:
            self._pass_over(gap.name, "the contract does not give its whole shape")

    def _note_absent(self, gap: _Gap, role: Role, belongs: Any) -> None:
        if belongs is True or (belongs is UNKNOWN and role.needed_with and not role.required):
            self._gaps.append(gap)
        elif belongs is UNKNOWN and _is_uniform(role.when):
            self._undecided.append(gap)
        elif belongs is UNKNOWN and role.required and self._values.unknown_fields([role.when]):
            self.doubts.append(f"{gap.name} is absent and may be needed, since {self._why_unknown([role.when])}")

    def _why_unknown(self, formulas: Iterable[Formula]) -> str:
        fields = self._values.unknown_fields(formulas)
        if fields:
            return f"{self._values.file} has no {fields[0]} that the contract can use"
        return "the contract has no formula for this config"

    def _sizes(self, role: Role, indices: dict[str, int]) -> Sizes | None:
        if role.shape is None:
            return None
        axes = []
        for dimension in role.shape:
            sizes = [_whole(self._values.evaluate(formula, indices)) for formula in dimension]
            known = tuple(size for size in sizes if size is not None)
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
        tensor, sizes = self._tensors[gap.name], gap.sizes or ()
        is_transposed = is_conv1d(gap.name) and wrong_axis(tensor.shape, sizes[::-1]) is None
        is_reshaped = len(tensor.shape) != len(sizes) and math.prod(tensor.shape) == least_count(sizes)
        if self._is_mlx and (is_transposed or is_channels_last(tensor.shape, sizes)):
            return
        # llama.cpp drops the leading axes of size 1 when it writes a file again.
        squeezed = (*dropwhile(lambda axis: axis == (1,), sizes[:-1]), *sizes[-1:])
        if self._weights.format == "gguf" and wrong_axis(tensor.shape, squeezed) is None:
            return
        if self._stand_ins.beside(gap.name) or (self._is_quantised and "float" not in tensor.dtype):
            self._doubt(gap.name, "it seems to be quantised, and its shape is not that of its values")
        elif (self._is_mlx and is_reshaped) or self._is_unmarked_mlx_convolution(gap):
            self._doubt(gap.name, "it has its values in another shape, as MLX may store them")
        else:
            message = f"{tensor.file}: {gap.name} has the shape {tensor.shape}, but {self._wanted(gap)}"
            axis = wrong_axis(tensor.shape, sizes)
            yield Violation("tensors", gap.pattern, "shape" if axis is None or axis < 0 else axis, message)

    def _is_unmarked_mlx_convolution(self, gap: _Gap) -> bool:
        """mlx-lm takes its own order of axes from any file, and its first converters left no mark in theirs."""
        names = self._found[gap.pattern]
        is_marked = "format" in self._weights.metadata
        if gap.pattern not in self._unmarked:
            self._unmarked[gap.pattern] = (
                "conv" in gap.pattern
                and (len(names) > 1 or not is_marked)
                and all(is_channels_last(self._tensors[name].shape, gap.sizes or ()) for name in names)
            )
        return self._unmarked[gap.pattern]

    def _wrong_parts(self, gap: _Gap) -> Iterator[Violation]:
        finding, module = self._quantised.judge(gap.name, gap.sizes), module_of(gap.name)
        if finding is None:
            return
        name, parts = f"{module}.{finding.part}", self._quantised.parts[gap.name]
        if finding.kind == "doubt":
            self._doubt(name, finding.text)
        elif self._stand_ins.beside(gap.name):
            self._doubt(name, "it is quantised, with parts that the validator does not know")
        elif finding.kind == "shape":
            tensor = parts[finding.part]
            message = f"{name} has the shape {tensor.shape}, but {self._wanted(gap)}"
            if finding.text != as_text(gap.sizes or ()):
                message += f", which is stored as {finding.text}"
            yield Violation("tensors", gap.pattern, "shape", f"{tensor.file}: {message}")
        elif self._model.tensors[gap.pattern].required:
            message = f"{name} is missing, though {module}.{next(iter(parts))} of the same quantised weight is stored"
            yield Violation("tensors", gap.pattern, "required", f"{self._weights.file}: {message}")
        else:
            self._doubt(name, "it is absent, though other parts of the same quantised weight are stored")

    def _wanted(self, gap: _Gap) -> str:
        """Say which shape the config gives a tensor, and by which formulas."""
        role = self._model.tensors[gap.pattern]
        texts = [" or ".join(formula.text for formula in dimension) or "any" for dimension in role.shape or ()]
        wanted = f"{as_tuple(texts)} is {as_text(gap.sizes or ())} in {self._values.file}"
        defaulted = self._values.defaulted(role.size_formulas)
        return f"{wanted}, which leaves {' and '.join(defaulted)} to the default" if defaulted else wanted

    def _is_needed(self, gap: _Gap) -> bool:
        role = self._model.tensors[gap.pattern]
        if role.needed_with and _filled(self._stored_name(role.needed_with), gap.indices) in self._tensors:
            return True
        if not role.required:
            return False
        for other, condition in role.tied_to.items():
            if self._stored_name(other) in self._tensors and truth(self._values.evaluate(condition)):
                return False
        return True

    def _absent_module_of(self, gap: _Gap) -> str:
        """The optional module that has this tensor and is wholly absent, if there is one."""
        is_head = not gap.pattern.startswith(self._model.prefix)
        if is_head and self._outer is None and not self._model.tensors[gap.pattern].needed_with:
            return module_of(gap.pattern)  # a body that was saved by itself has no task head
        return next((module for module in self._absent_modules if gap.pattern.startswith(module)), "")

    @cached_property
    def _absent_modules(self) -> list[str]:
        found = [pattern for pattern, names in self._found.items() if names]
        groups = [group for group in self._model.optional if not any(name.startswith(group) for name in found)]
        return [module for group in groups for module in group]

    def _missing(self, gap: _Gap) -> Iterator[Violation]:
        other = self._stand_ins.in_place_of(gap.pattern, gap.name, gap.sizes)
        if other:
            reason = f"it is absent, but tensors that the contract does not describe, such as {shortened(other)}"
            self._doubt(gap.name, f"{reason}, may take its place")
            return
        if self._is_mlx and self._may_be_dropped(gap.pattern):
            self._doubt(gap.name, "it is absent, but mlx-lm leaves out what it does not use, such as a vision tower")
            return
        message = f"{self._weights.file}: {gap.name} is missing"
        role = self._model.tensors[gap.pattern]
        for stack in stacks_of(gap.pattern):
            member = _filled(self._stored_name(stack), gap.indices)
            if stack in self._model.counts and not any(name.startswith(f"{member}.") for name in self._tensors):
                message += f", like all of {member}, but {self._counted(self._model.counts[stack])}"
                break
        else:
            conditions = (role.when, *role.tied_to.values())
            stated = [each for each in conditions if not self._model.fields.keys().isdisjoint(each.names)]
            reasons = [each for each in stated if not self._values.unknown_fields([each])]
            if reasons:
                message += f", but {self._counted(reasons[0])}"
        yield Violation("tensors", gap.pattern, "required", message)

    def _may_be_dropped(self, pattern: str) -> bool:
        """Whether a role is absent as a converter would leave it: from several layers and all, or with its tower."""
        is_regular = (self._has_layers and self._gap_counts[pattern] > 1) or _NOT_LANGUAGE.search(pattern)
        return not self._found[pattern] and bool(is_regular)

    @cached_property
    def _gap_counts(self) -> Counter[str]:
        return Counter(gap.pattern for gap in self._gaps)

    @cached_property
    def _has_layers(self) -> bool:
        """Whether some layer has the contract's names. In a model without layers, any tensor counts."""
        layered = [pattern for pattern in self._model.tensors if stacks_of(pattern)]
        return any(self._found[pattern] for pattern in layered or self._model.tensors)

    @cached_property
    def _has_other_names(self) -> bool:
        """Whether no layer has the contract's names, and enough values are stored for the model under other ones."""
        if not self.unknown or self._has_layers:
            return False
        return 2 * self._stand_ins.capacity >= sum(least_count(gap.sizes) for gap in self._gaps)

    @cached_property
    def _is_quantised(self) -> bool:
        return is_quantised(self._weights, self._values.config)

    @cached_property
    def _is_mlx(self) -> bool:
        method = quantisation_of(self._values.config).get("quant_method")
        return "mlx" in (self._weights.metadata.get("format"), method)

    def _doubt(self, name: str, reason: str) -> None:
        self._pass_over(name, reason)
        self.doubts.append(f"{shortened(name)} cannot be judged: {reason}")

    def _pass_over(self, name: str, reason: str) -> None:
        tensor = self._stored.get(name) or self._tensors.get(name)
        self.unchecked.append(Unchecked(tensor.file if tensor else self._weights.file, reason, name))


def _is_uniform(condition: Formula) -> bool:
    """Whether a condition is known to have one value for all layers."""
    return not set(condition.names) & set(INDICES) and "unknown" not in condition.text


def _whole(value: Any) -> int | None:
    if type(value) is float and value.is_integer():
        return int(value)
    return max(-_LARGEST_SIZE, min(value, _LARGEST_SIZE)) if type(value) is int else None


def _filled(pattern: str, indices: Mapping[str, int]) -> str:
    return PLACEHOLDER.sub(lambda match: str(indices[match[1]]), pattern)


def _old_name(name: str) -> str:
    """The name that checkpoints converted from TensorFlow give to the parameters of a norm."""
    module, dot, ending = name.rpartition(".")
    return module + _OLD_ENDINGS.get(dot + ending, dot + ending)
