"""Forms of a LoRA adapter that add the same to its model."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pytest_ckptguard.faults.adapters import modules_of
from pytest_ckptguard.faults.case import Change, Fault, Restatement
from pytest_ckptguard.faults.forms.restating import restating
from pytest_ckptguard.faults.tensors import replacing
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.workspace import CaseWorkspace


def _plain_peft(workspace: CaseWorkspace) -> Config | None:
    """PEFT's config, if it gives every module the same rank and the scale ``lora_alpha / r``."""
    config = workspace.structure.config
    is_plain = not any(config.get(key) for key in ("rank_pattern", "alpha_pattern", "use_rslora", "target_parameters"))
    has_numbers = type(config.get("r")) is int and config["r"] > 0 and type(config.get("lora_alpha")) in (int, float)
    return config if is_plain and has_numbers and modules_of(workspace) else None


def _mapped(tensor: Tensor, shape: tuple[int, ...], change: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    return replace(tensor, shape=shape, content=lambda: change(tensor.array()).astype(tensor.dtype).tobytes())


def _padded(tensor: Tensor, axis: int) -> Tensor:
    shape = (*tensor.shape[:axis], 2 * tensor.shape[axis], *tensor.shape[axis + 1 :])
    return _mapped(tensor, shape, lambda values: np.concatenate([values, np.zeros_like(values)], axis))


def _has_scale_elsewhere(workspace: CaseWorkspace) -> bool:
    """Whether a config or the file's metadata may hold an alpha or a rank that a form would have to follow."""
    layout = workspace.layout
    notes = f"{layout.config} {getattr(layout.format, 'metadata', '')}".lower()
    return "alpha" in notes or "rank" in notes or any(name.endswith("adapter_config.json") for name in layout.names)


def _padded_rank(workspace: CaseWorkspace) -> Iterator[Change]:
    tensors, modules, peft = workspace.structure.tensors, modules_of(workspace), _plain_peft(workspace)
    for module in dict.fromkeys(modules[:1] + modules[-1:]):
        down, up = tensors[module.down], tensors[module.up]
        has_more = sum(name.startswith(f"{module.name}.") for name in tensors) > 2 + (module.alpha in tensors)
        if has_more or not (down.is_float and len(down.shape) > 1 and up.shape[1:2] == down.shape[:1]):
            continue
        changed = {**tensors, module.down: _padded(down, 0), module.up: _padded(up, 1)}
        if peft and module.alpha not in tensors:
            ranks, alphas = ({module.pattern: 2 * peft[key]} for key in ("r", "lora_alpha"))
            changes = partial(
                workspace.layout.with_config, peft | {"rank_pattern": ranks, "alpha_pattern": alphas}, changed
            )
        elif module.alpha in tensors and not workspace.structure.config:
            changed[module.alpha] = _mapped(tensors[module.alpha], tensors[module.alpha].shape, lambda alpha: 2 * alpha)
            changes = partial(workspace.layout.with_tensors, changed)
        elif not _has_scale_elsewhere(workspace):  # with no alpha, the scale is 1
            changes = partial(workspace.layout.with_tensors, changed)
        else:
            continue
        stored = [each[module.alpha] for each in (tensors, changed) if module.alpha in each]
        restatement = Restatement("tensors", partial(map, Tensor.array, stored))
        yield Change(workspace.writer(changes), module.name, restatement=restatement)


def _patterned(key: str, pattern_key: str) -> Callable[[CaseWorkspace], Iterator[Change]]:
    def changes(workspace: CaseWorkspace) -> Iterator[Change]:
        peft = _plain_peft(workspace)
        if peft:
            pattern = {module.pattern: peft[key] for module in modules_of(workspace)}
            is_all = sum("lora_" in name for name in workspace.structure.tensors) == 2 * len(pattern)
            if is_all:
                yield restating(workspace, {**peft, key: 2 * peft[key], pattern_key: pattern}, of="names")

    return changes


def _rank_stabilised(workspace: CaseWorkspace) -> Iterator[Change]:
    peft = _plain_peft(workspace)
    if peft and peft["r"] > 1:
        alpha = peft["lora_alpha"] / math.sqrt(peft["r"])
        config = {**peft, "use_rslora": True, "lora_alpha": int(alpha) if alpha.is_integer() else alpha}
        yield restating(workspace, config, of="names")


def _other_targets(workspace: CaseWorkspace) -> Iterator[Change]:
    config, modules = workspace.structure.config, modules_of(workspace)
    is_all = sum("lora_" in name for name in workspace.structure.tensors) == 2 * len(modules)
    if config.get("target_modules") and modules and is_all and not config.get("layers_to_transform"):
        paths = [module.pattern for module in modules]
        spellings = {"regex": "|".join(map(re.escape, paths)), "paths": paths}
        for target, value in spellings.items():
            if value != config["target_modules"]:
                yield restating(workspace, {**config, "target_modules": value}, target=target)


def _no_alphas(workspace: CaseWorkspace) -> Iterator[Change]:
    tensors = workspace.structure.tensors
    modules = [
        module for module in modules_of(workspace) if module.alpha in tensors and tensors[module.alpha].size == 1
    ]
    if modules and not _has_scale_elsewhere(workspace):
        ranks = {
            m.alpha: np.full(tensors[m.alpha].shape, tensors[m.down].shape[0], tensors[m.alpha].dtype) for m in modules
        }
        is_stored = all(np.array_equal(rank, tensors[name].array()) for name, rank in ranks.items())
        control = None if is_stored else replacing(workspace, {name: Tensor.of(rank) for name, rank in ranks.items()})
        restatement = Restatement("tensors", ranks.values)
        yield Change(replacing(workspace, dict.fromkeys(ranks)), control=control, restatement=restatement)


FORMS = (
    Fault("lora-padded", "one module of an adapter is padded with zeros to twice the rank", _padded_rank, 2),
    Fault("lora-rank-pattern", "`rank_pattern` overrides `r` for every module", _patterned("r", "rank_pattern"), 2),
    Fault(
        "lora-alpha-pattern",
        "`alpha_pattern` overrides `lora_alpha` for every module",
        _patterned("lora_alpha", "alpha_pattern"),
        2,
    ),
    Fault(
        "lora-rank-stabilised", "`use_rslora` is true, with the alpha that gives the same scale", _rank_stabilised, 2
    ),
    Fault("lora-targets", "`target_modules` is a regular expression, or lists whole paths", _other_targets, 2),
    Fault("lora-no-alpha", "each `.alpha` equals its rank, and is left out", _no_alphas, 2),
)
