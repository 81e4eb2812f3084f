"""What the conventions of GGUF and of PEFT prove of the tensors that some checkpoints have."""

import re
from collections.abc import Sequence

from pytest_ckptguard.checkpoints.builders.configs import Json
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.checkpoints.model.config_sizes import GGUF_TOKENS
from pytest_ckptguard.learn.entries import Axis, Draft, FieldEntry, TensorEntry
from pytest_ckptguard.learn.rows import Observations
from pytest_ckptguard.learn.value_checks import add_number_checks
from pytest_ckptguard.validator.contract_format import GGUF_METADATA

_BLOCK = "blk.{i}."
_WIDTH, _INNER, _TOKENS, _EXPERTS = "embedding_length", "feed_forward_length", f"len({GGUF_TOKENS})", "expert_count"
_HEADS, _KV_HEADS = "attention.head_count", "attention.head_count_kv"
_KEY, _VALUE = "attention.key_length", "attention.value_length"
# The standard names of GGUF's specification, with the shapes that llama.cpp demands, in numpy's order.
_GGUF_MODULES = {
    "token_embd": (_TOKENS, _WIDTH),
    "token_embd_norm": (_WIDTH,),
    "position_embd": ("context_length", _WIDTH),
    "output_norm": (_WIDTH,),
    "output": (_TOKENS, _WIDTH),
    "attn_norm": (_WIDTH,),
    "attn_qkv": (f"({_HEADS} + {_KV_HEADS}) * {_KEY} + {_KV_HEADS} * {_VALUE}", _WIDTH),
    "attn_q": (f"{_HEADS} * {_KEY}", _WIDTH),
    "attn_k": (f"{_KV_HEADS} * {_KEY}", _WIDTH),
    "attn_v": (f"{_KV_HEADS} * {_VALUE}", _WIDTH),
    "attn_output": (_WIDTH, f"{_HEADS} * {_VALUE}"),
    "attn_output_norm": (_WIDTH,),
    "post_attention_norm": (_WIDTH,),
    "ffn_norm": (_WIDTH,),
    "ffn_gate": (_INNER, _WIDTH),
    "ffn_up": (_INNER, _WIDTH),
    "ffn_down": (_WIDTH, _INNER),
    "ffn_gate_inp": (_EXPERTS, _WIDTH),
    "ffn_gate_exps": (_EXPERTS, "", _WIDTH),
    "ffn_up_exps": (_EXPERTS, "", _WIDTH),
    "ffn_down_exps": (_EXPERTS, _WIDTH, ""),
    "post_ffw_norm": (_WIDTH,),
    "layer_output_norm": (_WIDTH,),
}
# With such a key, the blocks of a model differ from each other, or its attention has other sizes.
_UNLIKE_BLOCKS = re.compile(r"ssm\.|shortconv|interval|dense_block|shared_kv|moe_layer|every_n|nextn|_swa$|_mla$|lora")
_UNLIKE_KEYS = ("attention.key_length_swa", "attention.key_length_mla", "nextn_predict_layers")
# Some architectures may do without these, though never in only one block.
_SOMETIMES_ABSENT = re.compile(r"norm$|^ffn_gate(_exps)?$|^attn_qkv$")
_LORA = re.compile(r"\.lora_(?P<half>[AB])\.weight$|\.lora_embedding_(?P<embedding_half>[AB])$")
# With one of these, some matrices of an adapter have another rank than `r`.
_OTHER_RANKS: Json = {"rank_pattern": [None, {}], "target_parameters": [None, []], "use_bdlora": [None, False]}


def learn_conventions(samples: Sequence[Sample]) -> Draft:
    """What the samples' format proves of their model, which is nothing unless it is GGUF or a LoRA of PEFT."""
    if samples[0].config_name == GGUF_METADATA:
        return _gguf(samples)
    if samples[0].config.get("peft_type") == "LORA":
        return _lora(samples)
    return Draft()


def _gguf(samples: Sequence[Sample]) -> Draft:
    """Architectures depart from the standard shapes, so an axis has its formula only if the samples all follow it."""
    head_size = f"{_WIDTH} / {_HEADS}"
    fields = {
        GGUF_TOKENS: FieldEntry("list"),
        "block_count": FieldEntry("size"),
        _WIDTH: FieldEntry("size"),
        "context_length": FieldEntry("number"),
        _INNER: FieldEntry("size", min=0),
        _HEADS: FieldEntry("size", min=0),
        _KV_HEADS: FieldEntry("size", min=0, default=_HEADS),
        _KEY: FieldEntry("size", min=0, default=head_size),
        _VALUE: FieldEntry("size", min=0, default=head_size),
        _EXPERTS: FieldEntry("size", min=0, default="0"),
    }
    model = Draft(fields=fields, terms={"as_other_blocks": "unknown"})
    observations = Observations(model.parsed(), samples)
    keys = {key for sample in samples for key in sample.config}
    are_blocks_alike = not any(map(_UNLIKE_BLOCKS.search, keys))
    for role in observations.roles():
        module, _, kind = role.removeprefix(_BLOCK).partition(".")
        formulas = _GGUF_MODULES.get(module, ())[: 1 if kind == "bias" else None]
        if kind not in ("weight", "bias") or len(formulas) != observations.rank(role):
            continue
        shape = [_confirmed(observations, role, axis, formula) for axis, formula in enumerate(formulas)]
        if module == "ffn_up" and f"{_BLOCK}ffn_gate.weight" not in observations.roles() and shape[0]:
            shape[0].append(f"2 * {_INNER}")  # the gate may be fused into it
        if module.startswith("attn_") and len(_GGUF_MODULES[module]) > 1 and not are_blocks_alike:
            shape = [axis if axis == [_WIDTH] else [] for axis in shape]
        entry = model.tensors[role] = TensorEntry(shape, required=role == "token_embd.weight")
        is_everywhere = all(row.seen for row in observations.presence(role, {}))
        if kind == "weight" and role.startswith(_BLOCK) and is_everywhere and are_blocks_alike:
            entry.when, entry.required = _needed_in_blocks(module), True
        elif role == "output_norm.weight":
            entry.required = is_everywhere
    if not any(any(entry.shape or ()) for entry in model.tensors.values()):
        return Draft()  # the file has names or keys of its own
    stack = _BLOCK.rstrip(".")
    counts = observations.counts(stack)
    is_counted = counts and observations.evaluate("block_count", counts) == [row.seen for row in counts]
    if is_counted and any(role.startswith(_BLOCK) for role in model.tensors):
        model.counts[stack] = "block_count"
    model.assumes = {key: [None, 0] for key in _UNLIKE_KEYS if key not in keys}
    add_number_checks(model, samples)
    return model


def _confirmed(observations: Observations, role: str, axis: int, formula: str) -> Axis:
    rows = observations.sizes(role, axis)
    if not formula or observations.has_other_ranks(role):
        return []
    seen = [row.seen for row in rows]
    return [each for each in (formula, f"2 * {formula}") if observations.evaluate(each, rows) == seen][:1]


def _needed_in_blocks(module: str) -> str:
    """Where a size is a list, with an entry for each block, it is unknown to a formula, and so nothing is demanded."""
    of_its_kind = f"{_EXPERTS} {'>' if module.endswith(('_exps', '_inp')) else '=='} 0"
    if _SOMETIMES_ABSENT.search(module):
        return f"{of_its_kind} and as_other_blocks" if module.startswith("ffn_gate") else "as_other_blocks"
    if module.startswith("attn_"):
        return f"({_HEADS} > 0 and {_KV_HEADS} > 0) or unknown"
    return f"({_INNER} > 0 and {of_its_kind}) or unknown"


def _lora(samples: Sequence[Sample]) -> Draft:
    """Each adapted module has two matrices that share the rank. Nothing proves which modules are adapted."""
    model = Draft(assumes={"peft_type": ["LORA"], **_OTHER_RANKS}, fields={"r": FieldEntry("size", default="8")})
    observations = Observations(model.parsed(), samples)
    for role in observations.roles():
        match = _LORA.search(role)
        if match is None or observations.rank(role) < 2:
            continue
        place = match.start(match.lastgroup or 0)
        partner = role[:place] + {"A": "B", "B": "A"}[role[place]] + role[place + 1 :]
        shape: list[Axis] = [[] for _ in range(observations.rank(role))]
        if role[place] == "A" or len(shape) == 2:  # a convolution in groups divides the rank of its second matrix
            shape["AB".index(role[place])] = ["r"]
        needed_with = partner if partner in observations.roles() else None
        model.tensors[role] = TensorEntry(shape, required=False, needed_with=needed_with)
    return model if model.tensors else Draft()
