"""The group ``config``: a field contradicts the tensors or is no size, or the config's file is damaged."""

import json
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from pytest_ckptguard.faults import file
from pytest_ckptguard.faults.case import Case, Fault
from pytest_ckptguard.faults.config_case import setting_case
from pytest_ckptguard.formats.base import Extent
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.json_text import dump, with_duplicate
from pytest_ckptguard.model.config_fields import NOT_A_SIZE
from pytest_ckptguard.model.config_ties import Grouping, Setting
from pytest_ckptguard.workspace import CaseWorkspace

GROUP = "config"
UNKNOWN = "ckptguard_unknown"
UNKNOWN_LETTER = "?"


def _with_unknown_entry(entries: Any) -> Any:
    if isinstance(entries, str):
        return entries[:-1] + UNKNOWN_LETTER
    return [*entries[:-1], UNKNOWN] if isinstance(entries[-1], str) else entries


SIZE_FAULTS: tuple[Fault[Callable[[int], Any]], ...] = (
    Fault("plus-one", "a size is one more than the tensors show", lambda size: size + 1),
    Fault("minus-one", "a size is one less than the tensors show", lambda size: size - 1 or size),
    Fault("zero", "a size is 0", lambda _: 0),
    Fault("negative", "a size is negative, and not -1, which can mean automatic", lambda size: -max(size, 2)),
    Fault("string", "a size is a string", str),
    Fault("bool", "a size is `true`", lambda _: True),
)
INDIVISIBLE = Fault("indivisible", "the heads do not divide the hidden size, and no head size is given", None)
UNGROUPED = Fault("ungrouped", "the key and value heads do not divide the heads; their tensors fit the count", None)
LIST_FAULTS: tuple[Fault[Callable[[Any], Any]], ...] = (
    Fault("too-long", "a per-layer list or pattern has one entry too many", lambda entries: entries + entries[-1:]),
    Fault("too-short", "a per-layer list or pattern lacks its last entry", lambda entries: entries[:-1]),
    Fault("unknown-entry", "a per-layer list or pattern has an unknown entry", _with_unknown_entry),
)
MODEL_TYPE = Fault("unknown-model-type", "`model_type` names no model", None)
DUPLICATE = Fault("duplicate-key", "a key is there twice, with the right value last", None)
TEXT_FAULTS: tuple[Fault[Callable[[bytes], bytes]], ...] = (
    Fault("cut", "the JSON ends halfway", lambda text: text[: len(text) // 2]),
    Fault("not-object", "the JSON is a list", lambda text: b"[" + text + b"]"),
)
FAULTS = (*SIZE_FAULTS, INDIVISIBLE, UNGROUPED, *LIST_FAULTS, MODEL_TYPE, DUPLICATE, *TEXT_FAULTS, *file.ACCIDENTS)


def cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    for setting in workspace.structure.settings:
        yield from (_size_cases if isinstance(setting.value, int) else _list_cases)(workspace, setting)
    if name := workspace.layout.config_file:
        yield from _text_cases(workspace, name)
        size = (workspace.layout.root / name).stat().st_size
        yield from file.file_cases(workspace, GROUP, name, Extent(size, size), file.ACCIDENTS)


def _size_cases(workspace: CaseWorkspace, setting: Setting) -> Iterator[Case]:
    size = setting.value
    always = NOT_A_SIZE if setting.must_divide else setting.field.always
    wrong = {fault.name: fault.how(size) for fault in SIZE_FAULTS if setting.is_confirmed or fault.name in always}
    places = workspace.structure.places.values()
    if setting.stacks and any(place.stack in setting.stacks and place.numbers[0] == size for place in places):
        del wrong["plus-one"]  # a stored prediction layer could serve as one more layer
    if whole := setting.must_divide:
        wrong[INDIVISIBLE.name] = _next_non_divisor(size, whole)
    for fault, value in wrong.items():
        if repr(value) != repr(size):
            yield _size_case(workspace, fault, setting, value)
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
        yield setting_case(
            workspace, GROUP, UNGROUPED.name, setting, lambda _: wrong, detail, str(wrong), tensors=tensors
        )


def _size_case(workspace: CaseWorkspace, fault: str, setting: Setting, value: Any) -> Case:
    shown = json.dumps(value)
    detail = f"is {shown}, not {setting.value}"
    return setting_case(workspace, GROUP, fault, setting, lambda _: value, detail, *dict.fromkeys((shown, repr(value))))


def _list_cases(workspace: CaseWorkspace, setting: Setting) -> Iterator[Case]:
    for fault in LIST_FAULTS:
        wrong = fault.how(setting.value)
        if len(wrong) != len(setting.value):
            detail = f"has {len(wrong)} entries for {len(setting.value)} layers"
            yield setting_case(workspace, GROUP, fault.name, setting, fault.how, detail, str(len(wrong)))
        elif wrong != setting.value:
            detail = f"ends with {wrong[-1]!r}, not {setting.value[-1]!r}"
            yield setting_case(workspace, GROUP, fault.name, setting, fault.how, detail, UNKNOWN, UNKNOWN_LETTER)


def _text_cases(workspace: CaseWorkspace, name: str) -> Iterator[Case]:
    config = workspace.structure.config
    names = (name, "config")
    if isinstance(known := config.get("model_type"), str):
        write = workspace.writer(lambda: {name: dump({**config, "model_type": UNKNOWN})})
        description = f"model_type is {UNKNOWN!r}, not {known!r}"
        words = ("model_type", "model type")
        yield Case(GROUP, MODEL_TYPE.name, "model_type", description, write, words, (UNKNOWN,), role="model_type")
    sizes = [setting.name for setting in workspace.structure.settings if type(config.get(setting.name)) is int]
    if config:
        key = sizes[0] if sizes else min(config)
        first = config[key] + 1 if sizes else UNKNOWN
        write = workspace.writer(lambda: {name: dump(with_duplicate(config, key, first))})
        yield Case(GROUP, DUPLICATE.name, key, f"{name} has {key} twice, first as {first}", write, (*names, key))
    for fault in TEXT_FAULTS:
        write = workspace.writer(_rewriting(name, fault.how, config))
        yield Case(GROUP, fault.name, name, f"in {name}, {fault.summary}", write, names)


def _rewriting(name: str, change: Callable[[bytes], bytes], config: Any) -> Callable[[], Changes]:
    return lambda: {name: change(dump(config))}
