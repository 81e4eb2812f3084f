"""Forms that state the same rotary position embedding in other words."""

import re
from collections.abc import Iterator

from pytest_ckptguard.checkpoints.builders.transformers_source import source_of
from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
)
from pytest_ckptguard.checkpoints.faults.changes import skipped_for
from pytest_ckptguard.checkpoints.faults.forms.restating import (
    ROPE_KEYS,
    control_with,
    restating,
    transformers_config,
)
from pytest_ckptguard.checkpoints.model.config_fields import POSITIONS
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.json_text import without

_TYPE_KEYS = ("rope_type", "type")
_FRACTION = "partial_rotary_factor"
_ODD_THETA = 137.0  # nobody's default
_YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0}


def rope_of(config: Config) -> tuple[float, Config] | None:
    """The base and the scaling, where the config has one RoPE that both spellings can state."""
    block = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(block, dict) or any(isinstance(value, dict) for value in block.values()):
        return None
    theta = block.get("rope_theta", config.get("rope_theta"))
    # Such a model has its own names for these, or a second RoPE.
    others = {key for key in config if "rope" in key or "rotary" in key} - {*ROPE_KEYS, _FRACTION}
    has_own_keys = bool(others) or (_FRACTION in block and block[_FRACTION] != config.get(_FRACTION))
    # A model that transformers 5 still writes with `rope_theta` does not read `rope_parameters`.
    stays_flat = "rope_parameters" not in config and str(config.get("transformers_version", "0")) >= "5"
    if not isinstance(theta, int | float) or has_own_keys or stays_flat:
        return None
    scaling = without(block, "rope_theta", _FRACTION, *_TYPE_KEYS)
    kind = block.get("rope_type", block.get("type", "default"))
    return theta, {} if kind == "default" and not scaling else {"rope_type": kind, **scaling}


def _flat(config: Config, theta: float, scaling: Config) -> Config:
    return {**without(config, *ROPE_KEYS), "rope_theta": theta, "rope_scaling": scaling or None}


def _nested(config: Config, theta: float, scaling: Config) -> Config:
    return {**without(config, *ROPE_KEYS), "rope_parameters": {"rope_type": "default", **scaling, "rope_theta": theta}}


def _rope_theta(workspace: CaseWorkspace) -> Iterator[Change]:
    config = transformers_config(workspace)
    rope = rope_of(config)
    if rope:
        flat, nested = (spell(config, _ODD_THETA, rope[1]) for spell in (_flat, _nested))
        control = control_with(workspace, (flat if rope[1] else without(flat, "rope_scaling")) | nested)
        yield restating(workspace, flat, "top-level", control)
        yield restating(workspace, nested, "rope_parameters", control)


def _rope_scaling(workspace: CaseWorkspace) -> Iterator[Change]:
    config = transformers_config(workspace)
    rope = rope_of(config)
    if rope:
        theta, scaling = rope
        scaling = (
            {**scaling, "factor": 3.25} if "factor" in scaling else {**scaling, "rope_type": "linear", "factor": 3.25}
        )
        both = {**scaling, "type": scaling["rope_type"]}
        control = control_with(workspace, _flat(config, theta, both) | _nested(config, theta, scaling))
        yield restating(workspace, _flat(config, theta, without(both, "rope_type")), "type", control)
        yield restating(workspace, _flat(config, theta, scaling), "rope_type", control)
        yield restating(workspace, _nested(config, theta, scaling), "rope_parameters", control)


def _yarn_defaults(workspace: CaseWorkspace) -> Iterator[Change]:
    config = transformers_config(workspace)
    rope = rope_of(config)
    if rope is None:
        return
    theta, scaling = rope
    length = config.get("max_position_embeddings")
    if not scaling and type(length) is int and length >= 4:
        original = length // 4
        scaling = {"rope_type": "yarn", "factor": length / original, "original_max_position_embeddings": original}
    if scaling.get("rope_type") == "yarn" and all(scaling.get(k, v) == v for k, v in _YARN_DEFAULTS.items()):
        spell = _nested if "rope_parameters" in config else _flat
        control = control_with(workspace, spell(config, theta, {**scaling, **_YARN_DEFAULTS}))
        yield restating(workspace, spell(config, theta, without(scaling, *_YARN_DEFAULTS)), control=control)


def _no_rope_scaling(workspace: CaseWorkspace) -> Iterator[Change]:
    config = transformers_config(workspace)
    rope = rope_of(config)
    if rope and not rope[1]:
        flat = _flat(config, *rope)
        spellings = {
            "absent": without(flat, "rope_scaling"),
            "null": flat,
            "default": {**flat, "rope_scaling": {"rope_type": "default"}},
        }
        yield from (restating(workspace, other, name) for name, other in spellings.items() if other != config)
    elif not config.keys() & set(ROPE_KEYS) and _may_have_rope(workspace, config):
        source = source_of(config["model_type"])
        why = "" if "rope_theta" in source.defaults else source.why_unsure
        yield skipped_for(why, restating(workspace, {**config, "rope_scaling": None}, "null"))


def _may_have_rope(workspace: CaseWorkspace, config: Config) -> bool:
    """Whether this is an attention that names no RoPE, and has no table of positions either."""
    names = workspace.structure.tensors
    has_table = any(re.search(f"{POSITIONS.tensors}|relative_att", name) for name in names)
    return isinstance(config.get("model_type"), str) and "num_attention_heads" in config and not has_table


def _whole_factor(workspace: CaseWorkspace) -> Iterator[Change]:
    config = transformers_config(workspace)
    rope = rope_of(config)
    if rope:
        theta, scaling = rope
        spell = _nested if "rope_parameters" in config else _flat
        scaling = scaling or {"rope_type": "linear"}
        kind = {"type": scaling["rope_type"]} if spell is _flat else {}
        control = control_with(workspace, spell(config, theta, {**scaling, **kind, "factor": 7.0}))
        yield restating(workspace, spell(config, theta, {**scaling, **kind, "factor": 7}), control=control)


FORMS = (
    Fault(
        "rope-theta",
        "the RoPE base is only at the top level, or only in `rope_parameters`",
        _rope_theta,
        "transformers, which writes `rope_parameters` since version 5 and wrote `rope_theta` before",
    ),
    Fault(
        "rope-scaling",
        "a RoPE scaling has only `type`, only `rope_type`, or is in `rope_parameters`",
        _rope_scaling,
        "transformers, which has used `type`, then `rope_type`, then `rope_parameters`",
    ),
    Fault(
        "yarn-defaults",
        "a YaRN scaling leaves out `beta_fast` and `beta_slow`, which have their defaults",
        _yarn_defaults,
        "Qwen's settings for long contexts",
    ),
    Fault(
        "no-rope-scaling",
        "`rope_scaling` is absent, `null`, or of the type `default`",
        _no_rope_scaling,
        "different versions of transformers",
    ),
    Fault(
        "whole-factor",
        "the factor of a RoPE scaling is written as an integer",
        _whole_factor,
        "configs that were written by hand, such as DeepSeek's",
    ),
)
