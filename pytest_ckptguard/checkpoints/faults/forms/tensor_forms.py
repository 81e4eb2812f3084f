"""Forms that store the same model as other tensors: in other dtypes, or with other buffers."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    Restatement,
)
from pytest_ckptguard.checkpoints.faults.config import is_like_transformers
from pytest_ckptguard.checkpoints.faults.forms.restating import only_one_stores, storing
from pytest_ckptguard.checkpoints.faults.tensors import is_quantised, replacing
from pytest_ckptguard.checkpoints.faults.tied_head import TiedHead
from pytest_ckptguard.checkpoints.model.config_fields import HEAD_SIZE, HEADS, HIDDEN, VOCABULARY
from pytest_ckptguard.checkpoints.model.tensor_names import (
    CAUSAL_MASKS,
    COMPUTED_BUFFERS,
    LANGUAGE_EMBEDDING,
    is_buffer,
)
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.content import Piece, chunks, pieces
from pytest_ckptguard.formats.gguf import ARCHITECTURE, Gguf
from pytest_ckptguard.formats.npz import Npz
from pytest_ckptguard.formats.tensor import Array, Packing, Tensor

_DTYPES = ("float32", "bfloat16", "float16", "float64")
# The high half of each float32. To import a library that has the type takes longer than all these cases.
_BFLOAT16 = Packing("bfloat16", 1, 2)
_LONGEST_TABLE = 2048  # of positions
_EXPERT = re.compile(r"(.*\.mlp\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def _rounded_to(tensor: Tensor, dtype: str) -> Tensor:
    """The tensor with its values rounded, a block at a time, and stored as ``dtype``."""

    def content() -> Iterator[bytes]:
        for values in map(_rounded, _blocks(tensor)):
            yield (values.view("<u2")[1::2] if dtype == _BFLOAT16.name else values.astype(dtype)).tobytes()

    if dtype == _BFLOAT16.name:
        return Tensor(np.dtype(np.uint8), tensor.shape, content, _BFLOAT16)
    return Tensor(np.dtype(dtype), tensor.shape, content)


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
    rounded = {name: _rounded_to(tensor, tensor.type_name) for name, tensor in chosen.items()}
    control = None if is_exact else replacing(workspace, dict(rounded))
    forms = {dtype: dict.fromkeys(chosen, dtype) for dtype in offered}
    forms["mixed"] = {name: "bfloat16" if len(t.shape) > 1 else "float32" for name, t in chosen.items()}
    seen = [{name: tensor.type_name for name, tensor in chosen.items()}]
    for target, dtypes in forms.items():
        cast = {name: _rounded_to(chosen[name], dtype) for name, dtype in dtypes.items()}
        if dtypes not in seen and all(stored.can_store(name, tensor) for name, tensor in cast.items()):
            yield storing(workspace, cast, Restatement("dtypes"), target, control)
        seen.append(dtypes)


def _big_endian(workspace: CaseWorkspace) -> Iterator[Change]:
    def swapped(tensor: Tensor) -> Tensor:
        dtype = tensor.dtype.newbyteorder(">")
        return replace(tensor, dtype=dtype, content=lambda: tensor.array().astype(dtype).tobytes())

    stored = workspace.layout.format
    floats = {name: swapped(tensor) for name, tensor in stored.tensors.items() if tensor.dtype.kind == "f"}
    if isinstance(stored, Npz) and floats:
        yield storing(workspace, floats, Restatement("metadata"))._replace(detail=f"in {stored.file.name}")


def _with_unused(workspace: CaseWorkspace, target: str, buffers: dict[str, Array]) -> Iterator[Change]:
    stored = workspace.layout.format
    added = {name: Tensor.of(array) for name, array in buffers.items() if name not in stored.tensors}
    if added and not stored.holds_graph and all(stored.can_store(name, tensor) for name, tensor in added.items()):
        yield storing(workspace, added, only_one_stores(added.values()), target)


def _old_buffers(workspace: CaseWorkspace) -> Iterator[Change]:
    """Earlier versions of transformers saved these, and many published checkpoints still have them."""
    config, tensors = workspace.structure.config, workspace.structure.tensors

    def beside(ending: str) -> list[str]:
        return [name.removesuffix(ending) for name in tensors if f".{name}".endswith(f".{ending}")]

    frequencies = _rotary_frequencies(workspace) if is_like_transformers(config) else None
    if frequencies is not None:
        layers = beside("self_attn.q_proj.weight")
        yield from _with_unused(
            workspace, "inv_freq", {f"{at}self_attn.rotary_emb.inv_freq": frequencies for at in layers}
        )
        length = config.get("max_position_embeddings")
        if type(length) is int and 0 < length <= _LONGEST_TABLE:
            angles = np.tile(np.outer(np.arange(length, dtype=np.float32), frequencies), 2)[None, None]
            tables = {"cos_cached": np.cos(angles), "sin_cached": np.sin(angles)}
            stored = {f"{at}self_attn.rotary_emb.{name}": table for at in layers for name, table in tables.items()}
            yield from _with_unused(workspace, "cos_cached", stored)
    ending = "embeddings.position_embeddings.weight"
    rows = {at: tensors[at + ending].shape[0] for at in beside(ending) if tensors[at + ending].shape}
    positions = {f"{at}embeddings.position_ids": np.arange(count, dtype=np.int64)[None] for at, count in rows.items()}
    yield from _with_unused(workspace, "position_ids", positions)
    length = config.get("n_positions")
    if type(length) is int and 0 < length <= _LONGEST_TABLE:
        mask = np.tri(length, dtype=np.float32)[None, None]
        yield from _with_unused(workspace, "attn.bias", {f"{at}attn.bias": mask for at in beside("attn.c_attn.weight")})


def _value_head(workspace: CaseWorkspace) -> Iterator[Change]:
    model = TiedHead.of(workspace)
    if model:
        weight = np.full((1, model.embedding.shape[-1]), 0.5, model.embedding.dtype)
        yield from _with_unused(workspace, "", {"v_head.summary.weight": weight})


def _prediction_head(workspace: CaseWorkspace) -> Iterator[Change]:
    """Its norm is a copy of the model's last, so that a loader may treat it as any other norm, and return it."""
    structure = workspace.structure
    norms = [name for name in structure.weights if name.endswith("norm.weight")]
    has_vocabulary = any(setting.field is VOCABULARY for setting in structure.settings)
    is_named_so = (
        LANGUAGE_EMBEDDING.fullmatch(name) or name.endswith("model.norm.weight") for name in structure.tensors
    )
    is_language_model = has_vocabulary or any(is_named_so)
    has_head = any(".mtp." in f".{name}" for name in structure.tensors)
    # llama.cpp refuses any tensor that its model does not have, so no GGUF file is published with one.
    if norms and is_language_model and not has_head and not isinstance(workspace.layout.format, Gguf):
        norm = structure.tensors[min(norms, key=lambda name: (len(structure.places[name].numbers), len(name)))]
        yield from _with_unused(workspace, "", {"mtp.norm.weight": norm.array()})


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
    buffers = {name: tensor for name, tensor in stored.tensors.items() if is_buffer(name, len(tensor.shape))}
    gone = {name: tensor for name, tensor in buffers.items() if name.endswith(COMPUTED_BUFFERS + CAUSAL_MASKS)}
    if gone and len(gone) < len(stored.tensors) and not stored.holds_graph:
        yield storing(workspace, dict.fromkeys(gone), only_one_stores(gone.values()))


def _other_scalars(workspace: CaseWorkspace) -> Iterator[Change]:
    stored = workspace.layout.format
    scalars = {
        name: replace(tensor, shape=() if tensor.shape else (1,))
        for name, tensor in stored.tensors.items()
        if tensor.shape in ((), (1,)) and name.endswith(("scale", "scale_2", ".alpha"))
    }
    if scalars and not stored.holds_graph and all(stored.can_store(name, tensor) for name, tensor in scalars.items()):
        yield storing(workspace, scalars, only_one_stores(scalars.values()))


def _unit_rope_factors(workspace: CaseWorkspace) -> Iterator[Change]:
    """llama.cpp divides each frequency by its factor."""
    config = workspace.structure.config
    size = config.get(f"{config.get(ARCHITECTURE)}.rope.dimension_count")
    has_factors = any("rope_f" in name for name in workspace.structure.tensors)
    if isinstance(workspace.layout.format, Gguf) and type(size) is int and size > 1 and not has_factors:
        yield from _with_unused(workspace, "", {"rope_freqs.weight": np.ones(size // 2, np.float32)})


def _zero_biases(workspace: CaseWorkspace) -> Iterator[Change]:
    """AutoGPTQ stored a bias for every layer that it quantised."""
    tensors = workspace.structure.tensors
    modules = [name.removesuffix("qweight") for name in tensors if name.endswith(".qweight")]
    scales = {at: tensors.get(f"{at}scales") for at in modules if f"{at}qzeros" in tensors}
    biases = {f"{at}bias": np.zeros(t.shape[1], t.dtype) for at, t in scales.items() if t and len(t.shape) == 2}
    yield from _with_unused(workspace, "", biases)


def _no_group_index(workspace: CaseWorkspace) -> Iterator[Change]:
    def is_in_order(name: str) -> bool:
        groups, scales = tensors[name].array().reshape(-1), tensors.get(f"{name.removesuffix('g_idx')}scales")
        count = scales.shape[0] if scales and scales.shape else 0
        return groups.size > 0 and np.array_equal(groups, np.arange(groups.size) * count // groups.size)

    tensors = workspace.structure.tensors
    gone = {name: tensor for name, tensor in tensors.items() if name.endswith(".g_idx")}
    if gone and all(map(is_in_order, gone)) and not workspace.layout.format.holds_graph:
        yield storing(workspace, dict.fromkeys(gone), only_one_stores(gone.values()))


def _fused_experts(workspace: CaseWorkspace) -> Iterator[Change]:
    """transformers 5 holds the experts of a layer in two tensors, and may save them so."""
    stored, config = workspace.layout.format, workspace.structure.config
    found = [match for match in map(_EXPERT.fullmatch, stored.tensors) if match]
    count = 1 + max((int(match[2]) for match in found), default=0)
    fused = {}
    for layer in dict.fromkeys(match[1] for match in found):
        for kinds in (("gate", "up"), ("down",)):
            members = [stored.tensors.get(f"{layer}.{n}.{kind}_proj.weight") for n in range(count) for kind in kinds]
            held = [member for member in members if member and member.is_float and len(member.shape) == 2]
            if len(held) < len(members) or len({(member.dtype, member.shape) for member in held}) > 1:
                return
            shape = (count, len(kinds) * held[0].shape[0], held[0].shape[1])
            fused[f"{layer}.{'_'.join(kinds)}_proj"] = Tensor(held[0].dtype, shape, partial(_joined, held))
    is_all = sum(".mlp.experts." in name for name in stored.tensors) == len(found)
    if found and is_all and is_like_transformers(config) and not stored.holds_graph:
        gone = {match[0]: stored.tensors[match[0]] for match in found}
        restatement = only_one_stores([*gone.values(), *fused.values()])
        yield storing(workspace, {**dict.fromkeys(gone), **fused}, restatement)


def _joined(tensors: Iterable[Tensor]) -> Iterator[Piece]:
    for tensor in tensors:
        yield from pieces(tensor.content())


FORMS = (
    Fault(
        "dtype",
        "the weights are in another float type, which holds their values exactly",
        _other_dtypes,
        "most models in 16 bits, training runs in 32, and scripts that convert with numpy in 64",
    ),
    Fault("big-endian", "the floats of an `.npz` file are big-endian", _big_endian, "numpy on a big-endian machine"),
    Fault(
        "buffers",
        "a buffer that the model computes for itself is stored",
        _old_buffers,
        "earlier versions of transformers, as in Llama 2, BERT and GPT-2",
    ),
    Fault(
        "value-head",
        "the value head of a training run is stored, which the model does not use",
        _value_head,
        "TRL's models with a value head",
    ),
    Fault(
        "prediction-head",
        "a tensor of a head that predicts further tokens is stored, which the model does not use",
        _prediction_head,
        "models that were trained to predict several tokens, such as Qwen3-Next",
    ),
    Fault(
        "no-buffers",
        "the buffers that the model computes for itself are left out",
        _no_buffers,
        "later versions of transformers",
    ),
    Fault(
        "scalar-rank",
        "a scale or an alpha has the shape `(1,)` and not `()`, or the reverse",
        _other_scalars,
        "quantisers and adapter trainers, which disagree on it",
    ),
    Fault(
        "rope-factors",
        "in GGUF, `rope_freqs.weight` is stored, and holds only ones",
        _unit_rope_factors,
        "llama.cpp's converter, for Llama 3.1 and later",
    ),
    Fault("zero-biases", "each layer that GPTQ or AWQ has quantised has a bias of zeros", _zero_biases, "AutoGPTQ"),
    Fault(
        "no-g-idx",
        "each `g_idx` of GPTQ only counts the groups in order, and is left out",
        _no_group_index,
        "early GPTQ quantisers, and converters that drop it",
    ),
    Fault(
        "fused-experts",
        "the experts of a layer are two tensors, `gate_up_proj` and `down_proj`",
        _fused_experts,
        "transformers 5, when it saves the model as it holds it",
    ),
)
