"""Finds the options of an architecture by experiment: it changes one field, and sees whether the output changes.

The first round tries each field on the control. A field with no effect there may need another, as `sliding_window`
needs `use_sliding_window`, so the second round tries it on top of the fields whose names share a word with it.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from pytest_ckptguard.checkpoints.builders.configs import Config, changed, flattened, is_size, keys_of, scope_of
from pytest_ckptguard.checkpoints.builders.reference_model import (
    MOST_PARAMETERS,
    NO_EFFECT,
    NoReference,
    ReferenceModel,
    Run,
    architectures_for,
    size_of,
)
from pytest_ckptguard.checkpoints.builders.variations import shrunk
from pytest_ckptguard.checkpoints.faults.options import rope
from pytest_ckptguard.checkpoints.faults.options.fields import ParsedConfig
from pytest_ckptguard.checkpoints.faults.options.values import ACTIVATION, EPSILON, Sizes, proposals
from pytest_ckptguard.checkpoints.model import config_fields as table
from pytest_ckptguard.checkpoints.model.outputs import Inputs
from pytest_ckptguard.checkpoints.model.siblings import CONTROL, Sibling, Siblings
from pytest_ckptguard.checkpoints.model.tensor_names import place_of
from pytest_ckptguard.formats.tensor import Array, Shape

_CLEAR_EFFECT = 0.15  # it stands well above the rounding of bfloat16, so no stronger value is tried
_LEAST_EFFECT = 0.01  # a model that is closer is as good as the same, as with an approximate GELU
_MOST_BASES = 4
_PLAIN_WORDS = {"use", "num", "n", "size", "dim", "type", "types", "layer", "layers", "attention", "attn", "max", "per"}
_IMPLIED_WORDS = {"window": r"layer_types|pattern|every_n", "experts": r"group|topk|top_k"}
_GROUP_KEYS = ("n_group", "topk_group", "num_experts_per_tok")

_Choices = Iterable[tuple[Any, Config]]  # values of a field, each with all the changes that it takes


def find_siblings(config: Config, stored: Mapping[str, Shape], inputs: Inputs) -> Siblings:
    """Make the siblings of the checkpoint that has this config and these tensors."""
    why = "transformers has no model for this config"
    try:
        architectures = architectures_for(config)
    except NoReference as error:
        return Siblings(why_none=str(error))
    for architecture in architectures:
        try:
            is_large = size_of(architecture, config) > MOST_PARAMETERS
            tiny = changed(config, _tiny_sizes(config)) if is_large else config
            if is_large and size_of(architecture, tiny) > MOST_PARAMETERS:
                raise NoReference(f"the model is too large, and no tiny {architecture.name} could be made from it")
            reference = ReferenceModel(architecture, tiny, stored, inputs)
            search = _Search(reference, tiny)
            if not is_large:
                _require_same_shapes(search.control_tensors, stored, architecture.name)
        except NoReference as error:
            why = str(error)
        except Exception as error:  # each architecture refuses in its own way
            why = f"transformers cannot run {architecture.name} on token ids alone ({type(error).__name__}: {error})"
        else:
            model = reference.control.model
            return Siblings(
                tuple(search.siblings()),
                architecture=architecture.name,
                widths=tuple(reference.control.widths.items()),
                is_decoder=model.can_generate(),
                has_other_head=model.base_model is not model and "logits" not in reference.control.outputs,
                is_shrunk=is_large,
                ignored=tuple(search.ignored()),
                faint=tuple(search.faint()),
            )
    return Siblings(why_none=why)


@dataclass(eq=False)
class _Trial:
    """A model that transformers has run. It is an option where it has a field."""

    config: ParsedConfig
    run: Run
    base: "_Trial | None" = None  # the same model without the option
    label: str = ""
    value: Any = None
    old: Any = None
    container: str = ""
    effect: float = 0.0
    changes: Config = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.label}:{_spelled(self.value)}" if self.label else ""

    def chain(self) -> Iterator["_Trial"]:
        """Give this model, and then each that it builds on."""
        yield self
        yield from self.base.chain() if self.base else ()


class _Search:
    def __init__(self, reference: ReferenceModel, config: Config) -> None:
        self._reference = reference
        self._control = _Trial(ParsedConfig(reference.architecture, config), reference.control)
        self._options: dict[str, _Trial] = {}  # by name
        self._by_key: dict[str, _Trial] = {}  # the first option of each field
        self._dormant: dict[str, _Trial] = {}  # the last change of each field that had no effect
        self._tried: dict[str, list[_Trial]] = {}  # all changes of each field to the control
        self._faint: dict[str, None] = {}
        self._runs: dict[str, Run | None] = {}  # by config
        self._arrays: dict[int, tuple[Any, Array]] = {}
        self.control_tensors = self._tensors(reference.control)
        text = reference.control.model.config.get_text_config()
        layers, heads = (getattr(text, name, 0) or 0 for name in ("num_hidden_layers", "num_attention_heads"))
        self._sizes = Sizes(layers, heads, len(reference.inputs.long[0]), reference.architecture.activations)

    def siblings(self) -> Iterator[Sibling]:
        fields = self._control.config.fields
        idle = [key for key in fields if not self._vary(key, self._control)]
        # A number comes before the switch that turns it on, so that the option is named after it.
        for key in sorted(idle, key=lambda key: isinstance(fields[key].value, bool | str | list) or "layer" in key):
            any(self._vary(key, base) for base in self._bases_for(key))
        for number in range(len(self._control.config.ropes())):
            any(self._vary_rope(number, base) for base in (self._control, *self._with_new_layers()))

        outputs = self._control.run.outputs
        description = "the family's own config, with weights in which every option shows"
        slack = self._slack_of_gelu(self._control, fields)
        yield Sibling(
            CONTROL, "", description, self._control.config.stated, self.control_tensors, outputs, outputs, slack=slack
        )
        yield from map(self._sibling, self._options.values())

    def ignored(self) -> Iterator[tuple[str, Config]]:
        """Give each stated key that no option has needed and whose other values had no effect, with such a config."""
        stated = flattened(self._control.config.stated)
        needed = {key for option in self._options.values() for each in option.chain() for key in each.changes}
        for key, trials in self._tried.items():
            if stated.get(key) is not None and key not in needed and not any(trial.effect for trial in trials):
                yield from ((key, trial.config.stated) for trial in trials)

    def faint(self) -> Iterator[str]:
        """Give the fields and the RoPE types that move the output, and too little to be an option."""
        judged = {name for option in self._options.values() for name in (option.label, option.name)}
        return (name for name in self._faint if name not in judged)

    def _vary(self, key: str, base: _Trial) -> bool:
        """Try other values of a field on top of ``base``, and tell whether one of them is an option."""
        found = base.config.fields.get(key)
        for values in proposals(found, self._sizes) if found else ():
            option = self._choose(base, key, base.config.value_of(key), [(value, {key: value}) for value in values])
            if option:
                self._by_key.setdefault(key, option)
        return key in self._by_key

    def _vary_rope(self, number: int, base: _Trial) -> bool:
        """Try other values and types for one block of RoPE parameters, and tell whether any is an option."""
        known, block = len(self._options), base.config.ropes()[number]
        for found in block.fields():
            for values in proposals(found, self._sizes):
                self._choose_in(block, base, found.name, [(v, block.with_values({found.name: v})) for v in values])
        if base.config.splits_a_pair:  # the rest is tried on an option that turns whole pairs
            even = next((each for each in self._options.values() if not each.config.splits_a_pair), None)
            return even is not None and self._vary_rope(number, even)
        self._refine(block, base)
        for rope_type in self._reference.architecture.rope_types if block.is_main else ():
            # The model's own scaling may act only on far longer inputs, so it too is made anew, from none.
            start = self._without_scaling(block, base) if rope_type == block.type else base
            option = self._with_rope_type(number, start, rope_type) if start else None
            if option:
                self._refine(option.config.ropes()[number], option)
        return len(self._options) > known

    def _with_rope_type(self, number: int, base: _Trial, rope_type: str) -> _Trial | None:
        block = base.config.ropes()[number]
        tables = [(name, table) for name, table in base.run.model.named_buffers() if name.endswith("inv_freq")]
        own = [table for name, table in tables if block.kind in name] or [table for _, table in tables] or [()]
        for original in rope.ORIGINAL_LENGTHS:
            changes = block.with_type(rope_type, self._sizes.length, len(own[-1]), original)
            if option := self._choose_in(block, base, rope.TYPE, [(rope_type, changes)]):
                return option
        return None

    def _without_scaling(self, block: rope.Rope, base: _Trial) -> _Trial | None:
        trial = self._try(base, block.without_scaling()) if block.type != "default" else None
        return trial and replace(trial, changes={})

    def _refine(self, block: rope.Rope, base: _Trial) -> None:
        for keys in block.refinements():
            name, value = next(iter(keys.items()))
            self._choose_in(block, base, name, [(value, block.with_values(keys))])

    def _choose_in(self, block: rope.Rope, base: _Trial, name: str, choices: _Choices) -> _Trial | None:
        key = block.scope + (name if block.is_main else f"{block.kind}.{name}")
        old = block.type if name == rope.TYPE else block.block.get(name)
        return self._choose(base, key, old, choices, block.container_of(name))

    def _choose(self, base: _Trial, key: str, old: Any, choices: _Choices, container: str = "") -> _Trial | None:
        """Record as an option the first value with a clear effect, or else the one with the largest."""
        trials = []
        for value, changes in choices:
            trial = self._try(base, changes)
            if trial is None or (value is None and trial.config.value_of(key) is not None):
                continue
            trial.label, trial.value, trial.old = key.removeprefix("text_config."), value, old
            trial.container = container
            trials.append(trial)
            if trial.effect >= _CLEAR_EFFECT or (trial.effect == 0 and isinstance(value, float)):
                break
        if base is self._control:
            self._tried.setdefault(key, []).extend(trials)
        best = max(trials, key=lambda trial: trial.effect, default=None)
        if best is None or best.effect <= _LEAST_EFFECT:
            is_scaling = best and key.endswith(rope.TYPE) and best.value != "default"
            if best and (is_scaling or best.effect > NO_EFFECT):
                self._faint[best.name if is_scaling else best.label] = None
            is_switch = best and best.effect <= NO_EFFECT and not isinstance(trials[0].value, float | None)
            if is_switch and base is self._control:
                self._dormant.setdefault(key, trials[0])
            return None
        if best.name in self._options or any(best.run is other.run for other in self._options.values()):
            return None
        self._options[best.name] = best
        return best

    def _try(self, base: _Trial, changes: Config) -> _Trial | None:
        try:
            config = base.config.with_changes(changes)
        except ValueError:
            return None
        is_of_rope = any(key.rpartition(".")[2] in rope.KEYS for key in changes)
        if config.splits_a_pair and (is_of_rope or not base.config.splits_a_pair):
            return None
        if _lacks_window(config.saved):  # it is no model yet, but a window may be tried on top of it
            return _Trial(config, base.run, base, changes=changes)
        text = json.dumps(config.saved, sort_keys=True)
        if text not in self._runs:
            try:
                self._runs[text] = self._reference.run(config.stated) if _is_determinate(config.saved) else None
            except Exception:  # each architecture refuses a value in its own way
                self._runs[text] = None
        run = self._runs[text]
        if run is None or run.widths != base.run.widths:
            return None
        return _Trial(config, run, base, effect=run.distance_to(base.run.outputs), changes=changes)

    def _bases_for(self, key: str) -> Iterator[_Trial]:
        """Give the models on top of which a field may have an effect."""
        words = _words_of(key)

        def related(trials: Mapping[str, _Trial]) -> list[_Trial]:
            others = (trial for other, trial in trials.items() if other != key)
            return [trial for trial in others if words & _words_of(f"{trial.label}_{trial.value}")]

        # An option that needed others has them turned on, and a size of the experts or a window makes room.
        options = [each for each in related(self._by_key) if _makes_room(each) or each.base is not self._control]
        options.sort(key=lambda option: option.base is self._control)
        yield from options[:_MOST_BASES]
        switches = related(self._dormant)
        together = {name: value for trial in switches for name, value in trial.changes.items()}
        # A list of kinds comes last, as it overrules the numbers that it is usually worked out from.
        plain = {name: value for name, value in together.items() if not isinstance(value, list)}
        for base, changes in product((self._control, *options[:1]), (plain, together)):
            trial = self._try(base, changes) if changes else None
            if trial:
                yield trial
        yield from self._with_new_layers()

    def _with_new_layers(self) -> list[_Trial]:
        """Return an option with a kind of layer that the control is too shallow to have, if there is one."""
        usual = _layer_kinds(self._control)
        return [option for option in self._options.values() if _layer_kinds(option) > usual][:1]

    def _sibling(self, option: _Trial) -> Sibling:
        base = option.base or self._control
        return Sibling(
            option.label,
            _spelled(option.value),
            self._description(option),
            option.config.stated,
            self._tensors(option.run),
            option.run.outputs,
            base.run.outputs,
            next((each.name for each in base.chain() if each.label), ""),
            option.container,
            max(1.0, option.run.sensitivity / max(self._control.run.sensitivity, NO_EFFECT)),
            option.run.distance_with_one_epsilon(option.value)
            if EPSILON.search(option.label)
            else self._slack_of_gelu(option, option.changes),
            tuple(self._added(option.run, base.run)),
        )

    def _slack_of_gelu(self, trial: _Trial, keys: Iterable[str]) -> float:
        """Return how far the output moves if the GELU that these keys name is computed as a sigmoid."""
        gelus = [key for key in keys if ACTIVATION.search(key) and str(trial.config.value_of(key)).startswith("gelu")]
        coarse = self._try(trial, dict.fromkeys(gelus, "quick_gelu")) if gelus else None
        return coarse.effect if coarse else 0.0

    def _description(self, option: _Trial) -> str:
        context: Config = {}
        for base in option.base.chain() if option.base else ():
            context |= {base.label: base.value} if base.label else base.changes
        context |= {key: value for key, value in option.changes.items() if "max_position" in key}
        said = f"`{option.label}` is {json.dumps(option.value)}, not {json.dumps(option.old)}"
        others = ", ".join(f"`{key}` {json.dumps(value)}" for key, value in context.items())
        return f"{said} (with {others})" if others else said

    def _added(self, run: Run, base: Run) -> Iterator[list[str]]:
        """Give the stored names of each role that only ``run`` has, if its output depends on them."""
        known = {place_of(name).role for name, _ in base.model.named_parameters()}
        roles: dict[str, dict[str, Any]] = {}
        for name, weight in run.model.named_parameters():
            if place_of(name).role not in known:
                roles.setdefault(place_of(name).role, {})[name] = weight
        for weights in roles.values():
            names = list(self._reference.stored_tensors(run.model, weights))
            if names and run.depends_on(weights.values()):
                yield names

    def _tensors(self, run: Run) -> dict[str, Array]:
        """Return the tensors as arrays. Those that models share are one object, so that they are hashed once."""
        found = {}
        for name, tensor in self._reference.stored_tensors(run.model).items():
            key = hash((tensor.data_ptr(), tensor.shape, tensor.stride()))
            found[name] = self._arrays.setdefault(key, (tensor, tensor.detach().numpy()))[1]
        return found


def _layer_kinds(trial: _Trial) -> set[str]:
    return set(getattr(trial.run.model.config.get_text_config(), "layer_types", None) or ())


def _makes_room(option: _Trial) -> bool:
    is_count = scope_of(option.label, table.EXPERTS) is not None
    return is_count or option.value is True or (option.label.endswith("window") and option.value is not None)


def _words_of(key: str) -> set[str]:
    name = key.rpartition(".")[2].lower()
    implied = {word for word, pattern in _IMPLIED_WORDS.items() if re.search(pattern, name)}
    return (set(name.split("_")) | implied) - _PLAIN_WORDS - {"true", "false", "none"}


def _lacks_window(config: Config) -> bool:
    """Tell whether some layers are to slide, and there is no window for them."""
    text = config.get("text_config") or config
    slides = "sliding_attention" in (text.get("layer_types") or ())
    return slides and "sliding_window" in text and not text["sliding_window"]


def _is_determinate(config: Config) -> bool:
    """Tell whether the chosen groups hold enough experts. If not, each runtime breaks the tie in its own way."""
    flat = flattened(config)
    for key in keys_of(flat, table.EXPERTS):
        groups, chosen, needed = (flat.get(key[: key.rfind(".") + 1] + name) for name in _GROUP_KEYS)
        if all(map(is_size, (flat[key], groups, chosen, needed))) and flat[key] // groups * chosen < needed:
            return False
    return True


def _spelled(value: Any) -> str:
    """Spell a value for an id, with no space or bracket."""
    if isinstance(value, list):
        return ",".join(_spelled(entry).removesuffix("_attention") for entry in value) or "none"
    return value if isinstance(value, str) else json.dumps(value)


def _require_same_shapes(tensors: Mapping[str, Array], stored: Mapping[str, Shape], architecture: str) -> None:
    for name, array in tensors.items():
        if tuple(stored.get(name, array.shape)) != array.shape:
            raise NoReference(
                f"{name} has the shape {tuple(stored[name])}, and {array.shape} in {architecture} of transformers"
            )


def _tiny_sizes(config: Config) -> Config:
    """Return the changes that make a real model tiny. Its vocabulary stays, so that its tokenizer still fits."""
    flat = flattened(config)
    changes = shrunk(config)
    heads = max((flat[key] for key in keys_of(flat, table.HEADS) if is_size(flat[key])), default=0)
    for key, value in flat.items():
        if not is_size(value):
            continue
        if scope_of(key, table.KV_HEADS) is not None:
            changes[key] = min(value, 2 if value < heads else 4)
        elif scope_of(key, table.HEADS) is not None:
            changes[key] = min(value, 4)
        elif scope_of(key, table.HEAD_SIZE) is not None or key.endswith("rotary_dim"):
            changes[key] = min(value, 16)
        elif scope_of(key, table.HIDDEN) is not None or key.endswith(("_rank", "embed_proj_dim", "embedding_size")):
            changes[key] = min(value, 64)
        elif scope_of(key, table.FEED_FORWARD) is not None or "intermediate_size" in key:
            changes[key] = min(value, 128)
        elif key.endswith(_GROUP_KEYS):
            changes[key] = min(value, 1 if key.endswith("topk_group") else 2)
    return changes
