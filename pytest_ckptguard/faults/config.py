"""The groups that damage the config: one of its fields, or its file."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

from pytest_ckptguard.faults import file
from pytest_ckptguard.faults.case import Case, Fault
from pytest_ckptguard.formats.base import Config, Extent
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.json_text import dump, with_duplicate, without
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.model.config_fields import NOT_A_SIZE
from pytest_ckptguard.model.config_ties import Grouping, KeyPath, Setting
from pytest_ckptguard.workspace import CaseWorkspace

UNKNOWN = "ckptguard_unknown"
UNKNOWN_LETTER = "?"
REMOVED = object()  # in place of a value: the key is left out


def _with_unknown_entry(entries: Any) -> Any:
    if isinstance(entries, str):
        return entries[:-1] + UNKNOWN_LETTER
    return [*entries[:-1], UNKNOWN] if isinstance(entries[-1], str) else entries


SIZE_FAULTS = (
    Fault("plus-one", "a size is one more than the tensors show", lambda size: size + 1),
    Fault("minus-one", "a size is one less than the tensors show", lambda size: size - 1 or size),
    Fault("zero", "a size is 0", lambda _: 0),
    Fault("negative", "a size is negative, and not -1, which can mean automatic", lambda size: -max(size, 2)),
    Fault("string", "a size is a string", str),
    Fault("bool", "a size is `true`", lambda _: True),
)
INDIVISIBLE = Fault("indivisible", "the heads do not divide the hidden size, and no head size is given")
UNGROUPED = Fault("ungrouped", "the key and value heads do not divide the heads; their tensors fit the count")
LIST_FAULTS = (
    Fault("too-long", "a per-layer list or pattern has one entry too many", lambda entries: entries + entries[-1:]),
    Fault("too-short", "a per-layer list or pattern lacks its last entry", lambda entries: entries[:-1]),
    Fault("unknown-entry", "a per-layer list or pattern has an unknown entry", _with_unknown_entry),
)
MODEL_TYPE = Fault("unknown-model-type", "`model_type` names no model")
DUPLICATE = Fault("duplicate-key", "a key is there twice, with the right value last")
TEXT_FAULTS = (
    Fault("cut", "the JSON ends halfway", lambda text: text[: len(text) // 2]),
    Fault("not-object", "the JSON is a list", lambda text: b"[" + text + b"]"),
)
FAULTS = (*SIZE_FAULTS, INDIVISIBLE, UNGROUPED, *LIST_FAULTS, MODEL_TYPE, DUPLICATE, *TEXT_FAULTS, *file.ACCIDENTS)
NULL = Fault("null", "a size that no other field implies is `null`")
ABSENT = Fault("absent", "a size that no other field implies is left out")


def cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    """The cases of ``config``: a field contradicts the tensors or is no size, or the file is damaged."""
    for setting in workspace.structure.settings:
        yield from (_size_cases if isinstance(setting.value, int) else _list_cases)(workspace, setting)
    if name := workspace.layout.config_file:
        yield from _text_cases(workspace, name)
        size = (workspace.layout.root / name).stat().st_size
        yield from file.file_cases(workspace, "config", name, Extent(size, size), file.ACCIDENTS)


def absent_cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    """The cases of ``config-absent``: a size is not stated. They suit a loader that has no defaults."""
    for setting in workspace.structure.settings:
        if (setting.is_confirmed or setting.must_divide) and not setting.is_derivable:
            if workspace.layout.config_file:  # only JSON has null
                detail = f"is null, not {setting.value}"
                yield _case(workspace, NULL.name, setting, None, detail, "null", "None", group="config-absent")
            detail = f"is absent, and should be {setting.value}"
            yield _case(workspace, ABSENT.name, setting, REMOVED, detail, group="config-absent")


def _size_cases(workspace: CaseWorkspace, setting: Setting) -> Iterator[Case]:
    size = setting.value
    always = NOT_A_SIZE if setting.must_divide else setting.field.always
    wrong = {fault.name: fault.how(size) for fault in SIZE_FAULTS if setting.is_confirmed or fault.name in always}
    places = workspace.structure.places.values()
    if setting.stacks and any(place.stack in setting.stacks and place.numbers[0] == size for place in places):
        del wrong["plus-one"]  # a stored prediction layer could serve as one more layer
    if setting.must_divide:
        wrong[INDIVISIBLE.name] = _next_non_divisor(size, setting.must_divide)
    for fault, value in wrong.items():
        if repr(value) != repr(size):
            shown = json.dumps(value)
            yield _case(workspace, fault, setting, value, f"is {shown}, not {size}", *sorted({shown, repr(value)}))
    if setting.grouping:
        yield from _ungrouped_cases(workspace, setting, setting.grouping)


def _next_non_divisor(size: int, whole: int) -> int:
    return next(part for part in count(size + 1) if whole % part)


def _ungrouped_cases(workspace: CaseWorkspace, setting: Setting, grouping: Grouping) -> Iterator[Case]:
    wrong = _next_non_divisor(setting.value, grouping.heads)
    stored = workspace.layout.format
    tensors = dict(stored.tensors)
    for name, axis in grouping.axes.items():
        shape = tensors[name].shape
        tensors[name] = tensors[name].resized((*shape[:axis], wrong * grouping.head_size, *shape[axis + 1 :]))
    if all(stored.can_store(name, tensors[name]) for name in grouping.axes):
        detail = f"is {wrong}, which does not divide the {grouping.heads} heads"
        yield _case(workspace, UNGROUPED.name, setting, wrong, detail, str(wrong), tensors=tensors)


def _list_cases(workspace: CaseWorkspace, setting: Setting) -> Iterator[Case]:
    for fault in LIST_FAULTS:
        wrong = fault.how(setting.value)
        if len(wrong) != len(setting.value):
            detail = f"has {len(wrong)} entries for {len(setting.value)} layers"
            yield _case(workspace, fault.name, setting, fault.how, detail, str(len(wrong)))
        elif wrong != setting.value:
            detail = f"ends with {wrong[-1]!r}, not {setting.value[-1]!r}"
            yield _case(workspace, fault.name, setting, fault.how, detail, UNKNOWN, UNKNOWN_LETTER)


def _text_cases(workspace: CaseWorkspace, name: str) -> Iterator[Case]:
    config = workspace.structure.config
    names = (name, "config")
    if isinstance(config.get("model_type"), str):
        write = workspace.writer(lambda: {name: dump({**config, "model_type": UNKNOWN})})
        description = f"model_type is {UNKNOWN!r}, not {config['model_type']!r}"
        words = ("model_type", "model type")
        yield Case("config", MODEL_TYPE.name, "model_type", description, write, words, (UNKNOWN,), role="model_type")
    sizes = [setting.name for setting in workspace.structure.settings if type(config.get(setting.name)) is int]
    if config:
        key = sizes[0] if sizes else min(config)
        first = config[key] + 1 if sizes else UNKNOWN
        write = workspace.writer(lambda: {name: dump(with_duplicate(config, key, first))})
        yield Case("config", DUPLICATE.name, key, f"{name} has {key} twice, first as {first}", write, (*names, key))
    for fault in TEXT_FAULTS:
        write = partial(workspace.write, changes={name: fault.how(dump(config))})
        yield Case("config", fault.name, name, f"in {name}, {fault.summary}", write, names)


def _case(
    workspace: CaseWorkspace,
    fault: str,
    setting: Setting,
    wrong: Any,
    detail: str,
    *values: str,
    group: str = "config",
    tensors: dict[str, Tensor] | None = None,
) -> Case:
    """A case in which every statement of ``setting`` is ``wrong``: a value, or a function of the right value."""

    def changes() -> Changes:
        config = workspace.structure.config
        for path, value in setting.values.items():
            config = with_value(config, path, wrong(value) if callable(wrong) else wrong)
        return workspace.layout.with_config(config, tensors)

    name, *repeats = (".".join(path) for path in setting.values)
    description = f"{name} {detail}" + (f" (changed with it: {', '.join(repeats)})" if repeats else "")
    keys = (path[-1].rpartition(".")[2] for path in setting.values)
    # A short alias such as "dim" is in many messages by chance.
    aliases = (alias for alias in setting.field.names if "_" in alias)
    # A loader may as well blame the tensor or the layer that the field contradicts.
    layers = (f"{stack}{setting.value + step}" for stack in setting.stacks if stack for step in (-1, 0))
    weights = (tensor for tensor in workspace.structure.weights if "." in tensor) if setting.is_confirmed else ()
    names = tuple(dict.fromkeys((*keys, *aliases, *setting.field.words, *layers, *weights)))
    return Case(group, fault, name, description, workspace.writer(changes), names, values, role=name)


def with_value(config: Config, path: KeyPath, value: Any) -> Config:
    """A copy of ``config`` with ``value`` at ``path``."""
    key, rest = path[0], path[1:]
    if rest:
        return {**config, key: with_value(config[key], rest, value)}
    return without(config, key) if value is REMOVED else {**config, key: value}
