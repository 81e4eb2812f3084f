"""Guess a model from checkpoints alone. A few checkpoints prove nothing, so all of this becomes proposals."""

import re
from collections import Counter
from collections.abc import Sequence

from pytest_ckptguard.checkpoints.builders.configs import (
    LAYER_COUNTS,
    Json,
    counts_modules,
    is_key_of,
    is_size,
    keys_of,
    per_layer_keys,
    scope_of,
    size_key,
)
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.checkpoints.model import config_fields as table
from pytest_ckptguard.checkpoints.model.config_sizes import GGUF_TOKENS
from pytest_ckptguard.checkpoints.model.tensor_names import ADAPTER, EMBEDDING, HEAD
from pytest_ckptguard.learn.conventions import ASSUMED_EMPTY, usual_fields, usual_rules
from pytest_ckptguard.learn.entries import Axis, Draft, FieldEntry, Fields, TensorEntry, names_in
from pytest_ckptguard.learn.fit_conditions import candidate_tests, fit_condition
from pytest_ckptguard.learn.plausible_sizes import plausible_sizes
from pytest_ckptguard.learn.rows import Observations, Row
from pytest_ckptguard.learn.seen_sizes import for_seen_sizes, seen_size
from pytest_ckptguard.validator.contract_config import ABSENT, stated
from pytest_ckptguard.validator.contract_format import GGUF_METADATA, stacks_of
from pytest_ckptguard.validator.formula import parse_formula

_TIE = re.compile(r"(^|[._])(tie|tied|tying)([._]|$)")
# Options that are known to leave the shapes alone. Any other is assumed to stay as the samples have it.
_HARMLESS = re.compile(
    r"rope|rotary|window|scal(e|ing)|softcap|alpha|model_type|pretraining_tp|inference_mode|revision|^_(?!class_name)"
)
_MULTIPLIER = re.compile(r"ratio|factor|mult|pct|expan")
_OWN_HEAD_SIZE = re.compile(r"head|att|kv|(^|_)([qkv]|key|value)($|_)")
_COUNT_WORDS = re.compile(r"layer|block|depth|expert|stage")
_PARTS = {"enc": "enc", "dec": "dec", "vis": "vis|image|img|vit", "audio": "audio|speech", "text": "text|language"}


def learn_samples(samples: Sequence[Sample]) -> Draft:
    """A model that states only what these samples, which share a ``model_type``, give good grounds for."""
    first = samples[0]
    fields = usual_fields(samples)
    rules = [rule for rule in usual_rules(first, fields) if all(rule in usual_rules(each, fields) for each in samples)]
    classes = [name for each in samples for name in _classes(each)]
    # A body that was saved by itself has no prefix, and passes under any.
    prefix, *others = dict.fromkeys(filter(None, map(_common_prefix, samples))) or [""]
    model = Draft(
        model_types=model_types_of(first),
        architectures=list(dict.fromkeys(classes)),
        assumes=_assumptions(samples),
        fields=fields,
        rules=[_unless_head_size(rule, fields) for rule in rules if _may_hold(rule, first)],
        prefix=prefix,
        other_names=[{prefix: other} for other in others],
    )
    samples = [each.with_prefix(model.prefix, _common_prefix(each)) for each in samples]
    add_roles(model, samples, list(dict.fromkeys(role for each in samples for role in each.roles)))
    _add_heads(model, samples)
    return model


def model_types_of(sample: Sample) -> list[str]:
    model_type = sample.config.get("model_type")
    return [model_type] if isinstance(model_type, str) else []


def add_roles(model: Draft, samples: Sequence[Sample], roles: Sequence[str]) -> None:
    """Describe these roles of the samples in the model."""
    if not roles:
        return
    _add_fields(model, samples)
    observations = Observations(Draft(fields=model.fields).parsed(), samples)
    known = {stack for role in model.tensors for stack in stacks_of(role)}
    stacks = [stack for stack in dict.fromkeys(s for role in roles for s in stacks_of(role)) if stack not in known]
    model.counts.update(_counts(observations, stacks, model.fields))
    for role in roles:
        shape = [_size(observations, role, axis, model) for axis in range(observations.rank(role))]
        when, required = _presence(observations, role, model)
        model.tensors[role] = TensorEntry(None if observations.has_other_ranks(role) else shape, when, required)


def _may_hold(rule: str, sample: Sample) -> bool:
    """The heads need not divide the hidden size where a field of the project's own may give their size."""
    own = [key for key, value in sample.flat.items() if is_size(value) and not is_key_of(key, *table.SIZES)]
    is_about_hidden = keys_of(parse_formula(rule).names, table.HIDDEN)
    return not is_about_hidden or not any(_OWN_HEAD_SIZE.search(key) for key in own)


def _unless_head_size(rule: str, fields: Fields) -> str:
    """Nor need they in another checkpoint that states a head size."""
    scope = scope_of(parse_formula(rule).names[0], table.HIDDEN)
    if scope is None:
        return rule
    aliases = [scope + name for name in table.HEAD_SIZE.names]
    fields[f"{scope}stated_head_size"] = FieldEntry("number", aliases=aliases, default="0")
    return f"{rule} or {scope}stated_head_size > 0"


def _classes(sample: Sample) -> list[str]:
    names = sample.config.get("architectures")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _common_prefix(sample: Sample) -> str:
    """The first step of the names of the layers, if it is also that of an embedding."""
    steps = {stacks_of(role)[0].partition(".")[0] for role in sample.roles if stacks_of(role)}
    outside = {role.partition(".")[0] for role in sample.roles if not stacks_of(role) and EMBEDDING.search(role)}
    return f"{steps.pop()}." if len(steps) == 1 and steps <= outside else ""


def _assumptions(samples: Sequence[Sample]) -> Json:
    """The options whose effect no sample shows. A config with another value is not judged."""
    assumes: Json = {}
    for key in dict.fromkeys(key for each in samples for key in each.flat):
        values = [each.flat.get(key) for each in samples]
        if _HARMLESS.search(key) or _TIE.search(key) or is_key_of(key, *table.SIZES, *table.PER_LAYER):
            continue
        # A factor of 1 or a count of 0 leaves no trace in a shape.
        is_plain_number = any(type(value) is int and value > 1 for value in values)
        is_plain_float = any(type(value) is float for value in values) and not _MULTIPLIER.search(key)
        if not is_plain_number and not is_plain_float and not any(_is_bias_flag(key, value) for value in values):
            assumes[key] = [value for position, value in enumerate(values) if value not in values[:position]]
    return assumes if samples[0].config_name in (None, GGUF_METADATA) else assumes | ASSUMED_EMPTY


def _is_bias_flag(key: str, value: object) -> bool:
    return "bias" in key and type(value) is bool


def _add_fields(model: Draft, samples: Sequence[Sample]) -> None:
    """Declare every field that a formula might use. Those that none does are dropped before the contract is written."""
    fields = model.fields
    aliases = {alias for field in fields.values() for alias in field.aliases}
    for each in samples:
        for key, value in each.flat.items():
            if type(value) in (int, bool) and key not in aliases:
                fields.setdefault(key, FieldEntry("flag" if type(value) is bool else "number"))
        for key in per_layer_keys(each.flat):
            if isinstance(each.flat[key][0], str):
                field = fields.setdefault(key, FieldEntry("list"))
                field.values = list(dict.fromkeys([*(field.values or ()), *map(str, each.flat[key])]))
        if stated(each.config, GGUF_TOKENS) is not ABSENT:
            fields[GGUF_TOKENS] = FieldEntry("list")
    flat, is_gguf = samples[0].flat, samples[0].config_name == GGUF_METADATA
    for heads in keys_of(flat, table.HEADS):
        scope = scope_of(heads, table.HEADS) or ""
        hidden = size_key(flat, table.HIDDEN, scope)
        if not hidden or not is_size(flat[heads]):
            continue
        implied = {table.KV_HEADS: heads, table.HEAD_SIZE: f"{hidden} / {heads}"}
        for size, default in implied.items():
            # Another checkpoint may well state what these leave to the usual default.
            key = next(iter(keys_of(fields, size, scope=scope)), scope + size.names[-1 if is_gguf else 0])
            if any(each.flat.get(key) is None for each in samples):
                entry = fields.setdefault(key, FieldEntry("number"))
                entry.default = entry.default or default
        for key in keys_of(flat, table.FEED_FORWARD, scope=scope):
            if flat[key] is None:
                fields.setdefault(key, FieldEntry("number"))


def _counts(observations: Observations, stacks: list[str], fields: Fields) -> dict[str, str]:
    """The field that counts each list. One that fits several lists goes to the one that it names, or the largest."""
    numbers = [key for key, field in fields.items() if field.is_number]
    sizes = Counter(stack for role in observations.roles() for stack in stacks_of(role)[-1:])
    counts: dict[str, str] = {}
    for stack in sorted(stacks, key=lambda stack: -sizes[stack]):
        rows = observations.counts(stack)
        seen = [row.seen for row in rows]
        fitting = [key for key in numbers if observations.evaluate(key, rows) == seen]
        if len(set(seen)) == 1:
            is_experts = "expert" in stack.rpartition("}")[0].rpartition("}")[2] or stack.count("{") > 1
            fitting = [key for key in fitting if _COUNT_WORDS.search(key) and ("expert" in key) == is_experts]
            fitting = [key for key in fitting if "per_" not in key]
            fitting = [key for key in fitting if counts_modules(key)] or fitting
            named = [key for key in fitting if _part_of(key) and _part_of(key) == _part_of(stack)]
            plain = [key for key in fitting if _part_of(key) in (None, "text") and key not in counts.values()]
            fitting = named or ([] if _part_of(stack) in ("vis", "audio") and len(stacks) > 1 else plain)
            fitting = keys_of(fitting, *LAYER_COUNTS, table.EXPERTS) or fitting
        if len(fitting) == 1:
            counts[stack] = fitting[0]
            _mark_as_size(fields, fitting[0])
    return counts


def _mark_as_size(fields: Fields, key: str) -> None:
    """A field that alone sizes or counts something is a whole number, though 0 and -1 may have a meaning."""
    field = fields[key]
    if field.type == "number":
        field.type, field.min = "size", -1 if field.min is None else field.min


def _part_of(name: str) -> str | None:
    return next((part for part in reversed(_PARTS) if re.search(rf"(^|[._])({_PARTS[part]})", name)), None)


def _size(observations: Observations, role: str, axis: int, model: Draft) -> Axis:
    rows = observations.sizes(role, axis)
    if rows[0].numbers:
        return _size_by_layer(observations, rows, model)
    sizes = plausible_sizes(observations, rows, role, model) if observations.samples[0].flat else []
    used = dict.fromkeys(names_in(*sizes))
    for key in used if len(sizes) == 1 else keys_of(used, *table.SIZES):
        _mark_as_size(model.fields, key)
    # An adapter's other sizes are those of the model that it adapts, which the config does not describe.
    return sizes if sizes or ADAPTER.search(role) else seen_size(observations, rows, model, _HARMLESS)


def _size_by_layer(observations: Observations, rows: Sequence[Row], model: Draft) -> Axis:
    """A size that differs from layer to layer: an entry of a list in the config, or else as it was seen."""
    for key, value in observations.samples[rows[0].sample].flat.items():
        lists = [observations.samples[row.sample].flat.get(key) for row in rows]
        entries = [each[row.numbers[0] :][:1] for each, row in zip(lists, rows, strict=True) if isinstance(each, list)]
        if isinstance(value, list) and entries == [[row.seen] for row in rows]:
            model.fields.setdefault(key, FieldEntry("list")).type = "list"
            model.assumes.pop(key, None)
            return [f"{key}[i]"]
    return seen_size(observations, rows, model, _HARMLESS)


def _presence(observations: Observations, role: str, model: Draft) -> tuple[str | None, bool]:
    """A role's ``when`` and ``required``."""
    fields, samples = model.fields, observations.samples
    rows = observations.presence(role, model.counts)
    flags = [key for key, field in fields.items() if field.type == "flag"]
    if all(row.seen for row in rows):
        switches = {key: {each.flat.get(key) for each in samples} - {None} for key in flags if "bias" in key}
        tests = [key if True in seen else f"not {key}" for key, seen in switches.items() if len(seen) == 1]
        when = " and ".join(tests) if role.endswith("bias") else ""
        return when or None, True
    lists = [key for key, field in fields.items() if field.type == "list" and field.values is not None]
    pairs = [pair for pair in candidate_tests(fields, flags + lists, len(stacks_of(role))) if "i ==" not in pair[0]]
    if stacks_of(role):
        pairs += [(f"i >= {key}", f"i < {key}") for key in fields if "dense" in key and key not in flags + lists]
    condition = fit_condition(observations, rows, pairs)
    if condition and "unknown" not in condition and (stacks_of(role) or "bias" in role):
        return condition, True
    if len(stacks_of(role)) != 1 or not all(role in each.roles for each in samples):
        return None, False
    layers = {number: f"i in {sorted(n for (n,) in each.roles[role])}" for number, each in enumerate(samples)}
    return for_seen_sizes(observations, layers, model, _HARMLESS) or "unknown", True


def _add_heads(model: Draft, samples: Sequence[Sample]) -> None:
    """Let an output head be tied to the embedding, and let another class lack a task head or a pooler."""
    tensors, fields, prefix = model.tensors, model.fields, model.prefix
    outside = [role for role in tensors if not stacks_of(role)]
    heads = [role for role in outside if HEAD.search(role) and not EMBEDDING.search(role)]
    flags = [key for key, field in fields.items() if field.type == "flag" and _TIE.search(key)]
    for head in heads:
        holder = next(each for each in samples if head in each.roles)
        for embedding in (role for role in outside if EMBEDDING.search(role)):
            if holder.roles.get(embedding) != holder.roles[head]:
                continue
            # Leaving the head out is how a GGUF file says that it is tied.
            is_always = holder.config_name == GGUF_METADATA or ((head, embedding) in holder.ties and not flags)
            if not flags and not is_always:
                fields["tie_word_embeddings"] = FieldEntry("flag", default="False")
            condition = "True" if is_always else " or ".join(flags or ["tie_word_embeddings"])
            tensors[head].tied_to[embedding] = condition
            lacking = [each for each in samples if head not in each.roles]
            if is_always or all(any(each.flat.get(flag) for flag in flags) for each in lacking):
                tensors[head].required = True
            if holder.config_name != GGUF_METADATA:
                tensors[embedding].tied_to[head] = condition
    task_heads = [role for role in outside if role in heads or not role.startswith(prefix)]
    modules = Counter(role.partition(".")[0] + "." for role in task_heads if not role.startswith(prefix))
    poolers = {role[: role.index("pooler.")] + "pooler." for role in outside if "pooler." in role}
    model.optional = [[each] for each in sorted({module for module, count in modules.items() if count > 1} | poolers)]
    for role in task_heads if model.architectures else ():
        fields["architectures"] = FieldEntry("list", default="['']")
        classes = dict.fromkeys([*_classes(each), ""][0] for each in samples if role in each.roles)
        tensors[role].when = tensors[role].when or f"architectures[0] in {list(classes)!r}"
