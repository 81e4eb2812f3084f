"""Forms that store the same model as other tensors: in other dtypes, or with other buffers."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from pytest_ckptguard.faults.case import Change, Fault, Restatement
from pytest_ckptguard.faults.config import is_like_transformers
from pytest_ckptguard.faults.tensors import is_quantised, replacing
from pytest_ckptguard.faults.tied_head import TiedHead
from pytest_ckptguard.formats.content import chunks
from pytest_ckptguard.formats.gguf import Gguf
from pytest_ckptguard.formats.tensor import Array, Tensor, dtype_named
from pytest_ckptguard.model.config_fields import HEAD_SIZE, HEADS, HIDDEN
from pytest_ckptguard.model.tensor_names import is_buffer
from pytest_ckptguard.workspace import CaseWorkspace

_DTYPES = ("float32", "bfloat16", "float16", "float64")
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
    Fault("buffers", "a buffer that the model computes for itself is stored", _old_buffers, 2),
    Fault("value-head", "the value head of a training run is stored, which the model does not use", _value_head, 2),
    Fault("no-buffers", "the buffers that the model computes for itself are left out", _no_buffers, 2),
    Fault("scalar-rank", "a scale or an alpha has the shape `(1,)` and not `()`, or the reverse", _other_scalars, 2),
)
