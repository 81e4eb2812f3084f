"""Forms that store the same tensors under other names."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from pytest_ckptguard.checkpoints.builders.transformers_source import source_of
from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    MustMatch,
    Restatement,
)
from pytest_ckptguard.checkpoints.faults.changes import name_change, skipped_for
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
_LANGUAGE_MODEL = "language_model."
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
        yield Change(renaming(workspace, names), target, name_change(names), MustMatch(Restatement("names")))


def _other_endings(old_names: dict[str, str], workspace: CaseWorkspace) -> Iterator[Change]:
    endings = {**old_names, **{old: new for new, old in old_names.items()}}
    pattern = re.compile(rf"(?<![^.])({'|'.join(map(re.escape, endings))})$")
    if is_like_transformers(workspace.structure.config):
        yield from _renamed(workspace, lambda name: pattern.sub(lambda found: endings[found[0]], name))


def _other_prefix(workspace: CaseWorkspace) -> Iterator[Change]:
    config, names = workspace.structure.config, workspace.structure.tensors
    # A model of several models has a prefix for each.
    has_parts = any(isinstance(value, dict) and is_like_transformers(value) for value in config.values())
    if has_parts or not names or not is_like_transformers(config):
        return
    source = source_of(config.get("model_type"))
    prefix, count = Counter(name.partition(".")[0] for name in names).most_common(1)[0]
    is_usual = prefix in (config.get("model_type"), "model", "transformer")
    # The prefix stands before the embedding too, and a list of layers does not.
    has_outer_embedding = any(
        name.startswith(("embed", "wte.", "shared.")) for name in names if "embed_out" not in name
    )
    is_prefix = not has_outer_embedding and (is_usual or not f"{prefix}.".startswith(_BASE_MODULES))
    is_named = isinstance(config.get("model_type"), str)
    if 2 * count > len(names) and is_prefix and (is_usual or is_named):
        why = "" if (prefix == source.prefix if source.prefix else is_usual) else source.why_unsure
        changes = _renamed(workspace, lambda name: name.removeprefix(f"{prefix}."), "removed")
    elif is_named and all(name.startswith(_BASE_MODULES) for name in names):
        added = f"{source.prefix or 'model'}."
        why = "" if source.prefix and not any(name.startswith(added) for name in names) else source.why_unsure
        changes = _renamed(workspace, added.__add__, "added")
    else:
        return
    yield from (skipped_for(why, change) for change in changes)


def _language_prefix(workspace: CaseWorkspace) -> Iterator[Change]:
    """A loader that moves a language model under this prefix must leave alone the names that are there already."""

    def moved(name: str) -> str:
        if name.startswith(f"model.{_LANGUAGE_MODEL}"):
            return name.replace(f"model.{_LANGUAGE_MODEL}", f"{_LANGUAGE_MODEL}model.", 1)
        return _LANGUAGE_MODEL + name if is_alone or name.startswith("lm_head.") else name

    names = workspace.structure.tensors
    is_alone = "model.embed_tokens.weight" in names
    if is_alone or f"model.{_LANGUAGE_MODEL}embed_tokens.weight" in names:
        # A loader may take the prefix for a sign of a converter's other conventions, so no difference is a proof.
        expected = MustMatch(Restatement("convention"))
        yield from (change._replace(expected=expected) for change in _renamed(workspace, moved))


def _wrapped(workspace: CaseWorkspace) -> Iterator[Change]:
    """A training script saves what it has. The libraries unwrap a model first, and match no name in such a file."""
    stored = workspace.layout.format
    if workspace.structure.config.keys() & _WRITTEN_BY_A_LIBRARY:
        return
    is_nested = isinstance(stored, TorchSaved) and not stored.shardable and _is_module_state(stored)
    for prefix in ("module.", "_orig_mod.") if stored.shardable or is_nested else ():
        if not any(name.startswith((prefix, "base_model.")) for name in stored.tensors):
            names = {name: prefix + name for name in stored.tensors}
            yield Change(renaming(workspace, names), prefix[:-1], name_change(names), MustMatch(Restatement("names")))
    if isinstance(stored, TorchSaved) and stored.shardable:
        write = workspace.writer(lambda: workspace.layout.placed(stored.with_node({"state_dict": stored.node})))
        yield Change(
            write, "state_dict", f"{stored.file.name} holds one key, state_dict", MustMatch(Restatement("names"))
        )


def _unwrapped(workspace: CaseWorkspace) -> Iterator[Change]:
    stored = workspace.layout.format
    if isinstance(stored, TorchSaved) and not stored.shardable and _is_module_state(stored):
        # Anything but a count or a version, such as a config, may be something that the model needs.
        others = {key: value for key, value in stored.root.items() if value is not stored.node}
        if len(others) < len(stored.root) and all(type(v) is int or "version" in str(k) for k, v in others.items()):
            write = workspace.writer(lambda: workspace.layout.placed(stored.files_with(stored.node)))
            detail = f"{stored.file.name} no longer has {', '.join(map(str, stored.root))}"
            yield Change(write, detail=detail, expected=MustMatch(Restatement("tensors")))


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
    Fault(
        "prefix",
        "the base model's prefix, such as `model.`, is removed or added",
        _other_prefix,
        "transformers, which saves a bare model without the prefix, as in GPT-2",
    ),
    Fault(
        "language-prefix",
        "the names of a language model begin with `language_model.`",
        _language_prefix,
        "MLX conversions of multimodal models, and transformers 4",
    ),
    Fault(
        "wrapped",
        "the names begin with `module.` or `_orig_mod.`, or lie under `state_dict`",
        _wrapped,
        "training scripts that save under DistributedDataParallel or `torch.compile`, and Lightning",
    ),
    Fault(
        "unwrapped",
        "the weights are the whole file, and not under a key such as `state_dict`",
        _unwrapped,
        "releases that keep only the weights of a training checkpoint",
    ),
    Fault(
        "denoiser-prefix",
        "the prefix `model.diffusion_model.` is removed or added",
        _diffusion_prefix,
        "single-file checkpoints of Stable Diffusion and its successors",
    ),
    Fault(
        "norm-names",
        "a `LayerNorm` has `gamma` and `beta`, or the reverse",
        partial(_other_endings, _OLD_NORM_NAMES),
        "models that were converted from TensorFlow, such as the first BERT",
    ),
    Fault(
        "weight-norm-names",
        "a weight norm has `weight_g` and `weight_v`, or the reverse",
        partial(_other_endings, _OLD_WEIGHT_NORM_NAMES),
        "PyTorch, whose older weight norm has these names, as in wav2vec 2.0",
    ),
)
