"""Forms that store the same model as other tensors: in other dtypes, under other names, tied, or with buffers."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pytest_ckptguard.faults.case import Change, Fault, Restatement
from pytest_ckptguard.faults.config import is_like_transformers
from pytest_ckptguard.faults.tensors import is_quantised, renaming, replacing
from pytest_ckptguard.faults.tied_head import HEAD, TiedHead
from pytest_ckptguard.formats.content import chunks
from pytest_ckptguard.formats.gguf import Gguf
from pytest_ckptguard.formats.pytorch.container import TorchSaved
from pytest_ckptguard.formats.tensor import Array, Tensor, dtype_named
from pytest_ckptguard.model.config_fields import HEAD_SIZE, HEADS, HIDDEN
from pytest_ckptguard.model.tensor_names import is_buffer
from pytest_ckptguard.model.transformers_source import base_model_prefix
from pytest_ckptguard.workspace import CaseWorkspace

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_OLD_NORM_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
_OLD_WEIGHT_NORM_NAMES = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}
_BASE_MODULES = ("embed", "encoder.", "pooler.", "layer", "norm.", "transformer.", "h.", "wte.", "wpe.", "ln_f.")
_WRITTEN_BY_A_LIBRARY = {"transformers_version", "_diffusers_version", "peft_type"}
_COMPUTED_BUFFERS = ("inv_freq", "position_ids", "masked_bias", "num_batches_tracked", "attn.bias", "attention.bias")


def _mapped(tensor: Tensor, dtype: str, change: Callable[[Array], Array] = np.asarray) -> Tensor:
    """The tensor with ``change`` applied to its values, a block at a time, and then cast to ``dtype``."""

    def content() -> Iterator[bytes]:
        for values in _blocks(tensor):
            yield change(values).astype(dtype_named(dtype)).tobytes()

    return replace(tensor, dtype=dtype_named(dtype), content=content)


def _blocks(tensor: Tensor) -> Iterator[Array]:
    rest = b""
    for chunk in chunks(tensor.content()):
        data = rest + chunk
        values = np.frombuffer(data, tensor.dtype, len(data) // tensor.dtype.itemsize)
        rest = data[values.nbytes :]
        yield values.astype(np.float32) if values.itemsize < 4 else values


def _rounded(values: Array) -> Array:
    """The nearest values toward zero that both 16-bit floats hold exactly."""
    rounded: Array = np.clip(values, -(2.0**15), 2.0**15).astype(np.float32, copy=False)
    bits = rounded.view(np.uint32)  # changed in place, as a real model has many values
    bits &= 0xFFFF0000
    bits[np.abs(rounded) < 2.0**-14] = 0
    return rounded


def _other_dtypes(workspace: CaseWorkspace) -> Iterator[Change]:
    stored, structure = workspace.layout.format, workspace.structure
    if stored.holds_graph or is_quantised(structure.config):
        return
    # A scalar is an alpha or a scale. llama.cpp computes with vectors only in float32, and with nothing in float64.
    least_rank, offered = (2, _DTYPES[:-1]) if isinstance(stored, Gguf) else (1, _DTYPES)
    chosen = {name: stored.tensors[name] for name in structure.weights}
    chosen = {name: t for name, t in chosen.items() if t.type_name in _DTYPES and len(t.shape) >= least_rank}
    is_exact = all(np.array_equal(_rounded(values), values) for t in chosen.values() for values in _blocks(t))
    rounded = {name: _mapped(tensor, tensor.type_name, _rounded) for name, tensor in chosen.items()}
    control = None if is_exact else replacing(workspace, dict(rounded))
    forms = {dtype: dict.fromkeys(chosen, dtype) for dtype in offered}
    forms["mixed"] = {name: "bfloat16" if len(t.shape) > 1 else "float32" for name, t in chosen.items()}
    seen = [{name: tensor.type_name for name, tensor in chosen.items()}]
    for target, dtypes in forms.items():
        cast = {name: _mapped(chosen[name], dtype, _rounded) for name, dtype in dtypes.items()}
        if dtypes not in seen and all(stored.can_store(name, tensor) for name, tensor in cast.items()):
            yield Change(replacing(workspace, dict(cast)), target, control=control, restatement=Restatement("dtypes"))
        seen.append(dtypes)


def _renamed(workspace: CaseWorkspace, rename: Callable[[str], str], target: str = "") -> Iterator[Change]:
    stored = workspace.layout.format
    names = {name: rename(name) for name in stored.tensors}
    is_renamed = list(names.values()) != list(names) and len(set(names.values())) == len(names)
    # Inside nested mappings, a name is a path, and a new one would be laid out differently.
    is_flat = stored.shardable or not isinstance(stored, TorchSaved)
    if is_renamed and is_flat and not stored.holds_graph:
        yield Change(renaming(workspace, names), target, restatement=Restatement("names"))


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
    if not stored.shardable or workspace.structure.config.keys() & _WRITTEN_BY_A_LIBRARY:
        return
    for prefix in ("module.", "_orig_mod."):
        if not any(name.startswith((prefix, "base_model.")) for name in stored.tensors):
            yield from _renamed(workspace, prefix.__add__, prefix[:-1])
    if isinstance(stored, TorchSaved):
        write = workspace.writer(lambda: workspace.layout.placed(stored.with_node({"state_dict": stored.node})))
        yield Change(write, "state_dict", restatement=Restatement("names"))


def _other_ties(workspace: CaseWorkspace) -> Iterator[Change]:
    model = TiedHead.of(workspace)
    if model is None:
        return
    embedding = model.embedding
    restatement = Restatement("tensors")
    forms = {
        "head-omitted": model.writer(is_tied=True, head=None),
        "head-stored": model.writer(is_tied=True, head=embedding),
        "embedding-omitted": model.writer(is_tied=True, head=embedding, with_embedding=False),
        "untied-copy": model.writer(is_tied=False, head=embedding),
    }
    own = (
        "untied-copy" if not model.is_tied else "head-stored" if HEAD in workspace.structure.tensors else "head-omitted"
    )
    control = forms.pop(own)
    for target, write in forms.items():
        yield Change(write, target, control=None if model.is_tied else control, restatement=restatement)


def _gguf_head(workspace: CaseWorkspace) -> Iterator[Change]:
    tensors = workspace.structure.tensors
    embedding, head = tensors.get("token_embd.weight"), tensors.get("output.weight")
    if not isinstance(workspace.layout.format, Gguf) or embedding is None:
        return
    restatement = Restatement("metadata")
    copied = replacing(workspace, {"output.weight": embedding})
    if head is None and "output_norm.weight" in tensors:
        yield Change(copied, "head-stored", restatement=restatement)
    elif head is not None and head.shape == embedding.shape:
        omitted = replacing(workspace, {"output.weight": None})
        yield Change(
            omitted, "head-omitted", control=None if head.equals(embedding) else copied, restatement=restatement
        )


def _with_unused(workspace: CaseWorkspace, target: str, buffers: dict[str, Array]) -> Iterator[Change]:
    stored = workspace.layout.format
    added = {name: Tensor.of(array) for name, array in buffers.items() if name not in stored.tensors}
    if added and not stored.holds_graph and all(stored.can_store(name, tensor) for name, tensor in added.items()):
        restatement = Restatement("tensors", lambda: [*buffers.values(), *(a.tobytes() for a in buffers.values())])
        yield Change(replacing(workspace, dict(added)), target, restatement=restatement)


def _old_buffers(workspace: CaseWorkspace) -> Iterator[Change]:
    """Earlier versions of transformers saved these, and many published checkpoints still have them."""
    config, tensors = workspace.structure.config, workspace.structure.tensors
    if not is_like_transformers(config):
        return

    def beside(ending: str) -> list[str]:
        return [name.removesuffix(ending) for name in tensors if f".{name}".endswith(f".{ending}")]

    frequencies = _rotary_frequencies(workspace)
    if frequencies is not None:
        layers = beside("self_attn.q_proj.weight")
        yield from _with_unused(
            workspace, "inv_freq", {f"{at}self_attn.rotary_emb.inv_freq": frequencies for at in layers}
        )
    ending = "embeddings.position_embeddings.weight"
    rows = {at: tensors[at + ending].shape[0] for at in beside(ending) if tensors[at + ending].shape}
    positions = {f"{at}embeddings.position_ids": np.arange(count, dtype=np.int64)[None] for at, count in rows.items()}
    yield from _with_unused(workspace, "position_ids", positions)
    length = config.get("n_positions")
    if type(length) is int and 0 < length <= 2048:
        mask = np.tri(length, dtype=np.float32)[None, None]
        yield from _with_unused(workspace, "attn.bias", {f"{at}attn.bias": mask for at in beside("attn.c_attn.weight")})


def _value_head(workspace: CaseWorkspace) -> Iterator[Change]:
    model = TiedHead.of(workspace)
    if model:
        weight = np.full((1, model.embedding.shape[-1]), 0.5, model.embedding.dtype)
        yield from _with_unused(workspace, "", {"v_head.summary.weight": weight})


def _rotary_frequencies(workspace: CaseWorkspace) -> Array | None:
    """None unless the model has one plain RoPE over the whole head."""
    config = workspace.structure.config
    block = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(block, dict) or block.keys() - {"rope_theta", "rope_type"} or "partial_rotary_factor" in config:
        return None
    theta = block.get("rope_theta", config.get("rope_theta"))
    sizes = {s.field: s.value for s in workspace.structure.settings if type(s.value) is int and s.name in config}
    if not isinstance(theta, int | float) or theta <= 0 or not {HIDDEN, HEADS} <= sizes.keys():
        return None
    size = sizes.get(HEAD_SIZE, sizes[HIDDEN] // sizes[HEADS])
    return np.asarray(1 / np.float32(theta) ** (np.arange(0, size, 2, dtype=np.float32) / size), np.float32)


def _no_buffers(workspace: CaseWorkspace) -> Iterator[Change]:
    stored = workspace.layout.format
    gone = {n: t for n, t in stored.tensors.items() if is_buffer(n, len(t.shape)) and n.endswith(_COMPUTED_BUFFERS)}
    if gone and len(gone) < len(stored.tensors) and not stored.holds_graph:
        restatement = Restatement(
            "tensors", lambda: [v for t in gone.values() for v in (t.array(), t.array().tobytes())]
        )
        yield Change(replacing(workspace, dict.fromkeys(gone)), restatement=restatement)


def _other_scalars(workspace: CaseWorkspace) -> Iterator[Change]:
    stored = workspace.layout.format
    scalars = {
        name: replace(tensor, shape=() if tensor.shape else (1,))
        for name, tensor in stored.tensors.items()
        if tensor.shape in ((), (1,)) and name.endswith(("scale", "scale_2", ".alpha"))
    }
    if scalars and not stored.holds_graph and all(stored.can_store(name, tensor) for name, tensor in scalars.items()):
        restatement = Restatement("tensors", lambda: [tensor.array() for tensor in scalars.values()])
        yield Change(replacing(workspace, dict(scalars)), restatement=restatement)


FORMS = (
    Fault("dtype", "the weights are in another float type, which holds their values exactly", _other_dtypes, 2),
    Fault("prefix", "the base model's prefix, such as `model.`, is removed or added", _other_prefix, 2),
    Fault("wrapped", "the names begin with `module.` or `_orig_mod.`, or lie under `state_dict`", _wrapped, 2),
    Fault(
        "norm-names",
        "a `LayerNorm` has `gamma` and `beta`, or the reverse",
        partial(_other_endings, _OLD_NORM_NAMES),
        2,
    ),
    Fault(
        "weight-norm-names",
        "a weight norm has `weight_g` and `weight_v`, or the reverse",
        partial(_other_endings, _OLD_WEIGHT_NORM_NAMES),
        2,
    ),
    Fault("tie", "a head that equals the embedding is stored in another way", _other_ties, 2),
    Fault("gguf-tie", "in GGUF, a head that equals the embedding is stored, or left out", _gguf_head, 2),
    Fault("buffers", "a buffer that the model computes for itself is stored", _old_buffers, 2),
    Fault("value-head", "the value head of a training run is stored, which the model does not use", _value_head, 2),
    Fault("no-buffers", "the buffers that the model computes for itself are left out", _no_buffers, 2),
    Fault("scalar-rank", "a scale or an alpha has the shape `(1,)` and not `()`, or the reverse", _other_scalars, 2),
)
