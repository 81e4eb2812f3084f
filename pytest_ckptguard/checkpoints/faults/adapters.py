"""The modules and the faults of a LoRA adapter, as PEFT, diffusers and kohya's scripts store one."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    MustRefuse,
)
from pytest_ckptguard.checkpoints.faults.tensors import renaming
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace

PEFT_PREFIX = "base_model.model."
_DOWN = re.compile(r"(.+?)\.(lora_A|lora_down|lora\.down)\.weight")
_UP = {"lora_A": "lora_B", "lora_down": "lora_up", "lora.down": "lora.up"}


class Module(NamedTuple):
    """A module that is adapted, with the names of its two factors."""

    name: str
    down: str
    up: str

    @property
    def alpha(self) -> str:
        return f"{self.name}.alpha"

    @property
    def pattern(self) -> str:
        """The key for this module in PEFT's `rank_pattern` and `alpha_pattern`."""
        return self.name.removeprefix(PEFT_PREFIX)


def modules_of(workspace: CaseWorkspace) -> list[Module]:
    tensors = workspace.structure.tensors
    found = (Module(m[1], m[0], f"{m[1]}.{_UP[m[2]]}.weight") for m in map(_DOWN.fullmatch, sorted(tensors)) if m)
    return [module for module in found if module.up in tensors and not workspace.layout.format.holds_graph]


def _all_unmatched(workspace: CaseWorkspace) -> Iterator[Change]:
    modules = modules_of(workspace)
    if modules:
        level = "text_model." if "language_model" in modules[0].name else "language_model."
        head = PEFT_PREFIX if modules[0].name.startswith(PEFT_PREFIX) else ""
        names = {name: f"{head}{level}{name.removeprefix(head)}" for name in workspace.structure.tensors}
        called = (level[:-1], "lora", "adapter", "match", "missing", "unexpected")
        yield Change(renaming(workspace, names), expected=MustRefuse(called), detail=f"each has `{level}` in it")


def _one_unmatched(workspace: CaseWorkspace) -> Iterator[Change]:
    for module in modules_of(workspace)[1:][-1:]:
        own = [name for name in workspace.structure.tensors if name.startswith(f"{module.name}.")]
        names = {name: name.replace(module.name, f"{module.name}_unknown", 1) for name in own}
        yield Change(renaming(workspace, names), module.name, expected=MustRefuse((re.split(r"[.]", module.name)[-1],)))


def _dora_declared(workspace: CaseWorkspace) -> Iterator[Change]:
    config = workspace.structure.config
    if config.get("use_dora") is False and modules_of(workspace):
        write = workspace.writer(lambda: workspace.layout.with_config({**config, "use_dora": True}))
        yield Change(write, "use_dora", expected=MustRefuse(("dora", "magnitude")), role="use_dora")


FAULTS = (
    Fault("adapter-unmatched", "no name in an adapter matches a module of the model", _all_unmatched),
    Fault("module-unmatched", "one module of an adapter is not in the model", _one_unmatched),
    Fault("dora-declared", "an adapter declares DoRA, and stores no magnitudes", _dora_declared),
)
