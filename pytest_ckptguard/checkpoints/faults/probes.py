"""Checkpoints that show whether a loader's result depends on a tensor."""

from collections.abc import Collection

from pytest_ckptguard.checkpoints.faults.tensors import replacing
from pytest_ckptguard.checkpoints.parts.probes import changed_tensor
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace, Writer


def changed(workspace: CaseWorkspace, names: Collection[str]) -> Writer:
    """Write a valid checkpoint in which these tensors, and those tied to them, have other finite values."""
    ties = workspace.structure.ties
    chosen = {ties.get(name, name) for name in names}
    tensors = workspace.layout.format.tensors
    return replacing(
        workspace, {name: changed_tensor(tensors[name]) for name in tensors if ties.get(name, name) in chosen}
    )


def removed(workspace: CaseWorkspace, name: str) -> Writer:
    """Write the checkpoint without this tensor."""
    return replacing(workspace, {name: None})
