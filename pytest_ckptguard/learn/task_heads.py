"""Describe the task heads of an architecture: the classes that have each, and the tensors that may be tied."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from pytest_ckptguard.checkpoints.builders import variations
from pytest_ckptguard.checkpoints.builders.builder import Builder
from pytest_ckptguard.checkpoints.builders.configs import Config, changed
from pytest_ckptguard.checkpoints.builders.samples import Sample, split_name
from pytest_ckptguard.checkpoints.model.tensor_names import HEAD
from pytest_ckptguard.learn.entries import Axis, Draft, FieldEntry, TensorEntry
from pytest_ckptguard.learn.rows import Observations
from pytest_ckptguard.learn.survey.random_configs import random_samples
from pytest_ckptguard.learn.survey.record import LABELS, Survey
from pytest_ckptguard.validator.contract_format import stacks_of
from pytest_ckptguard.validator.contract_tensors import find_prefix

_RANDOM_CONFIGS = 2
_LARGEST_CONSTANT = 4


def choose_prefix(builder: Builder, config: Config) -> str:
    """What the body's names begin with in a class with a head. A bare model is told to put it before its own."""
    small = changed(config, variations.shrunk(config))
    small = small if builder.build(small) else config
    if builder.build(small) is None:
        return ""
    prefix = builder.body_prefix(small)
    if prefix is None:
        prefixes = (other.body_prefix(small) for other in builder.relatives() if other.build(small))
        builder.prefix = prefix = next(filter(None, prefixes), "")
    return prefix


def sample_relatives(survey: Survey) -> list[Sample]:
    """A few models of each other class, among which every flag is both true and false."""
    flags = survey.keys("flag")
    samples = []
    for relative in survey.builder.relatives():
        first = relative.build(survey.base.config)
        if first is None:
            continue
        flips = [{key: not survey.base.flat.get(key)} for key in flags]
        flipped = relative.build(changed(survey.base.config, {key: not survey.base.flat.get(key) for key in flags}))
        others = [flipped] if flipped else [relative.build(changed(survey.base.config, flip)) for flip in flips]
        samples += [first, *filter(None, others), *random_samples(survey, _RANDOM_CONFIGS, relative)]
        survey.builder.builds += relative.builds
    return samples


def add_task_heads(model: Draft, survey: Survey, relatives: Sequence[Sample]) -> None:
    """Add the tensors that only other classes have, and make those optional that another class lacks."""
    tensors, own = model.tensors, survey.builder.name
    by_class: dict[str, list[Sample]] = defaultdict(list)
    for sample in relatives:
        by_class[sample.config["architectures"][0]].append(sample)
    model.architectures += by_class
    model.fields.setdefault(LABELS, FieldEntry("number"))
    model.fields["architectures"] = FieldEntry("list")
    parsed = model.parsed()
    heads: dict[str, dict[str, TensorEntry]] = defaultdict(dict)  # the entry of each role, by class
    lacking: dict[str, list[str]] = defaultdict(list)  # the classes that lack each module
    for role in tensors:
        if not role.startswith(model.prefix) or (not model.prefix and HEAD.search(role)):
            heads[role][own] = tensors[role]
    body = [role for role in survey.base.roles if role not in heads]
    for name, stored in by_class.items():
        stored_prefix = find_prefix(parsed, stored[0].weights.tensors)[0]
        samples = [sample.with_prefix(model.prefix, stored_prefix) for sample in stored]
        for module in set(_lacking_modules(body, samples[0].roles.keys())):
            lacking[module].append(name)
        observations = Observations(parsed, samples)
        for role in samples[0].roles:
            if stacks_of(role) or (role in tensors and role not in heads):
                continue
            entry = _head_entry(observations, role, model)
            if model.prefix and role.startswith(model.prefix):  # such as a pooler
                tensors[role] = entry
                lacking |= {module: [] for module in _lacking_modules([role], body)}
            else:
                heads[role][name] = entry
    for role, entries in sorted(heads.items()):
        tensors.pop(role, None)
        tensors[role] = _for_classes(entries)
    for role in filter(stacks_of, tensors):
        without = sorted({name for module, names in lacking.items() if role.startswith(module) for name in names})
        if without:  # a decoder, say, whose absence is then a doubt in the other classes
            own_condition = f" and ({tensors[role].when})" if tensors[role].when else ""
            tensors[role].when = f"not {_is_class(without)}{own_condition}"
    groups = _optional_heads(heads, [*survey.samples, *relatives])
    model.optional = [[module] for module in sorted(lacking)] + groups


def add_ties(model: Draft, samples: Sequence[Sample]) -> None:
    """Let a tensor be absent where one that it is tied to is stored."""
    tensors, prefix = model.tensors, model.prefix
    flags = [key for key, field in model.fields.items() if field.type == "flag" and "tie" in key]
    for one, other in sorted({pair for sample in samples for pair in sample.ties}):
        role, numbers = split_name(one)
        if role not in tensors:
            continue
        if numbers or split_name(other)[1]:
            tensors[role].required = False
        elif other in tensors:
            tied = [sample for sample in samples if (one, other) in sample.ties]
            deciding = flags if all(any(map(sample.flat.get, flags)) for sample in tied) else []
            # The flag was always about the output head; older versions tied all other copies whatever it said.
            heads = [not name.startswith(prefix) if prefix else bool(HEAD.search(name)) for name in (one, other)]
            condition = " or ".join(deciding) if deciding and heads[0] != heads[1] else "True"
            tensors[role].tied_to[other] = condition


def _lacking_modules(roles: list[str], present: Collection[str]) -> Iterator[str]:
    """The largest modules that a class lacks altogether, such as a pooler or a decoder."""
    for role in roles:
        if role not in present:
            steps = role.split(".")
            modules = [".".join(steps[:length]) + "." for length in range(1, len(steps))]
            yield next((module for module in modules if not any(name.startswith(module) for name in present)), role)


def _optional_heads(heads: dict[str, dict[str, TensorEntry]], samples: Sequence[Sample]) -> list[list[str]]:
    """The modules of each class's head, since published models often lack the head of the class that they name.

    A head that may be stored as a single tensor is left out: without that tensor, it is damaged as often as absent.
    """
    tied = {name for sample in samples for pair in sample.ties for name in pair}
    groups, needed = set(), set()
    for name in {name for entries in heads.values() for name in entries}:
        roles = [role for role, entries in heads.items() if name in entries]
        modules = {"".join(role.partition(".")[:2]) for role in roles}
        if sum(role not in tied and not heads[role][name].when for role in roles) > 1:
            groups.add(frozenset(modules))
        else:
            needed |= modules
    return sorted(sorted(group) for group in {group - needed for group in groups} if group)


def _head_entry(observations: Observations, role: str, model: Draft) -> TensorEntry:
    """With so few samples, an axis gets only a field, or a formula that another tensor already has."""
    known = [size for entry in model.tensors.values() for size in entry.sizes if not size.isdigit()]
    candidates = [text for text in dict.fromkeys([LABELS, *known]) if "[" not in text and "i " not in text]
    shape: list[Axis] = []
    for axis in range(observations.rank(role)):
        rows = observations.sizes(role, axis)
        seen = [row.seen for row in rows]
        fitting = [text for text in candidates if observations.evaluate(text, rows) == seen]
        if len(rows) < len(observations.samples) or len(rows) < 3:
            shape.append([])
        elif len(set(seen)) > 1:
            fitting.sort(key=len)  # a head takes the plain size, of which attention has rounded forms
            shape.append(fitting[:1] if all(fitting[0] in text for text in fitting) else fitting)
        else:
            shape.append([str(seen[0])] if seen[0] <= _LARGEST_CONSTANT and not fitting else [])
    is_needed = all(role in sample.roles and role not in sample.dispensable for sample in observations.samples)
    return TensorEntry(None if observations.has_other_ranks(role) else shape, required=is_needed)


def _for_classes(entries: dict[str, TensorEntry]) -> TensorEntry:
    """One entry for a role that several classes have. The first class is the one that was surveyed, if it has it."""
    first = next(iter(entries.values()))
    merged = replace(first)
    shapes = {name: entry.shape for name, entry in entries.items() if entry.shape is not None}
    if len(shapes) < len(entries) or len({len(shape) for shape in shapes.values()}) > 1:
        entries = {name: entry for name, entry in entries.items() if entry.shape == first.shape}
    else:
        merged.shape = [_by_class(dict(zip(shapes, axes, strict=True))) for axes in zip(*shapes.values(), strict=True)]
    if first.when:
        merged.when = f"{_is_class(list(entries)[:1])} and ({first.when})"
    else:
        # A class that may lack the tensor must not make it optional for the others.
        demanding = [name for name, entry in entries.items() if entry.required]
        merged.required = bool(demanding)
        merged.when = _is_class(demanding or list(entries))
    return merged


def _by_class(axes: dict[str, Axis]) -> Axis:
    classes: dict[str, list[str]] = defaultdict(list)
    for name, axis in axes.items():
        classes[axis[0] if len(axis) == 1 else "unknown"].append(name)
    if len(classes) == 1:
        return next(iter(axes.values()))
    *rare, usual = sorted(classes, key=lambda text: len(classes[text]))
    texts = {text: f"({text})" if " if " in text else text for text in classes}
    return [" else ".join([*(f"{texts[text]} if {_is_class(classes[text])}" for text in rare), texts[usual]])]


def _is_class(names: list[str]) -> str:
    return f"architectures[0] == {names[0]!r}" if len(names) == 1 else f"architectures[0] in {names!r}"
