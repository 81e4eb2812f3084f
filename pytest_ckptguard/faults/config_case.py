"""What the groups that change a config field have in common."""

from collections.abc import Callable, Mapping
from typing import Any

from pytest_ckptguard.faults.case import Case
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.json_text import without
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.model.config_ties import KeyPath, Setting
from pytest_ckptguard.workspace import CaseWorkspace

ABSENT = object()


def setting_case(
    workspace: CaseWorkspace,
    group: str,
    fault: str,
    setting: Setting,
    change: Callable[[Any], Any],
    detail: str,
    *values: str,
    tensors: Mapping[str, Tensor] | None = None,
) -> Case:
    """``change`` gets each statement of the setting, and returns its new value or ABSENT."""

    def changes() -> Changes:
        config = workspace.structure.config
        for path, value in setting.values.items():
            config = _with_value(config, path, change(value))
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


def _with_value(config: Config, path: KeyPath, value: Any) -> Config:
    key, rest = path[0], path[1:]
    if rest:
        return {**config, key: _with_value(config[key], rest, value)}
    return without(config, key) if value is ABSENT else {**config, key: value}
