"""The groups ``header`` and ``index``, and the part of ``valid``, whose rules each format brings with it."""

from collections.abc import Iterator
from pathlib import Path

from pytest_ckptguard.faults.case import Case
from pytest_ckptguard.faults.file import spare_weights
from pytest_ckptguard.formats import sharded
from pytest_ckptguard.formats.base import Edit, Rule
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.workspace import CaseWorkspace


def rule_cases(workspace: CaseWorkspace, group: str) -> Iterator[Case]:
    has_lost: set[str] = set()
    for rule, edit in workspace.layout.format.edits(group):
        if edit.loses:
            if rule.name in has_lost or not workspace.structure.needs_any(edit.loses):
                continue
            has_lost.add(rule.name)
        yield _case(workspace, group, rule, edit)


def resharded(workspace: CaseWorkspace) -> CaseWorkspace | None:
    """A single file in a folder as shards with an index, where its format can be stored so."""
    layout = workspace.layout
    if not layout.is_folder or layout.format.is_index or sharded.reshard(layout.format) is None:
        return None

    def changes() -> Changes:
        return {**dict.fromkeys(spare_weights(layout)), **layout.placed(sharded.reshard(layout.format) or {})}

    return workspace.in_other_form(changes)


def _case(workspace: CaseWorkspace, group: str, rule: Rule, edit: Edit) -> Case:
    layout = workspace.layout

    def write(folder: Path) -> Path:
        format_folder = (workspace.root_in(folder) / layout.name_of("file")).parent
        return workspace.write(folder, layout.placed(edit.build(format_folder)))

    description = f"{rule.summary}: {edit.detail}" if edit.detail else rule.summary
    names = (*edit.names, *layout.format.files)
    return Case(group, rule.name, edit.target, description, write, names, edit.values, os_errors=edit.os_errors)
