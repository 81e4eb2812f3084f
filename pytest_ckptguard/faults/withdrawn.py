"""The ids that an earlier release gave to checkpoints which were no fault. A baseline may go on naming them."""

from pytest_ckptguard.faults.table import faults_of
from pytest_ckptguard.formats.gguf import ARCHITECTURE, Gguf
from pytest_ckptguard.formats.npz import Npz
from pytest_ckptguard.model.config_sizes import GGUF_TOKENS
from pytest_ckptguard.model.structure import ModelStructure
from pytest_ckptguard.model.tensor_names import is_buffer
from pytest_ckptguard.workspace import CaseWorkspace


def withdrawn_ids(workspace: CaseWorkspace, group: str) -> set[str]:
    """The withdrawn ids of ``group`` for this checkpoint. Some of them may never have been given."""
    stored, structure = workspace.layout.format, workspace.structure
    if group == "header" and isinstance(stored, Npz):
        return {f"header/{fault}:{name}" for fault in ("data-long", "member-twice") for name in stored.tensors}
    if group == "header" and isinstance(stored, Gguf):
        return {f"header/tensor-count-low:{stored.file.name}", f"header/name-too-long:{'ckptguard.':x<65}"}
    targets = []
    if group.startswith("tensor-"):
        targets = _optional_targets(structure, group)
    elif group in ("config", "config-absent") and GGUF_TOKENS in structure.config:
        targets = [f"{structure.config.get(ARCHITECTURE)}.vocab_size"]
    return {f"{group}/{fault.name}:{target}" for fault in faults_of(group) if fault.edition == 1 for target in targets}


def _optional_targets(structure: ModelStructure, group: str) -> list[str]:
    """The tensors and layers that a loader need not have, or whose shape is free."""
    names = [name for name, tensor in structure.tensors.items() if not is_buffer(name, len(tensor.shape))]
    if group != "tensor-missing":
        weights = set(structure.weights)
        return [name for name in names if name not in weights or structure.has_free_shape(name)]
    members = {name: [name] for name in names}
    for name in names:
        place = structure.places[name]
        if place.stack is not None:
            members.setdefault(f"{place.stack}{place.numbers[0]}", []).append(name)
    return [target for target, held in members.items() if not structure.needs_any(held)]
