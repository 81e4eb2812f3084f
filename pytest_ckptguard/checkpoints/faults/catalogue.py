"""Plans the cases of a group for a checkpoint, from the faults of any format and the rules of its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from weakref import WeakKeyDictionary

from pytest_ckptguard.checkpoints.faults import (
    file,
)
from pytest_ckptguard.checkpoints.faults.case import (
    Case,
    MustMatch,
    MustRefuse,
    NoCases,
    Plan,
    Section,
    Subject,
    WholeSection,
    usual_expectation,
)
from pytest_ckptguard.checkpoints.faults.forms import folder_forms
from pytest_ckptguard.checkpoints.faults.groups import GROUPS
from pytest_ckptguard.checkpoints.parts.discovery import INDEX_UNREAD
from pytest_ckptguard.checkpoints.parts.part import Kind, Part
from pytest_ckptguard.checkpoints.parts.probes import as_junk
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.base import Edit
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.layout import CONFIG_SUFFIXES
from pytest_ckptguard.formats.sharded import reshard
from pytest_ckptguard.formats.sharded.rules import FAULTS_OF_SHARDS

_views: WeakKeyDictionary[Part, CaseWorkspace] = WeakKeyDictionary()  # so that a part's structure is worked out once


def sections_of(group: str) -> list[Section | WholeSection]:
    """Return the sections that a group's module declares for it."""
    module = GROUPS[group].module
    declared = import_module(f"{__package__}.{module}").SECTIONS if module else ()
    return [section for section in declared if section.group == group]


def plan(
    workspace: CaseWorkspace,
    group: str,
    exhaustive: bool = False,
    references: Mapping[str, Path] | None = None,
    parts: Sequence[Part] = (),
    has_token_ids: bool = False,
    project: Path | None = None,
) -> Plan:
    """List the cases of ``group`` for each of ``parts``. No case is built until it is written.

    With no parts, the checkpoint's main weights and its config are damaged.
    """
    parts = parts or [_whole(workspace)]
    if group == "index" and not any(Kind.INDEX in part.kind for part in parts):
        resharded = _resharded_plan(workspace, parts)
        if resharded:
            return resharded
    subject = Subject(workspace, parts, references or {}, has_token_ids, project)
    whole = (section for section in sections_of(group) if isinstance(section, WholeSection))
    try:
        cases = [case for section in whole for case in section.cases(subject)]
    except NoCases as reason:
        return Plan((), workspace.write, why_empty=str(reason))
    for part in parts:
        cases += _part_cases(_view(workspace, part), part, group, exhaustive)
    if has_token_ids:  # an output shows no number of the config, and the options try other values in their place
        cases = [case for case in cases if not (isinstance(case.expected, MustMatch) and case.expected.replaces)]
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
    for section in sections_of(group):
        if (
            isinstance(section, Section)
            and section.kind in part.kind
            and not (section.moves_files and _has_earlier_step(part))
        ):
            cases += section.cases(view, exhaustive) if section.cases else _change_cases(view, section)
    if Kind.FILE in part.kind and not (group == "index" and part.ignores_index):
        cases += _rule_cases(view, group)
    listed = part.listed_names
    for case in cases:
        if not (case.target == part.file and _may_be_valid(case, part)):
            damages = case.target if case.target in listed else listed[0]
            yield replace(
                case.needing_evidence() if part.needs_evidence else case,
                part=part.prefix_for(case.target),
                other_ids=tuple(f"{group}/{case.fault}:{each}".rstrip(":") for each in part.spellings(case.target)),
                view=view,
                damages="" if GROUPS[group].is_valid else damages,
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


def _rule_cases(view: CaseWorkspace, group: str) -> Iterator[Case]:
    """The cases of the rules that the part's format brings with it."""
    layout = view.layout
    has_lost: set[str] = set()
    for rule, edit in layout.format.edits(group):
        if edit.loses:
            if rule.name in has_lost or not view.structure.needs_any(edit.loses):
                continue
            has_lost.add(rule.name)
        target = layout.name_of(edit.target) if edit.target in layout.format.files else edit.target
        description = f"{rule.summary}: {edit.detail}" if edit.detail else rule.summary
        names = edit.names if edit.names or edit.values else tuple(layout.format.files)
        expected = (
            usual_expectation(group) if GROUPS[group].is_valid else MustRefuse(names, edit.values, edit.os_errors)
        )
        write = partial(_write_edit, view, edit)
        yield Case(group, rule.name, target, description, write, expected, published_by=rule.published_by)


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
    junk_index = shards.writer(partial(as_junk, indexed))
    index_faults = {case.id for case in kept if case.fault not in FAULTS_OF_SHARDS}
    return Plan(kept, shards.write, why_optional=why, junk_index=junk_index, index_faults=index_faults)


def _why_empty(workspace: CaseWorkspace, parts: Sequence[Part], group: str) -> str:
    needed = next((section.kind for section in sections_of(group) if isinstance(section, Section)), Kind.FILE)
    is_lacking = not GROUPS[group].is_valid and not any(needed in part.kind for part in parts)
    if is_lacking and needed is Kind.CONFIG:
        whole = workspace.layout
        if whole.config is None and not any(name.lower().endswith(CONFIG_SUFFIXES) for name in whole.names):
            return "the checkpoint has no config"
        return "no model's config is among the parts that are tried"
    layout = next((part.layout for part in parts if Kind.FILE in part.kind), None)
    if layout is None:
        return (not is_lacking and GROUPS[group].why_empty) or "no weights are among the parts that are tried"
    name, stored = layout.format.file.name, layout.format
    if is_lacking and needed is Kind.TENSORS:
        return f"no tensor can be read from {name} ({stored.name})"
    if group == "index" and any(part.ignores_index for part in parts):
        return INDEX_UNREAD
    if group == "index" and any(map(_has_earlier_step, parts)):
        return "the weights have no index, and if they were resharded the loader could turn to an earlier step"
    if group == "index" and stored.shardable:
        return f"{name} has no index, and {'too few tensors' if layout.is_folder else 'no folder'} to be resharded"
    return GROUPS[group].why_empty or f"{name} ({stored.name}) has no {group} to damage"
