"""Plans the cases of a group for a checkpoint, from the faults of any format and the rules of its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pytest_ckptguard.checkpoints.faults import (
    adapters,
    config,
    config_values,
    file,
    tensors,
    tokens,
    training_state,
    valid,
)
from pytest_ckptguard.checkpoints.faults.case import Case, Fault, Plan
from pytest_ckptguard.checkpoints.faults.forms import (
    adapter_forms,
    companion_forms,
    config_forms,
    file_forms,
    folder_forms,
    gguf_forms,
    head_forms,
    name_forms,
    rope_forms,
    tensor_forms,
    tie_forms,
)
from pytest_ckptguard.checkpoints.faults.groups import FORMS_GROUP, GROUPS, REFERENCES_GROUP, VALID_GROUP
from pytest_ckptguard.checkpoints.faults.references import cases as reference_cases
from pytest_ckptguard.checkpoints.parts.part import Kind, Part
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.base import Edit
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.sharded import reshard


class Section(NamedTuple):
    """Faults of one group that apply to every format, and the kind of part that they damage."""

    group: str
    kind: Kind
    faults: Sequence[Fault]
    # Gets a part's workspace, and whether to be exhaustive. Without it, each fault's ``how`` gives its changes.
    cases: Callable[[CaseWorkspace, bool], Iterable[Case]] | None = None
    moves_files: bool = False


SECTIONS = (
    Section("tensor-shape", Kind.TENSORS, tensors.SHAPE_FAULTS, tensors.shape_cases),
    Section("tensor-missing", Kind.TENSORS, tensors.MISSING_FAULTS, tensors.missing_cases),
    Section("tensor-dtype", Kind.TENSORS, [tensors.INTEGER], tensors.dtype_cases),
    Section("tensor-values", Kind.TENSORS, tensors.VALUE_FAULTS, tensors.value_cases),
    Section("config", Kind.CONFIG, config.FAULTS, config.cases),
    Section("config", Kind.SIDE_CONFIG, (), config.side_cases),
    Section("config-absent", Kind.CONFIG, (config.NULL, config.ABSENT), config.absent_cases),
    Section("config-values", Kind.CONFIG, config_values.FAULTS),
    Section("config-values", Kind.SIDE_CONFIG, config_values.SIDE_FAULTS),
    Section("config-values", Kind.TENSORS, adapters.FAULTS),
    Section("file", Kind.FILE, file.FAULTS, file.cases),
    Section("training-state", Kind.OPTIMIZER, training_state.FAULTS, training_state.cases),
    Section("tokens", Kind.CONFIG, tokens.FAULTS),
    Section("valid", Kind.CONFIG, valid.CONFIG_VARIANTS, valid.config_cases),
    Section("forms", Kind.FILE | Kind.TENSORS, file_forms.FORMS, moves_files=True),
    Section("forms", Kind.TENSORS, (*tensor_forms.FORMS, *name_forms.FORMS, *tie_forms.FORMS, *adapter_forms.FORMS)),
    Section(
        "forms",
        Kind.CONFIG,
        (*rope_forms.FORMS, *config_forms.FORMS, *gguf_forms.FORMS, *head_forms.FORMS, *companion_forms.FORMS),
    ),
    Section("forms", Kind.SIDE_CONFIG, [config_forms.TOKEN_ID_LIST]),
)
_NO_WEIGHTS = "every tensor is a known buffer, or half of a tied pair"
_WHY_EMPTY = {
    "tensor-shape": _NO_WEIGHTS,
    "tensor-missing": _NO_WEIGHTS,
    "tensor-dtype": "the checkpoint has no float weights, or its config says that it is quantised",
    "tensor-values": "the checkpoint has no float weights",
    "config": "the config has none of the fields that `ckptguard faults` lists",
    "config-absent": "the tensors confirm none of the config's sizes (`ckptguard faults` lists the fields)",
    "config-values": "the config has none of the fields that `ckptguard faults` lists",
    "training-state": "the loader reads no state of a PyTorch optimizer",
    "tokens": "the checkpoint has no token id and no tokenizer, or nothing gives the size of its vocabulary",
    "forms": "the checkpoint has no other form that is known to be the same model",
    "contents": "the checkpoint's format has no rules for other contents",
    "references": "the setting `references` matches nothing",
}
_views: WeakKeyDictionary[Part, CaseWorkspace] = WeakKeyDictionary()  # so that a part's structure is worked out once


def plan(
    workspace: CaseWorkspace,
    group: str,
    exhaustive: bool = False,
    references: Mapping[str, Path] | None = None,
    parts: Sequence[Part] = (),
) -> Plan:
    """List the cases of ``group`` for each of ``parts``. No case is built until it is written.

    With no parts, the checkpoint's main weights and its config are damaged.
    """
    parts = parts or [_whole(workspace)]
    if group == "index" and not any(Kind.INDEX in part.kind for part in parts):
        resharded = _resharded_plan(workspace, parts)
        if resharded:
            return resharded
    cases: list[Case] = []
    if group == VALID_GROUP:
        cases += valid.folder_cases(workspace)
    elif group == FORMS_GROUP:
        cases += [change.as_case(group, form) for form in folder_forms.FORMS for change in form.how(workspace, parts)]
    elif group == REFERENCES_GROUP:
        cases += reference_cases(workspace, references or {})
    for part in parts:
        cases += _part_cases(_view(workspace, part), part, group, exhaustive)
    return Plan(cases, workspace.write, why_empty="" if cases else _why_empty(workspace, parts, group))


def _whole(workspace: CaseWorkspace) -> Part:
    layout = workspace.layout
    kind = Kind.FILE | Kind.TENSORS | Kind.CONFIG | (Kind.INDEX if layout.format.is_index else Kind.FILE)
    return Part(layout.name_of(layout.format.file.name), kind, layout, is_default=True, has_bare_ids=True)


def _view(workspace: CaseWorkspace, part: Part) -> CaseWorkspace:
    if part.layout is workspace.layout:
        return workspace
    if part not in _views:
        _views[part] = workspace.with_layout(part.layout)
    return _views[part]


def _part_cases(view: CaseWorkspace, part: Part, group: str, exhaustive: bool) -> Iterator[Case]:
    """The part's cases, with its name in their ids."""
    cases: list[Case] = []
    for section in SECTIONS:
        if (
            section.group == group
            and section.kind in part.kind
            and not (section.moves_files and _has_earlier_step(part))
        ):
            cases += section.cases(view, exhaustive) if section.cases else _change_cases(view, section)
    if Kind.FILE in part.kind and not (group == "index" and part.ignores_index):
        cases += _rule_cases(view, group, part.has_bare_ids)
    listed = part.listed_names
    for case in cases:
        if not (case.target == part.file and _may_be_valid(case, part)):
            damages = case.target if case.target in listed else listed[0]
            yield replace(
                case,
                part=part.prefix_for(case.target),
                view=view,
                damages="" if GROUPS[group].is_valid else damages,
                needs_evidence=case.needs_evidence or part.needs_evidence,
            )


def _has_earlier_step(part: Part) -> bool:
    """Whether a loader that does not find the part's file may rightly turn to that of an earlier training step."""
    return part.is_optional and folder_forms.step_of(part.file) is not None


def _may_be_valid(case: Case, part: Part) -> bool:
    """Whether this damage to a part's main file leaves something that the loader may rightly take."""
    if part.ignores_index and case.group == "file":
        return True
    is_absent = case.fault in file.ABSENCES or (case.fault == "empty" and part.layout.has_yaml_config)
    return part.is_optional and is_absent


def _change_cases(view: CaseWorkspace, section: Section) -> Iterator[Case]:
    for fault in section.faults:
        for change in fault.how(view):
            yield change.as_case(section.group, fault)


def _rule_cases(view: CaseWorkspace, group: str, has_bare_ids: bool) -> Iterator[Case]:
    """The cases of the rules that the part's format brings with it."""
    layout = view.layout
    has_lost: set[str] = set()
    for rule, edit in layout.format.edits(group):
        if edit.loses:
            if rule.name in has_lost or not view.structure.needs_any(edit.loses):
                continue
            has_lost.add(rule.name)
        is_file = edit.target in layout.format.files and not has_bare_ids
        target = layout.name_of(edit.target) if is_file else edit.target
        description = f"{rule.summary}: {edit.detail}" if edit.detail else rule.summary
        names = edit.names if edit.names or edit.values else tuple(layout.format.files)
        case = Case(group, rule.name, target, description, partial(_write_edit, view, edit), names, edit.values)
        yield replace(case, os_errors=edit.os_errors)


def _write_edit(view: CaseWorkspace, edit: Edit, folder: Path) -> Path:
    format_folder = (view.root_in(folder) / view.layout.name_of("file")).parent
    return view.write(folder, view.layout.placed(edit.build(format_folder)))


def _resharded_plan(workspace: CaseWorkspace, parts: Sequence[Part]) -> Plan | None:
    """The ``index`` group of a checkpoint with no index: the first file that can be stored as shards stands in."""
    files = (part for part in parts if Kind.FILE | Kind.TENSORS in part.kind and part.layout.is_folder)
    part = next((part for part in files if not _has_earlier_step(part) and reshard(part.layout.format)), None)
    if part is None:
        return None
    layout = part.layout

    def changes() -> Changes:
        spare = set(file.spare_weights(layout)) - {name for other in parts for name in other.listed_names}
        return {**dict.fromkeys(sorted(spare)), **layout.placed(reshard(layout.format) or {})}

    shards = _view(workspace, part).in_other_form(changes)
    indexed = replace(part, kind=part.kind | Kind.INDEX, layout=shards.layout, is_optional=False)
    cases = _part_cases(shards, indexed, "index", exhaustive=False)
    kept = [replace(case, damages=part.name) for case in cases]
    why = f"the loader does not take {layout.format.file.name} resharded, with an index"
    return Plan(kept, shards.write, why_optional=why)


def _why_empty(workspace: CaseWorkspace, parts: Sequence[Part], group: str) -> str:
    layout = workspace.layout
    name, stored = layout.format.file.name, layout.format
    if group.startswith("config") and all(part.layout.config is None for part in parts):
        return "the checkpoint has no config" if layout.config is None else "the loader uses no config"
    if group.startswith("tensor") and not stored.tensors:
        return f"no tensor can be read from {name} ({stored.name})"
    if group == "index" and any(map(_has_earlier_step, parts)):
        return "the weights have no index, and if they were resharded the loader could turn to an earlier step"
    if group == "index" and stored.shardable:
        return f"{name} has no index, and {'too few tensors' if layout.is_folder else 'no folder'} to be resharded"
    return _WHY_EMPTY.get(group, f"{name} ({stored.name}) has no {group} to damage")
