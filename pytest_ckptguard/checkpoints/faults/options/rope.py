"""Proposes other rotary embeddings, in the spelling that the user's config has.

transformers 4 wrote `rope_theta` and `rope_scaling`, and transformers 5 writes `rope_parameters`, which may have a
block for each kind of layer.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pytest_ckptguard.checkpoints.builders.configs import Config, flattened, size_key
from pytest_ckptguard.checkpoints.faults.options.values import Field
from pytest_ckptguard.checkpoints.model import config_fields as table

NESTED, FLAT, TYPE = "rope_parameters", "rope_scaling", "rope_type"
_BESIDE = ("rope_theta", "partial_rotary_factor")  # the older spelling has these at the top level
KEYS = (NESTED, FLAT, *_BESIDE)
_OLDER_NAMES = {"rope_theta": ("rotary_emb_base",), "partial_rotary_factor": ("rotary_pct", "rope_pct")}
_CONTEXT, _ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
_FACTOR = 6  # no usual one, which a loader may have as a constant
# The first puts a tiny head's frequencies below, within and above the band that is blended. A head with few
# frequencies needs the second.
ORIGINAL_LENGTHS = (64, 16)
_OF_A_SCALING = re.compile(r"type$|(?<!rotary_)factor$|^beta_|mscale|^truncate$")
_YARN_KEYS = ({"attention_factor": 1.5}, {"beta_slow": 0.125}, {"beta_fast": 2.0})
_OTHER_BAND = {"low_freq_factor": 0.5, "high_freq_factor": 16.0}  # every published `llama3` has 1 and 4
_LATENT_YARN_KEYS = {"mscale_all_dim": 2.0, "mscale": 1.0}  # they also scale the scores of latent attention


@dataclass(frozen=True)
class Rope:
    """One block of RoPE parameters. Its methods return changes to the config, by dotted key."""

    scope: str  # such as "text_config."
    stated: Config  # that part of the user's config
    parsed: Config  # the same as transformers would write it
    kind: str  # of the layers that the block is for; empty where all share one
    is_main: bool  # it is the first block, whose type is varied too

    @classmethod
    def all_in(cls, scope: str, stated: Config, parsed: Config) -> list["Rope"]:
        """Return the blocks of one part of a config. That of the layers with full attention comes first."""
        if not (parsed.get(NESTED) or "rope_theta" in parsed):
            return []
        kinds = [kind for kind, block in (parsed.get(NESTED) or {}).items() if isinstance(block, dict)]
        kinds.sort(key=lambda kind: "full" not in kind)
        if not stated.get(NESTED):
            kinds = kinds[:1]  # the older spelling has keys of its own for the others
        return [cls(scope, stated, parsed, kind, number == 0) for number, kind in enumerate(kinds or [""])]

    @property
    def block(self) -> Config:
        """The parameters in effect."""
        beside = {key: self.parsed[key] for key in _BESIDE if self.parsed.get(key) is not None}
        nested = self.parsed.get(NESTED) or beside | (self.parsed.get(FLAT) or {})
        return dict(nested[self.kind] if self.kind else nested)

    @property
    def type(self) -> str:
        return str(self.block.get(TYPE, self.block.get("type", "default")))

    @property
    def turned(self) -> int | None:
        """How many of a head's values are turned, if the block gives that as a share."""
        flat = flattened(self.parsed)
        hidden, heads, size = (size_key(flat, field, "") for field in (table.HIDDEN, table.HEADS, table.HEAD_SIZE))
        head = flat[size] if size else flat[hidden] // flat[heads] if hidden and heads else None
        share = self.block.get("partial_rotary_factor")
        return int(head * share) if head and share else None

    def container_of(self, name: str) -> str:
        """Return the key that a loader must read to see this parameter."""
        return NESTED if self.stated.get(NESTED) else name if name in _BESIDE else FLAT

    def fields(self) -> Iterator[Field]:
        """Give the numbers of the block that can be changed on their own."""
        for name, value in self.block.items():
            has_other_name = name in _BESIDE and not self._is_nested and name not in self.stated
            is_tied_to_context = name == _ORIGINAL or (name == "factor" and _ORIGINAL in self.block)
            if isinstance(value, int | float) and not has_other_name and not is_tied_to_context:
                yield Field(name, value)

    def refinements(self) -> list[Config]:
        """Return values that few configs have, such as the optional keys of YaRN. The first of each set names it."""
        if self.type == "llama3":
            return [_OTHER_BAND]
        optional = [*_YARN_KEYS, *([_LATENT_YARN_KEYS] if "kv_lora_rank" in self.parsed else [])]
        return [keys for keys in optional if self.type == "yarn" and self.block.keys().isdisjoint(keys)]

    def with_values(self, values: Config) -> Config:
        return self._spelled(self.block | values)

    def without_scaling(self) -> Config:
        return self.with_type("default", 0, 0, 0)

    def with_type(self, rope_type: str, length: int, frequencies: int, original: int) -> Config:
        """Change the type. The context is the factor times the original one, whichever of them a loader reads."""
        scaling: Config = {"factor": float(_FACTOR)}
        sizes: Config = {}
        if rope_type == "default":
            scaling = {}
        elif rope_type == "proportional":
            scaling = {"partial_rotary_factor": 0.5 if frequencies % 4 else 0.25}
        elif rope_type == "dynamic":  # it begins past the stated context, which the factor extends
            sizes[_CONTEXT] = length // 2
        elif rope_type != "linear":
            if rope_type == "longrope":  # it switches between the short input and the long one
                original = length // 2
                scaling["short_factor"] = [1.0 + (n + 1) / 2 for n in range(frequencies)]
                scaling["long_factor"] = [3.0 + 2 * n for n in range(frequencies)]
            if rope_type == "llama3":
                scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
            scaling[_ORIGINAL] = original
            sizes = {_CONTEXT: original * _FACTOR, _ORIGINAL: original}
        kept = {key: value for key, value in self.block.items() if not _OF_A_SCALING.search(key)}
        if rope_type in ("default", "linear", "dynamic") and not any("scaling" in key for key in kept):
            kept.pop(_ORIGINAL, None)
        # transformers 4 takes the original length of LongRoPE only from the top level.
        known = {*self.parsed, *([_ORIGINAL] if rope_type == "longrope" and NESTED not in self.parsed else [])}
        changes = {self.scope + key: size for key, size in sizes.items() if key in known}
        return changes | self._spelled({**kept, TYPE: rope_type, **scaling})

    @property
    def _is_nested(self) -> bool:
        return bool(self.stated.get(NESTED)) or self._is_silent

    @property
    def _is_silent(self) -> bool:
        """Whether the user's config says nothing of RoPE. It then gets both spellings."""
        return not any(re.search("rope|rotary", key) for key in self.stated)

    def _spelled(self, block: Config) -> Config:
        changes: dict[str, Any] = {}
        if self._is_nested:
            changes[NESTED] = {**self.parsed[NESTED], self.kind: block} if self.kind else block
        if not (self.kind and self.stated.get(NESTED)):
            is_flat = FLAT in self.stated or not self.stated.get(NESTED)
            for key in _BESIDE:
                if key in block and (key in self.stated or (is_flat and block[key] != self.block.get(key))):
                    changes[key] = block[key]
                changes |= {name: block[key] for name in _OLDER_NAMES[key] if key in block and name in self.stated}
            if is_flat:
                changes[FLAT] = self._flat_scaling(block)
        return {self.scope + key: value for key, value in changes.items()}

    def _flat_scaling(self, block: Config) -> Config | None:
        rope_type = block.get(TYPE, block.get("type", "default"))
        beside = ("rope_theta",) if rope_type == "proportional" else _BESIDE  # there, the factor belongs to the type
        scaling = {key: value for key, value in block.items() if key not in (*beside, TYPE, "type")}
        if rope_type == "default" and not scaling:
            return None
        keys = [key for key in (TYPE, "type") if key in (self.stated.get(FLAT) or (TYPE, "type"))]
        return dict.fromkeys(keys, rope_type) | scaling
