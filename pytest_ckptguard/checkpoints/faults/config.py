"""The groups that damage the config: one of its fields, or its file."""

import json
import posixpath
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any

from pytest_ckptguard.checkpoints.faults import file
from pytest_ckptguard.checkpoints.faults.case import (
    Case,
    Fault,
    MustRefuse,
    Section,
)
from pytest_ckptguard.checkpoints.model.config_fields import NOT_A_SIZE
from pytest_ckptguard.checkpoints.model.config_sizes import Grouping, KeyPath, Setting
from pytest_ckptguard.checkpoints.parts.part import Kind
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.base import Config, Extent
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.json_text import without
from pytest_ckptguard.formats.layout import read_config
from pytest_ckptguard.formats.tensor import Tensor

UNKNOWN = "ckptguard_unknown"
UNKNOWN_LETTER = "?"
REMOVED = object()  # in place of a value: the key is left out


def _with_unknown_entry(entries: Any) -> Any:
    if isinstance(entries, str):
        return entries[:-1] + UNKNOWN_LETTER
    return [*entries[:-1], UNKNOWN] if isinstance(entries[-1], str) else entries


def _with_inserted_entry(entries: Any) -> Any:
    if isinstance(entries, str):
        return entries[:1] + "X" + entries[1:]
    return [entries[0], UNKNOWN, *entries[1:]] if isinstance(entries[0], str) else entries


SIZE_FAULTS = (
    Fault("plus-one", "a size is one more than the tensors show", lambda size: size + 1),
    Fault("minus-one", "a size is one less than the tensors show", lambda size: size - 1 or size),
    Fault("zero", "a size is 0", lambda _: 0),
    Fault("negative", "a size is negative, and not -1, which can mean automatic", lambda size: -max(size, 2)),
    Fault("string", "a size is a string", str),
    Fault("bool", "a size is `true`", lambda _: True),
    # A check that the heads divide a size catches `plus-one` by luck, and `int()` hides a fraction.
    Fault("double", "a size is twice what the tensors show", lambda size: 2 * size if size > 1 else size),
    Fault("fraction", "a size has one half added", lambda size: size + 0.5),
)
INDIVISIBLE = Fault("indivisible", "the heads do not divide the hidden size, and no head size is given")
UNGROUPED = Fault("ungrouped", "the key and value heads do not divide the heads; their tensors fit the count")
LIST_FAULTS = (
    Fault("too-long", "a per-layer list or pattern has one entry too many", lambda entries: entries + entries[-1:]),
    Fault("too-short", "a per-layer list or pattern lacks its last entry", lambda entries: entries[:-1]),
    Fault("unknown-entry", "a per-layer list or pattern has an unknown entry", _with_unknown_entry),
    Fault("inserted-entry", "such a list or pattern has an unknown entry besides its own", _with_inserted_entry),
)
MODEL_TYPE = Fault("unknown-model-type", "`model_type` names no model")
SIMILAR_TYPE = Fault("similar-model-type", "`model_type` only begins as that of the model")
TEXT_FAULTS = (
    Fault("cut", "the JSON ends halfway", lambda text: text[: len(text) // 2]),
    Fault("not-object", "the JSON is a list", lambda text: b"[" + text + b"]"),
)
FAULTS = (
    *SIZE_FAULTS,
    INDIVISIBLE,
    UNGROUPED,
    *LIST_FAULTS,
    MODEL_TYPE,
    SIMILAR_TYPE,
    *TEXT_FAULTS,
    *file.ACCIDENTS,
)
NULL = Fault("null", "a size that no other field implies is `null`")
ABSENT = Fault("absent", "a size that no other field implies is left out")


def cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    """The cases of ``config``: a field contradicts the tensors or is no size, or the file is damaged."""
    for setting in workspace.structure.settings:
        yield from (_size_cases if isinstance(setting.value, int) else _list_cases)(workspace, setting)
    if workspace.layout.config_file:
        yield from _model_type_cases(workspace)
    yield from side_cases(workspace, exhaustive)


def side_cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    """The cases of ``config`` that suit any JSON or YAML file, such as a scheduler's or a vocabulary."""
    for setting in workspace.structure.matched_sizes:
        without_target = workspace.writer(partial(_without_keys, workspace, setting))
        for case in _size_cases(workspace, setting):
            yield case.needing_evidence(without_target=without_target)
    layout = workspace.layout
    name = layout.config_file
    if name is None:
        return
    for fault in TEXT_FAULTS if layout.config is not None else TEXT_FAULTS[:1]:
        write = workspace.writer(partial(_with_text, workspace, name, fault.how))
        yield Case(
            "config",
            fault.name,
            name,
            f"in {name}, {fault.summary}",
            write,
            MustRefuse((posixpath.basename(name), "config")),
        )
    size = (layout.root / name).stat().st_size
    yield from file.file_cases(workspace, "config", name, Extent(size, size), file.ACCIDENTS)


def absent_cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    """The cases of ``config-absent``: a size is not stated. They suit a loader that has no defaults."""
    for setting in workspace.structure.settings:
        if (setting.is_confirmed or setting.must_divide) and not setting.is_derivable:
            if workspace.layout.config_file:  # only JSON has null
                detail = f"is null, not {setting.value}"
                yield _case(workspace, NULL, setting, None, detail, "null", "None", group="config-absent")
            detail = f"is absent, and should be {setting.value}"
            yield _case(workspace, ABSENT, setting, REMOVED, detail, group="config-absent")


def _size_cases(workspace: CaseWorkspace, setting: Setting) -> Iterator[Case]:
    size = setting.value
    always = NOT_A_SIZE if setting.must_divide else setting.field.always
    wrong = {fault: fault.how(size) for fault in SIZE_FAULTS if setting.is_confirmed or fault.name in always}
    if setting.must_divide:
        wrong[INDIVISIBLE] = _next_non_divisor(size, setting.must_divide)
    # A stored prediction layer could serve as one more layer.
    places = workspace.structure.places.values() if setting.stacks else ()
    could_serve = {place.numbers[0] + 1 for place in places if place.stack in setting.stacks}
    for fault, value in wrong.items():
        if repr(value) != repr(size) and not (type(value) is int and value > size and value in could_serve):
            shown = json.dumps(value)
            yield _case(workspace, fault, setting, value, f"is {shown}, not {size}", *sorted({shown, repr(value)}))
    if setting.grouping:
        heads = setting.grouping.heads
        ungrouped = _next_non_divisor(size, heads)
        tensors = regrouped(workspace, setting.grouping, ungrouped)
        if tensors:
            detail = f"is {ungrouped}, which does not divide the {heads} heads"
            yield _case(workspace, UNGROUPED, setting, ungrouped, detail, str(ungrouped), tensors=tensors)


def _next_non_divisor(size: int, whole: int) -> int:
    return next(part for part in count(size + 1) if whole % part)


def regrouped(workspace: CaseWorkspace, grouping: Grouping, kv_heads: int) -> dict[str, Tensor] | None:
    """All tensors, with those of the keys and values resized to this count of heads. None if they cannot be stored."""
    stored = workspace.layout.format
    tensors = dict(stored.tensors)
    places = workspace.structure.places
    # By role, so that a prediction layer follows the others.
    axes = {(places[name].role, tensors[name].shape): axis for name, axis in grouping.axes.items()}
    for name in stored.tensors:
        shape = tensors[name].shape
        axis = axes.get((places[name].role, shape))
        if axis is not None:
            tensors[name] = tensors[name].resized((*shape[:axis], kv_heads * grouping.head_size, *shape[axis + 1 :]))
    return tensors if all(stored.can_store(name, tensors[name]) for name in grouping.axes) else None


def _list_cases(workspace: CaseWorkspace, setting: Setting) -> Iterator[Case]:
    for fault in LIST_FAULTS:
        wrong = fault.how(setting.value)
        if len(wrong) != len(setting.value):
            detail = f"has {len(wrong)} entries for {len(setting.value)} layers"
            yield _case(workspace, fault, setting, fault.how, detail, str(len(wrong)), UNKNOWN)
        elif wrong != setting.value:
            detail = f"ends with {wrong[-1]!r}, not {setting.value[-1]!r}"
            yield _case(workspace, fault, setting, fault.how, detail, UNKNOWN, UNKNOWN_LETTER)


def _model_type_cases(workspace: CaseWorkspace) -> Iterator[Case]:
    config = workspace.structure.config
    if isinstance(config.get("model_type"), str):
        for fault, wrong in ((MODEL_TYPE, UNKNOWN), (SIMILAR_TYPE, f"{config['model_type']}_ckptguard")):
            write = workspace.writer(partial(workspace.layout.with_config, {**config, "model_type": wrong}))
            description = f"model_type is {wrong!r}, not {config['model_type']!r}"
            refusal = MustRefuse(("model_type", "model type"), (wrong,))
            yield Case("config", fault.name, "model_type", description, write, refusal, role="model_type")


def _with_text(workspace: CaseWorkspace, name: str, damage: Callable[[bytes], bytes]) -> Changes:
    document = workspace.layout.config
    return {name: damage(_as_json(read_config(workspace.layout.root / name) if document is None else document))}


def _as_json(document: Any) -> bytes:
    """JSON text, which YAML reads too. A date in a YAML file becomes a string."""
    return json.dumps(document, default=str, skipkeys=True).encode() + b"\n"


def _case(
    workspace: CaseWorkspace,
    fault: Fault,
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
    keys = ([key for key in path if not key.isdigit()][-1].rpartition(".")[2] for path in setting.values)
    # A short alias such as "dim" is in many messages by chance.
    aliases = (alias for alias in setting.field.names if "_" in alias)
    # A loader may as well blame the tensor or the layer that the field contradicts.
    layers = (f"{stack}{setting.value + step}" for stack in setting.stacks if stack for step in (-1, 0))
    weights = (tensor for tensor in workspace.structure.weights if "." in tensor) if setting.is_confirmed else ()
    names = tuple(dict.fromkeys((*keys, *aliases, *setting.field.words, *layers, *weights)))
    write = workspace.writer(changes)
    return Case(group, fault.name, name, description, write, MustRefuse(names, values), role=name)


def is_like_transformers(config: Config) -> bool:
    """Whether the config names its fields as transformers does, whoever wrote it."""
    return isinstance(config.get("model_type"), str) or "hidden_size" in config


def _without_keys(workspace: CaseWorkspace, setting: Setting) -> Changes:
    """The config without the keys that state ``setting``. For an entry of a list, the whole list goes."""
    config = workspace.structure.config
    for path in setting.values:
        while path[-1].isdigit():
            path = path[:-1]
        config = with_value(config, path, REMOVED)
    return workspace.layout.with_config(config)


def text_config(config: Config) -> Config | None:
    """The config of the language model, if it is nested in this one."""
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else None


def with_values(config: Config, values: Mapping[KeyPath, Any]) -> Config:
    """A copy of a config with each value at its path."""
    for path, value in values.items():
        config = with_value(config, path, value)
    return config


def with_value(node: Any, path: KeyPath, value: Any) -> Any:
    """A copy of a config with ``value`` at ``path``. In a list, a key is a position."""
    key, rest = path[0], path[1:]
    if isinstance(node, list | tuple):
        items = list(node)
        items[int(key)] = with_value(items[int(key)], rest, value) if rest else value
        return type(node)(items)
    if rest:
        return {**node, key: with_value(node[key], rest, value)}
    return without(node, key) if value is REMOVED else {**node, key: value}


SECTIONS = (
    Section("config", Kind.CONFIG, FAULTS, cases),
    Section("config", Kind.SIDE_CONFIG, (), side_cases),
    Section("config-absent", Kind.CONFIG, (NULL, ABSENT), absent_cases),
)
