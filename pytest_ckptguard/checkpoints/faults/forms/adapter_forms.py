"""Forms of a LoRA adapter that add the same to its model."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pytest_ckptguard.checkpoints.faults.adapters import Module, modules_of
from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    MustMatch,
    Restatement,
)
from pytest_ckptguard.checkpoints.faults.changes import name_change, tensor_change
from pytest_ckptguard.checkpoints.faults.forms.restating import only_one_stores, restating, storing
from pytest_ckptguard.checkpoints.faults.tensors import renaming, replacing
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.json_text import without
from pytest_ckptguard.formats.tensor import Tensor

_FIRST_KEYS = {
    "base_model_name_or_path",
    "fan_in_fan_out",
    "inference_mode",
    "init_lora_weights",
    "lora_alpha",
    "lora_dropout",
    "task_type",
}
_KOHYA_PREFIXES = {"unet": "lora_unet_", "diffusion_model": "lora_unet_", "transformer": "lora_transformer_"}


def _plain_peft(workspace: CaseWorkspace) -> Config | None:
    """PEFT's config, if it gives every module the same rank and the scale ``lora_alpha / r``."""
    config = workspace.structure.config
    is_plain = not any(config.get(key) for key in ("rank_pattern", "alpha_pattern", "use_rslora", "target_parameters"))
    has_numbers = type(config.get("r")) is int and config["r"] > 0 and type(config.get("lora_alpha")) in (int, float)
    return config if is_plain and has_numbers and modules_of(workspace) else None


def _mapped(tensor: Tensor, shape: tuple[int, ...], change: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    return replace(tensor, shape=shape, content=lambda: change(tensor.array()).astype(tensor.dtype).tobytes())


def _with_rank(tensor: Tensor, axis: int, rank: int) -> Tensor:
    """A factor that is cut to this rank, or padded to it with zeros."""
    shape = (*tensor.shape[:axis], rank, *tensor.shape[axis + 1 :])
    kept = (*[slice(None)] * axis, slice(min(rank, tensor.shape[axis])))

    def change(values: np.ndarray) -> np.ndarray:
        resized = np.zeros(shape, values.dtype)
        resized[kept] = values[kept]
        return resized

    return _mapped(tensor, shape, change)


def _are_factors(down: Tensor, up: Tensor) -> bool:
    """Whether these are floats whose shapes agree on a rank."""
    return down.is_float and len(down.shape) > 1 and up.shape[1:2] == down.shape[:1]


def _are_all(workspace: CaseWorkspace, modules: list[Module]) -> bool:
    """Whether the adapter has no factors but those of these modules."""
    return sum("lora_" in name for name in workspace.structure.tensors) == 2 * len(modules)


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
        if has_more or not _are_factors(down, up):
            continue
        rank = 2 * down.shape[0]
        changed = {**tensors, module.down: _with_rank(down, 0, rank), module.up: _with_rank(up, 1, rank)}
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
        detail = f"{module.name} has the rank {rank}, not {rank // 2}"
        yield Change(workspace.writer(changes), module.name, detail, MustMatch(restatement))


def _patterned(key: str, pattern_key: str) -> Callable[[CaseWorkspace], Iterator[Change]]:
    def changes(workspace: CaseWorkspace) -> Iterator[Change]:
        peft, modules = _plain_peft(workspace), modules_of(workspace)
        if peft and _are_all(workspace, modules):
            pattern = {module.pattern: peft[key] for module in modules}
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
    is_all = _are_all(workspace, modules)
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
        yield storing(workspace, dict.fromkeys(ranks), restatement, control=control)


def _stored_alphas(workspace: CaseWorkspace) -> Iterator[Change]:
    stored, modules = workspace.layout.format, modules_of(workspace)
    if modules and not _has_scale_elsewhere(workspace) and not any(m.alpha in stored.tensors for m in modules):
        ranks = {m.alpha: Tensor.of(np.array(stored.tensors[m.down].shape[0], np.float32)) for m in modules}
        yield storing(workspace, ranks, only_one_stores(ranks.values()))


def _both_patterns(workspace: CaseWorkspace) -> Iterator[Change]:
    """A module's rank and its alpha are looked up apart, so one key may match more modules than the other."""
    peft, modules = _plain_peft(workspace), modules_of(workspace)
    if peft and _are_all(workspace, modules):
        ranks = {module.pattern.rpartition(".")[2]: peft["r"] for module in modules}
        alphas = {module.pattern: peft["lora_alpha"] for module in modules}
        config = {**peft, "lora_alpha": 2 * peft["lora_alpha"], "rank_pattern": ranks, "alpha_pattern": alphas}
        yield restating(workspace, config, of="names")


def _rank_one(workspace: CaseWorkspace) -> Iterator[Change]:
    """The control keeps its ranks, and has zeros in all of them but the first."""
    tensors, modules, peft = workspace.structure.tensors, modules_of(workspace), _plain_peft(workspace)
    control, form = dict(tensors), dict(tensors)
    for module in modules:
        down, up, alpha = tensors[module.down], tensors[module.up], tensors.get(module.alpha)
        if not (_are_factors(down, up) and down.shape[0] > 1):
            return
        for name, axis in ((module.down, 0), (module.up, 1)):
            form[name] = _with_rank(tensors[name], axis, 1)
            control[name] = _with_rank(form[name], axis, down.shape[0])
        if alpha:
            smaller = np.asarray(alpha.array() / down.shape[0]).astype(alpha.dtype)
            if not np.array_equal(smaller.astype(np.float64) * down.shape[0], alpha.array().astype(np.float64)):
                return
            form[module.alpha] = Tensor.of(smaller)
    alphas = [each[m.alpha] for m in modules for each in (control, form) if m.alpha in each]
    if not modules or len(tensors) != 2 * len(modules) + len(alphas) // 2:
        return
    if peft and not alphas and peft["lora_alpha"] % peft["r"] == 0:
        changes = partial(
            workspace.layout.with_config, peft | {"r": 1, "lora_alpha": peft["lora_alpha"] // peft["r"]}, form
        )
    elif not workspace.structure.config and (len(alphas) == 2 * len(modules) or not _has_scale_elsewhere(workspace)):
        changes = partial(workspace.layout.with_tensors, form)
    else:
        return
    detail, expected = tensor_change(tensors, form), MustMatch(only_one_stores(alphas))
    yield Change(workspace.writer(changes), "", detail, expected, control=replacing(workspace, control))


def _older_config(workspace: CaseWorkspace) -> Iterator[Change]:
    config = workspace.structure.config
    # 0 is a value: `layers_to_transform` names the first layer so.
    unset = [key for key in config.keys() - _FIRST_KEYS if config[key] is False or config[key] in (None, {})]
    if "peft_type" in config and unset and modules_of(workspace):
        yield restating(workspace, without(config, *unset), of="names")


def _kohya_names(workspace: CaseWorkspace) -> Iterator[Change]:
    tensors = workspace.structure.tensors
    names: dict[str, str] = {}
    for module in modules_of(workspace):
        component, _, path = module.name.partition(".")
        if component in _KOHYA_PREFIXES:
            flat = _KOHYA_PREFIXES[component] + path.replace(".", "_")
            names |= {module.down: f"{flat}.lora_down.weight", module.up: f"{flat}.lora_up.weight"}
            names |= {module.alpha: f"{flat}.alpha"} if module.alpha in tensors else {}
    if names and len(set(names.values())) == len(tensors) and not _has_scale_elsewhere(workspace):
        yield Change(renaming(workspace, names), detail=name_change(names), expected=MustMatch(Restatement("names")))


FORMS = (
    Fault(
        "lora-padded",
        "one module of an adapter is padded with zeros to twice the rank",
        _padded_rank,
        "adapters whose modules have different ranks, as tools that resize or merge them write",
    ),
    Fault(
        "lora-rank-pattern",
        "`rank_pattern` overrides `r` for every module",
        _patterned("r", "rank_pattern"),
        "PEFT, for adapters with a rank for each module",
    ),
    Fault(
        "lora-alpha-pattern",
        "`alpha_pattern` overrides `lora_alpha` for every module",
        _patterned("lora_alpha", "alpha_pattern"),
        "PEFT, for adapters with an alpha for each module",
    ),
    Fault(
        "lora-rank-stabilised",
        "`use_rslora` is true, with the alpha that gives the same scale",
        _rank_stabilised,
        "PEFT, for rank-stabilised LoRA",
    ),
    Fault(
        "lora-targets",
        "`target_modules` is a regular expression, or lists whole paths",
        _other_targets,
        "PEFT, which saves `target_modules` as it was given",
    ),
    Fault(
        "lora-no-alpha",
        "each `.alpha` equals its rank, and is left out",
        _no_alphas,
        "diffusers, and trainers that store no alpha",
    ),
    Fault("lora-stored-alpha", "each module has an `.alpha` that equals its rank", _stored_alphas, "kohya's scripts"),
    Fault(
        "lora-both-patterns",
        "`rank_pattern` has short names, and `alpha_pattern` whole paths",
        _both_patterns,
        "PEFT, which saves both patterns as they were given",
    ),
    Fault("lora-rank-one", "every module has the rank 1", _rank_one, "trainers of very small adapters"),
    Fault(
        "lora-older-config",
        "the options that later versions of PEFT added are unset, and left out",
        _older_config,
        "earlier versions of PEFT",
    ),
    Fault(
        "lora-kohya-names",
        "the names are those of kohya's scripts, such as `lora_unet_*.lora_down`",
        _kohya_names,
        "kohya's scripts, and so most adapters of image models",
    ),
)
