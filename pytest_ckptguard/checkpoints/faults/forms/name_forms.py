"""Forms that store the same tensors under other names."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from pytest_ckptguard.checkpoints.builders.transformers_source import base_model_prefix
from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    MustMatch,
    Restatement,
)
from pytest_ckptguard.checkpoints.faults.config import is_like_transformers
from pytest_ckptguard.checkpoints.faults.tensors import renaming
from pytest_ckptguard.checkpoints.model.tensor_names import adapted_module
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.pytorch.container import TorchSaved

_OLD_NORM_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
_OLD_WEIGHT_NORM_NAMES = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}
_BASE_MODULES = (
    "embed",
    "encoder.",
    "pooler.",
    "layer",
    "norm.",
    "decoder.",
    "transformer.",
    "h.",
    "wte.",
    "wpe.",
    "ln_f.",
)
_DENOISER = "model.diffusion_model."
_TIME_EMBEDDINGS = ("time_in.", "time_embed.", "time_embedding.", "t_embedder.")
_WRITTEN_BY_A_LIBRARY = {"transformers_version", "_diffusers_version", "peft_type"}


def _renamed(workspace: CaseWorkspace, rename: Callable[[str], str], target: str = "") -> Iterator[Change]:
    stored = workspace.layout.format
    names = {name: rename(name) for name in stored.tensors}
    is_renamed = list(names.values()) != list(names) and len(set(names.values())) == len(names)
    # Inside nested mappings, a name is a path, and a new one would be laid out differently.
    is_flat = stored.shardable or not isinstance(stored, TorchSaved)
    if is_renamed and is_flat and not stored.holds_graph:
        yield Change(renaming(workspace, names), target, expected=MustMatch(Restatement("names")))


def _other_endings(old_names: dict[str, str], workspace: CaseWorkspace) -> Iterator[Change]:
    endings = {**old_names, **{old: new for new, old in old_names.items()}}
    pattern = re.compile(rf"(?<![^.])({'|'.join(map(re.escape, endings))})$")
    if is_like_transformers(workspace.structure.config):
        yield from _renamed(workspace, lambda name: pattern.sub(lambda found: endings[found[0]], name))


def _other_prefix(workspace: CaseWorkspace) -> Iterator[Change]:
    config, names = workspace.structure.config, workspace.structure.tensors
    # A model of several models has a prefix for each.
    has_parts = any(isinstance(value, dict) and is_like_transformers(value) for value in config.values())
    if has_parts or not is_like_transformers(config):
        return
    kind = str(config.get("model_type"))
    known = base_model_prefix(kind)
    for prefix in [known] if known else dict.fromkeys([kind, "model", "transformer"]):
        inside = [name for name in names if name.startswith(f"{prefix}.")]
        if 2 * len(inside) > len(names):
            yield from _renamed(workspace, partial(re.sub, rf"^{re.escape(prefix)}\.", ""), "removed")
        elif known and not inside and all(name.startswith(_BASE_MODULES) for name in names):
            yield from _renamed(workspace, f"{prefix}.".__add__, "added")


def _wrapped(workspace: CaseWorkspace) -> Iterator[Change]:
    """A training script saves what it has. The libraries unwrap a model first, and match no name in such a file."""
    stored = workspace.layout.format
    if workspace.structure.config.keys() & _WRITTEN_BY_A_LIBRARY:
        return
    is_nested = isinstance(stored, TorchSaved) and not stored.shardable and _is_module_state(stored)
    for prefix in ("module.", "_orig_mod.") if stored.shardable or is_nested else ():
        if not any(name.startswith((prefix, "base_model.")) for name in stored.tensors):
            write = renaming(workspace, {name: prefix + name for name in stored.tensors})
            yield Change(write, prefix[:-1], expected=MustMatch(Restatement("names")))
    if isinstance(stored, TorchSaved) and stored.shardable:
        write = workspace.writer(lambda: workspace.layout.placed(stored.with_node({"state_dict": stored.node})))
        yield Change(write, "state_dict", expected=MustMatch(Restatement("names")))


def _unwrapped(workspace: CaseWorkspace) -> Iterator[Change]:
    stored = workspace.layout.format
    if isinstance(stored, TorchSaved) and not stored.shardable and _is_module_state(stored):
        # Anything but a count or a version, such as a config, may be something that the model needs.
        others = {key: value for key, value in stored.root.items() if value is not stored.node}
        if len(others) < len(stored.root) and all(type(v) is int or "version" in str(k) for k, v in others.items()):
            write = workspace.writer(lambda: workspace.layout.placed(stored.files_with(stored.node)))
            yield Change(write, expected=MustMatch(Restatement("tensors")))


def _is_module_state(stored: TorchSaved) -> bool:
    """Whether the tensors are one flat mapping inside another, with names as a module gives them."""
    is_flat = (
        isinstance(stored.root, dict) and isinstance(stored.node, dict) and list(stored.node) == list(stored.tensors)
    )
    return is_flat and any(name.endswith(".weight") for name in stored.tensors)


def _diffusion_prefix(workspace: CaseWorkspace) -> Iterator[Change]:
    """A denoiser is published with its own names, and with those that it has in a whole pipeline's file."""
    names = workspace.structure.tensors
    is_denoiser = any(name.removeprefix(_DENOISER).startswith(_TIME_EMBEDDINGS) for name in names)
    if is_denoiser and not workspace.structure.config and not any(map(adapted_module, names)):
        if all(name.startswith(_DENOISER) for name in names):
            yield from _renamed(workspace, lambda name: name.removeprefix(_DENOISER), "removed")
        elif not any(name.startswith(_DENOISER) for name in names):
            yield from _renamed(workspace, _DENOISER.__add__, "added")


FORMS = (
    Fault("prefix", "the base model's prefix, such as `model.`, is removed or added", _other_prefix),
    Fault("wrapped", "the names begin with `module.` or `_orig_mod.`, or lie under `state_dict`", _wrapped),
    Fault("unwrapped", "the weights are the whole file, and not under a key such as `state_dict`", _unwrapped),
    Fault("denoiser-prefix", "the prefix `model.diffusion_model.` is removed or added", _diffusion_prefix),
    Fault(
        "norm-names", "a `LayerNorm` has `gamma` and `beta`, or the reverse", partial(_other_endings, _OLD_NORM_NAMES)
    ),
    Fault(
        "weight-norm-names",
        "a weight norm has `weight_g` and `weight_v`, or the reverse",
        partial(_other_endings, _OLD_WEIGHT_NORM_NAMES),
    ),
)
