"""Plans the cases of a group for a checkpoint, from the faults of any format and the rules of its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pytest_ckptguard.faults import config, file, tensors, valid
from pytest_ckptguard.faults.case import Case, Fault, Plan
from pytest_ckptguard.formats.base import Edit
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.sharded import reshard
from pytest_ckptguard.workspace import CaseWorkspace


class Group(NamedTuple):
    """The faults of a group that apply to every format, and the function that makes their cases."""

    faults: Sequence[Fault]
    cases: Callable[[CaseWorkspace, bool], Iterable[Case]]
    why_empty: str = "every tensor is a known buffer, or half of a tied pair"


_NO_FLOATS = "the checkpoint has no float weights"
_QUANTISED = f"{_NO_FLOATS}, or its config says that it is quantised"
_NO_SIZES = "the tensors confirm none of the config's sizes (`ckptguard faults` lists the fields)"
GROUPS = {
    "tensor-shape": Group(tensors.SHAPE_FAULTS, tensors.shape_cases),
    "tensor-missing": Group((tensors.TENSOR, tensors.LAYER), tensors.missing_cases),
    "tensor-dtype": Group([tensors.INTEGER], tensors.dtype_cases, _QUANTISED),
    "tensor-values": Group(tensors.VALUE_FAULTS, tensors.value_cases, _NO_FLOATS),
    "config": Group(config.FAULTS, config.cases, "the config has none of the fields that `ckptguard faults` lists"),
    "config-absent": Group((config.NULL, config.ABSENT), config.absent_cases, _NO_SIZES),
    "file": Group(file.FAULTS, file.cases),
    "valid": Group(valid.VARIANTS, valid.cases),
}


# Ids that earlier releases gave to checkpoints which the reference readers take, or which were not valid.
_WITHDRAWN = ("header/data-long:", "header/member-twice:")


def plan(
    workspace: CaseWorkspace,
    group: str,
    exhaustive: bool = False,
    edition: int = 1,
    references: Mapping[str, Path] | None = None,
    parts: Sequence[Any] = (),
) -> Plan:
    """List the cases of ``group``, up to those of ``edition``. No case is built until it is written."""
    layout = workspace.layout
    if group == "index" and layout.is_folder and not layout.format.is_index and reshard(layout.format):
        shards = workspace.in_other_form(partial(_resharded, workspace))
        why = f"the loader does not take {layout.format.file.name} resharded, with an index"
        return Plan(_cases(shards, group, exhaustive, edition), shards.write, why_optional=why)
    cases = _cases(workspace, group, exhaustive, edition)
    return Plan(cases, workspace.write, why_empty="" if cases else _why_empty(workspace, group))


def is_withdrawn(case_id: str) -> bool:
    """Whether an earlier release had this case, and it accused loaders that were right."""
    return case_id.startswith(_WITHDRAWN)


def _cases(workspace: CaseWorkspace, group: str, exhaustive: bool, edition: int) -> list[Case]:
    general = GROUPS[group].cases(workspace, exhaustive) if group in GROUPS else ()
    return [case for case in (*general, *_rule_cases(workspace, group)) if case.edition <= edition]


def _rule_cases(workspace: CaseWorkspace, group: str) -> Iterator[Case]:
    """The cases of the rules that the checkpoint's format brings with it."""
    has_lost: set[str] = set()
    for rule, edit in workspace.layout.format.edits(group):
        if edit.loses:
            if rule.name in has_lost or not workspace.structure.needs_any(edit.loses):
                continue
            has_lost.add(rule.name)
        description = f"{rule.summary}: {edit.detail}" if edit.detail else rule.summary
        names = (*edit.names, *workspace.layout.format.files)
        write = partial(_write_edit, workspace, edit)
        case = Case(group, rule.name, edit.target, description, write, names, edit.values)
        yield replace(case, os_errors=edit.os_errors, edition=rule.edition)


def _write_edit(workspace: CaseWorkspace, edit: Edit, folder: Path) -> Path:
    format_folder = (workspace.root_in(folder) / workspace.layout.name_of("file")).parent
    return workspace.write(folder, workspace.layout.placed(edit.build(format_folder)))


def _resharded(workspace: CaseWorkspace) -> Changes:
    layout = workspace.layout
    return {**dict.fromkeys(file.spare_weights(layout)), **layout.placed(reshard(layout.format) or {})}


def _why_empty(workspace: CaseWorkspace, group: str) -> str:
    layout = workspace.layout
    name, stored = layout.format.file.name, layout.format
    if group.startswith("config") and layout.config is None:
        return "the checkpoint has no config"
    if group.startswith("tensor") and not stored.tensors:
        return f"no tensor can be read from {name} ({stored.name})"
    if group == "index" and stored.shardable:
        return f"{name} has no index, and {'too few tensors' if layout.is_folder else 'no folder'} to be resharded"
    return GROUPS[group].why_empty if group in GROUPS else f"{name} ({stored.name}) has no {group} to damage"
