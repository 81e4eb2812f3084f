"""Forms with other counts of attention heads. A head whose weights are all zero adds nothing to a model's output."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from pytest_ckptguard.checkpoints.builders.transformers_source import source_of
from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    MustMatch,
    Restatement,
)
from pytest_ckptguard.checkpoints.faults.changes import skipped_for
from pytest_ckptguard.checkpoints.faults.tensors import is_quantised
from pytest_ckptguard.checkpoints.model.tensor_names import is_buffer
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace, Writer
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.gguf import ARCHITECTURE
from pytest_ckptguard.formats.tensor import Tensor

Heads = Sequence[int | None]  # for each head of a form, the valid checkpoint's head that it holds, or None for zeros

_KEYS = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_GGUF_KEYS = (
    *("embedding_length", "attention.head_count", "attention.head_count_kv"),
    *("attention.key_length", "attention.value_length"),
)
_PROJECTION = re.compile(r".*\.(?:self_attn\.(?P<json>[qkvo])_proj|attn_(?P<gguf>[qkvo])(?:utput)?)\.(weight|bias)")


@dataclass(frozen=True)
class Attention:
    """The attention of a model with RoPE, in which nothing but four projections depends on the count of heads."""

    workspace: CaseWorkspace
    keys: Sequence[str]  # of the hidden size, the heads, the key and value heads, and the head size
    hidden: int
    heads: int
    kv_heads: int
    size: int

    @classmethod
    def of(cls, workspace: CaseWorkspace) -> "Attention | None":
        """None for any other model, such as one with fused projections or with a norm across its heads."""
        config = workspace.structure.config
        keys = [f"{config[ARCHITECTURE]}.{key}" for key in _GGUF_KEYS] if ARCHITECTURE in config else _KEYS
        hidden, heads, kv_heads, *sizes = (config.get(key) for key in keys)
        if not (type(hidden) is type(heads) is type(kv_heads) is int and hidden and heads and kv_heads):
            return None
        size = sizes[0] or hidden // heads
        has_rope = any(
            re.search(r"rope(_theta|_parameters|\.freq_base|\.dimension_count)$", str(key)) for key in config
        )
        has_slopes = any("alibi" in str(key) and value for key, value in config.items())
        if has_slopes or not has_rope or type(size) is not int or heads % kv_heads or is_quantised(config):
            return None
        found = cls(workspace, keys, hidden, heads, kv_heads, size)
        tensors = workspace.structure.tensors
        kinds = {_kind(name) for name in tensors} - {None}
        is_plain = kinds == set("qkvo") and all(map(found._fits, tensors, tensors.values()))
        return found if is_plain and not workspace.layout.format.holds_graph else None

    @property
    def block(self) -> int:
        """The most values that a quantised projection packs together, or 1."""
        tensors = self.workspace.structure.tensors
        return max((t.packing.elements for name, t in tensors.items() if t.packing and _kind(name)), default=1)

    def writer(self, queries: Heads, keys: Heads) -> Writer:
        """Write the model with these query heads, and these key and value heads."""
        layout, config = self.workspace.layout, self.workspace.structure.config
        counts = {self.keys[1]: len(queries), self.keys[2]: len(keys)}
        sizes = dict.fromkeys(self.keys[3:], self.size) if len(queries) != self.heads else {}

        def changes() -> Changes:
            tensors = dict(layout.format.tensors)
            for name, tensor in layout.format.tensors.items():
                kind = _kind(name)
                if kind in ("q", "k", "v"):
                    tensors[name] = _with_heads(tensor, 0, self.size, queries if kind == "q" else keys)
                elif kind == "o" and len(tensor.shape) == 2:
                    tensors[name] = _with_heads(tensor, 1, self.size, queries)
            return layout.with_config(config | counts | sizes, tensors)

        return self.workspace.writer(changes)

    def _fits(self, name: str, tensor: Tensor) -> bool:
        kind = _kind(name)
        if kind is None:
            is_norm = "norm" in name and tensor.shape == (
                self.size if re.search(r"[qk]_\w*norm", name) else self.hidden,
            )
            return "attn" not in name or is_norm or is_buffer(name, len(tensor.shape))
        width = self.size * (self.kv_heads if kind in "kv" else self.heads)
        shape = (self.hidden, width) if kind == "o" else (width, self.hidden)
        return (tensor.is_float or bool(tensor.packing)) and tensor.shape == (
            shape if name.endswith("weight") else shape[:1]
        )


def _kind(name: str) -> str | None:
    found = _PROJECTION.fullmatch(name)
    return found and (found["json"] or found["gguf"])


def _with_heads(tensor: Tensor, axis: int, size: int, heads: Heads) -> Tensor:
    resized = replace(tensor, shape=(*tensor.shape[:axis], len(heads) * size, *tensor.shape[axis + 1 :]))

    def content() -> bytes:
        values = tensor.array()
        if tensor.packing and axis:  # a block may span heads, so these are only padded; a block of zero bytes is zeros
            return np.pad(values, ((0, 0), (0, (resized.nbytes - tensor.nbytes) // len(values)))).tobytes()
        stored = np.split(values, tensor.shape[axis] // size, axis)
        chosen = [np.zeros_like(stored[0]) if head is None else stored[head] for head in heads]
        return np.concatenate(chosen, axis).tobytes()

    return replace(resized, content=content)


def _padded_heads(workspace: CaseWorkspace) -> Iterator[Change]:
    model = Attention.of(workspace)
    if model is None:
        return
    why = _why_head_size_may_be_fixed(workspace.structure.config)
    group = model.heads // model.kv_heads
    uneven = next(more for more in count(1) if model.hidden % (model.heads + more * group) and more != model.kv_heads)
    for target, more in {"doubled": model.kv_heads, "uneven": uneven}.items():
        queries, keys = [*range(model.heads), *[None] * more * group], [*range(model.kv_heads), *[None] * more]
        if len(queries) * model.size % model.block == 0:
            detail = f"{model.keys[1]} is {len(queries)}, not {model.heads}, and each head keeps the size {model.size}"
            expected = MustMatch(Restatement("heads", lambda: [np.zeros(1)]))
            yield skipped_for(why, Change(model.writer(queries, keys), target, detail, expected))


def _why_head_size_may_be_fixed(config: Config) -> str:
    """Some types of transformers always divide the hidden size by the heads, whatever ``head_dim`` says."""
    source = source_of(config.get("model_type"))
    if source.is_known:
        return "" if source.reads_head_dim else "transformers does not take this model's head size from `head_dim`"
    return "" if source.is_installed or "model_type" not in config or config.get("head_dim") else source.why_unsure


def _regrouped_heads(workspace: CaseWorkspace) -> Iterator[Change]:
    """Heads that share their keys and values compute the same as heads that each have a copy of them."""
    model = Attention.of(workspace)
    if model is None or model.heads == 1 or model.block > 1:
        return
    is_grouped = model.kv_heads < model.heads
    group = model.heads // model.kv_heads if is_grouped else next(n for n in count(2) if model.heads % n == 0)
    queries = range(model.heads)
    shared = range(model.kv_heads) if is_grouped else range(0, model.heads, group)
    ungrouped = model.writer(queries, [shared[head // group] for head in queries])
    expected = MustMatch(Restatement("heads"))
    if is_grouped:
        detail = f"{model.keys[2]} is {model.heads}, not {model.kv_heads}, and each head has a copy of its group's"
        yield Change(ungrouped, "ungrouped", detail, expected)
    else:
        detail = f"{model.keys[2]} is {len(shared)}, not {model.heads}, and each group has its first head's"
        yield Change(model.writer(queries, shared), "grouped", detail, expected, control=ungrouped)


FORMS = (
    Fault(
        "padded-heads",
        "there are more heads, all zeros, so the hidden size does not give their size",
        _padded_heads,
        "models whose heads do not add up to the hidden size, such as Gemma 7B and Mistral NeMo",
    ),
    Fault(
        "kv-heads",
        "the heads share their keys and values, or each has its own",
        _regrouped_heads,
        "families with both kinds of attention, such as Llama 2 at 7B and 70B",
    ),
)
