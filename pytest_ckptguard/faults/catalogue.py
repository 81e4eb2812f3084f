"""Which cases a group has for a checkpoint."""

from pytest_ckptguard.faults import (
    config,
    config_absent,
    file,
    tensor_dtype,
    tensor_missing,
    tensor_shape,
    tensor_values,
    valid,
)
from pytest_ckptguard.faults.case import Plan
from pytest_ckptguard.faults.format_rules import resharded, rule_cases
from pytest_ckptguard.workspace import CaseWorkspace

# The groups that need nothing of a format but its tensors and files. Each module has GROUP, FAULTS and cases().
MODULES = {
    module.GROUP: module
    for module in (tensor_shape, tensor_missing, config, file, tensor_dtype, tensor_values, config_absent, valid)
}
_NOTHING_TO_DAMAGE = {
    "tensor-dtype": "the checkpoint has no float weights, or its config says that it is quantised",
    "tensor-values": "the checkpoint has no float weights",
    "config-absent": "the tensors confirm none of the config's sizes (`ckptguard faults` lists the fields)",
    "config": "the config has none of the fields that `ckptguard faults` lists",
}


def plan(workspace: CaseWorkspace, group: str, exhaustive: bool = False) -> Plan:
    """No case is built until it is written."""
    if group == "index" and (shards := resharded(workspace)):
        why = f"the loader does not take {workspace.layout.format.file.name} resharded, with an index"
        return Plan(list(rule_cases(shards, group)), shards.write, why_optional=why)
    cases = list(MODULES[group].cases(workspace, exhaustive) if group in MODULES else rule_cases(workspace, group))
    return Plan(cases, workspace.write, why_empty="" if cases else _why_empty(workspace, group))


def _why_empty(workspace: CaseWorkspace, group: str) -> str:
    layout = workspace.layout
    name, stored = layout.format.file.name, layout.format
    if group.startswith("config") and layout.config is None:
        return "the checkpoint has no config"
    if group.startswith("tensor") and not stored.tensors:
        return f"no tensor can be read from {name} ({stored.name})"
    if group == "index" and stored.shardable:
        return f"{name} has no index, and {'too few tensors' if layout.is_folder else 'no folder'} to be resharded"
    if group not in MODULES:
        return f"{name} ({stored.name}) has no {group} to damage"
    return _NOTHING_TO_DAMAGE.get(group, "every tensor is a known buffer, or half of a tied pair")
