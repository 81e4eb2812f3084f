"""Build an architecture under many configs, to find which fields shape which tensors.

The survey changes one field at a time, so that a changed tensor names its cause. A change that brings other tensors,
such as a flag for a gated layer, starts another round from there. Configs with many random changes come last.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_ckptguard.checkpoints.builders import variations
from pytest_ckptguard.checkpoints.builders.architecture import Architecture
from pytest_ckptguard.checkpoints.builders.configs import (
    HEAD_COUNTS,
    Config,
    changed,
    counts_modules,
    flattened,
    is_size,
    keys_of,
    per_layer_keys,
)
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.checkpoints.model import config_fields as table
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.learn.differences import Subject, are_equal, differences, shapes_agree
from pytest_ckptguard.validator.contract_config import ABSENT, stated

LABELS = "num_labels"
_MAX_BASES = 8
_MAX_WORDS = 10
_RANDOM_CONFIGS = 30
_LARGEST_COUNT = 16  # a larger number is taken for a width
_EQUAL_WIDTH = 240
# transformers makes these anew from the count of labels or of layers.
_DERIVED = ("id2label", "label2id", "stage_names", "out_features", "out_indices")
_UNKNOWN_WORD = "no_such_word"


class Survey:
    """What transformers built, and what each field was seen to do."""

    def __init__(self, architecture: Architecture, config: Config) -> None:
        self.architecture = architecture
        self.rng = random.Random(0)
        self.samples: list[Sample] = []
        self.causes: dict[Subject, set[str]] = defaultdict(set)
        self.relevant: dict[str, Sample] = {}  # the fields that change a tensor, each with a model where it does
        self.types: dict[str, str] = {}  # of every field that is varied
        self.words: dict[str, list[str]] = {}  # the values that were built, for a word or a list of words
        self.meaningful_nulls: set[str] = set()  # the fields for which null selects other tensors
        self.fixed: dict[str, list[Any]] = {}  # the fields that could not be varied, with the values that are safe
        self.aliases: dict[str, str] = {}
        self._varied: set[str] = set()
        self._tried_at_limits: set[str] = set()
        self._pending: list[Sample] = []
        self.start = self._first_sample(config)
        self.base = self.start
        self.bases: list[Sample] = []

    def run(self) -> None:
        self._add_undeclared_keys()
        self._try_other_lists()
        self._fill_nulls()
        self._vary_options(self.base, may_advance=True)
        self.base = self._vary_numbers(self.base)
        self.bases.append(self.base)
        self._vary_options(self.base, may_advance=False)
        self._try_limits()
        explored = set(self.base.roles)
        settings = {frozenset((key, self.base.flat.get(key)) for key in self._shaping_options())}
        while self._pending and len(self.bases) < _MAX_BASES:
            variant = self._pending.pop(0)
            options = frozenset((key, variant.flat.get(key)) for key in self._shaping_options())
            if variant.roles.keys() - explored or options not in settings:
                explored |= variant.roles.keys()
                settings.add(options)
                self.bases.append(variant)
                self._vary_numbers(variant)
                self._vary_options(variant, may_advance=False)
                self._try_limits()
        for key, kind in self.types.items():
            if kind in ("number", "numbers") and key not in self._varied:
                self.fixed[key] = [self.base.flat.get(key), None]
        self.samples += self.random_samples(_RANDOM_CONFIGS)
        self.samples += self._edge_samples()

    def random_samples(self, count: int, architecture: Architecture | None = None) -> list[Sample]:
        """Models with many fields changed at once. Where transformers refuses one, fewer are changed."""
        samples = []
        for number in range(count):
            base = self.bases[number % len(self.bases)]
            for share in (1.0, 1.0, 0.7, 0.5, 0.3, 0.2, 0.1):
                changes = self._random(base, share, has_equal_widths=number % 6 == 5)
                built = (architecture or self.architecture).build(changed(base.config, changes))
                if built:
                    samples.append(built)
                    break
        return samples

    def _shaping_options(self) -> set[str]:
        """The flags and words that change the shape of a tensor, and not only whether it exists."""
        keys = {key for subject, keys in self.causes.items() if subject.kind in ("shape", "count") for key in keys}
        return {key for key in keys if self.types.get(key) in ("flag", "word")}

    def _first_sample(self, config: Config) -> Sample:
        saved = self.architecture.saved_config(config)
        if saved is None:
            raise CheckpointError(f"transformers refuses its config ({self.architecture.last_error})")
        self.aliases = self.architecture.aliases(config)
        unsaved = {key: value for key, value in flattened(config).items() if stated(saved, key) is ABSENT}
        for key, value in unsaved.items():
            is_alias = key in self.aliases or (is_size(value) and self._find_alias(saved, key))
            if not is_alias and "." not in key and _is_shaping(key):
                saved[key] = value
        if any(isinstance(value, str) for key, value in config.items() if key in per_layer_keys(config)):
            # The list that transformers makes of a pattern would take the pattern's place.
            saved = changed(saved, {key: ABSENT for key in keys_of(saved, *table.PER_LAYER) if key not in config})
        saved = changed(saved, {**dict.fromkeys(_DERIVED, ABSENT), LABELS: 3, **_token_ids(saved)})
        sample = self.architecture.build(changed(saved, variations.shrunk(saved))) or self.architecture.build(saved)
        if sample is None:
            raise CheckpointError(f"transformers cannot build it ({self.architecture.last_error})")
        for key, value in sample.flat.items():
            kind = _type_of(key, value, sample.flat)
            if kind:
                self.types[key] = kind
            elif "." in key and key.endswith(".model_type"):
                self.fixed[key] = [value, None]
        self.samples.append(sample)
        return sample

    def _find_alias(self, config: Config, key: str) -> bool:
        """Whether a key is another name of a field, which then goes into ``aliases``."""
        flat = flattened(config)
        scope = key[: key.rfind(".") + 1]
        for value in (5040, 6, True, False, 0.37):
            saved = flattened(self.architecture.saved_config(changed(config, {key: value})) or {})
            if key in saved:
                return False
            for name in saved:
                if repr(saved[name]) == repr(value) != repr(flat.get(name)) and name.startswith(scope):
                    self.aliases[key] = name
                    return True
        return False

    def _add_undeclared_keys(self) -> None:
        for key in self.architecture.undeclared_keys(self.base.config):
            is_known = key in self.aliases or stated(self.base.config, key) is not ABSENT
            if not is_known and _is_shaping(key) and not self._find_alias(self.base.config, key):
                self.types[key] = "null"

    def _try_other_lists(self) -> None:
        """A list of words or of lists is not varied. It must stay as it is, unless it proves to change nothing."""
        for key, value in self.base.flat.items():
            if (
                key in self.types
                or key.endswith(_DERIVED)
                or not isinstance(value, list)
                or not _is_shaping(key)
                or variations.is_runs(value)
            ):
                continue
            others = [value[:-1], value + value[-1:], value[::-1], [_UNKNOWN_WORD] * len(value)]
            built = [self.architecture.build(changed(self.base.config, {key: other})) for other in others]
            is_refusing = isinstance(value[0], str) and built[-1] is None
            if is_refusing or not all(are_equal(each, self.base) for each in built if each):
                self.fixed[key] = [value, None]

    def _fill_nulls(self) -> None:
        """Find the type of each field that has no value, and give a value to those that change a tensor."""
        for key in [key for key, kind in self.types.items() if kind == "null"]:
            before = self.base
            as_number = self._vary(before, key, variations.other_values(key, None, before.flat, self.rng))
            as_flag = None if as_number and are_equal(as_number, before) else self._step(before, {key: True})
            if as_flag and (as_number is None or are_equal(as_number, as_flag)):
                self.types[key] = "flag"
                self.base = self._step(before, {key: False}) or before
            elif as_number:
                self.types[key] = "number"
                if key in self.relevant:
                    self.base = as_number
                if self._is_null_a_kind(before, key, as_number):
                    self.meaningful_nulls.add(key)
                    self._pending.append(before)
            else:
                del self.types[key]
                words = self.architecture.words_near(before.config, key.rpartition(".")[2])[:3]
                others = [self.architecture.build(changed(before.config, {key: v})) for v in (0.5, "tanh", *words)]
                is_harmless = any(others) and all(are_equal(other, before) for other in others if other)
                if not is_harmless and _is_shaping(key):
                    self.fixed[key] = [None]

    def _vary_options(self, base: Sample, may_advance: bool) -> None:
        """Flip each flag and try each word. With ``may_advance``, keep a change that only adds tensors."""
        flags = [key for key, kind in self.types.items() if kind == "flag"]
        if not may_advance:
            flags = self._suspects(base, {key: not base.flat.get(key) for key in flags})
        trials: list[Config] = [{key: not base.flat.get(key)} for key in flags]
        for key, kind in self.types.items():
            if kind in ("word", "words") and key not in self.words:
                self._try_words(base, key)
            if kind == "word" and key in self.relevant:
                trials += [{key: word} for word in self.words[key] if word != base.flat[key]]
            elif kind == "words" and key in self.relevant and not may_advance:
                trials += [{key: _ending_with(base.flat[key], word)} for word in self.words[key]]
        for changes in trials:
            after = self._step(base, changes)
            if after is None or are_equal(after, base):
                continue
            if not may_advance:
                self._pending.append(after)
            elif after.roles.keys() > base.roles.keys() and shapes_agree(after, base):
                self.base = base = after

    def _try_words(self, base: Sample, key: str) -> None:
        value, name = base.flat[key], key.rpartition(".")[2]
        if self.types[key] == "word":
            own, candidates = [value], self.architecture.words_near(base.config, name)[:_MAX_WORDS]
        elif isinstance(value, str):
            own, candidates = list(value), [w for w in self.architecture.words_near(base.config, "") if len(w) == 1]
        else:
            own, candidates = value, self.architecture.layer_kinds(base.config)
            candidates += self.architecture.value_in_effect({}, key) or []
        self.words[key] = list(dict.fromkeys(own))
        unknown = "?" if self.types[key] == "words" and isinstance(value, str) else _UNKNOWN_WORD

        def with_word(word: str) -> Config:
            return {key: word if self.types[key] == "word" else _ending_with(value, word)}

        for word in dict.fromkeys(candidates):
            if word not in self.words[key] and self._step(base, with_word(word)):
                self.words[key].append(word)
        built = self.architecture.build(changed(base.config, with_word(unknown)))
        if built and not are_equal(built, base):
            self.relevant.setdefault(key, base)
        elif built is None and self.types[key] == "word" and value not in self.architecture.activations:
            self.fixed[key] = [*self.words[key], None]  # the code tells words apart, and may know more than these
        if self.types[key] == "words":
            self._step(base, {key: value[::-1]})

    def _vary_numbers(self, base: Sample) -> Sample:
        """Give each number another value in turn, and return a model in which no two sizes are equal by habit."""
        keys = [key for key, kind in self.types.items() if kind in ("number", "numbers") and key not in self.fixed]
        if self.bases:
            idle = [key for key in keys if key not in self.relevant and key in self._varied]
            doubled = {key: (base.flat.get(key) or 3) * 2 for key in idle if self.types[key] == "number"}
            keys = [key for key in keys if key in self.relevant] + self._suspects(base, doubled)
        for key in keys:
            value = base.flat.get(key)
            if value is None and key in self._tried_at_limits:
                continue
            after = self._vary(base, key, variations.other_values(key, value, base.flat, self.rng))
            after = after or self._vary_in_pairs(base, key)
            if type(value) is float:
                self._step(base, {key: 0.0})
            if after is None or are_equal(after, base):
                continue
            if value is None and self._is_null_a_kind(base, key, after):
                self.meaningful_nulls.add(key)
            if after.roles.keys() > base.roles.keys() and not self.bases:
                return self._vary_numbers(after)
            if after.roles.keys() == base.roles.keys():
                base = after
            elif after.roles.keys() - base.roles.keys():
                self._pending.append(after)
        self._vary_lengths(base)
        return base

    def _suspects(self, base: Sample, changes: Config) -> list[str]:
        """Which of these fields need a trial of their own. Those that have changed nothing so far get one for all."""
        idle = {key: value for key, value in changes.items() if key not in self.relevant}
        built = self.architecture.build(changed(base.config, idle)) if idle else base
        return [key for key in changes if key not in idle] if built and are_equal(built, base) else list(changes)

    def _vary(self, base: Sample, key: str, values: Iterable[Any]) -> Sample | None:
        """The first of the values that transformers takes, alone or with the sizes that must fit it."""
        for value in values:
            if value == base.flat.get(key):
                continue
            alone = {key: value}
            fitted = variations.repaired(base.flat, alone, self.rng)
            after = self._step(base, alone)
            if fitted != alone and fitted[key] != base.flat.get(key):
                after = self._step(base, fitted)
            if after:
                self._varied.add(key)
                return after
        return None

    def _vary_in_pairs(self, base: Sample, key: str) -> Sample | None:
        """Double a size together with another, for a model that holds the two to a ratio or to a product."""
        if not is_size(base.flat.get(key)):
            return None
        for other, value in base.flat.items():
            if other != key and self.types.get(other) == "number" and is_size(value):
                for partner in (value * 2, value // 2):
                    after = self._step(base, {key: base.flat[key] * 2, other: partner}) if partner else None
                    if after:
                        self._varied.add(key)
                        return after
        return None

    def _vary_lengths(self, base: Sample) -> None:
        """Lengthen the lists that no field counts, such as the depths of a model's stages."""
        for keys in _lists_of_one_length(self.types, base.flat):
            if any(key in self.relevant for key in keys):
                self._step(base, {key: base.flat[key] + base.flat[key][-1:] for key in keys})

    def _try_limits(self) -> None:
        """Try the values that often mean "none" or "as the hidden size": 0, -1, null and that size."""
        for key in [key for key in self.relevant if self.types.get(key) == "number"]:
            base = self.relevant[key] if self.bases[-1].flat.get(key) is None else self.bases[-1]
            value = base.flat.get(key)
            is_positive = keys_of({key: value}, table.HIDDEN, table.LAYERS, table.VOCABULARY, table.HEAD_SIZE)
            if type(value) is float or is_positive or key in self._tried_at_limits:
                continue
            self._tried_at_limits.add(key)
            limits = (0, -1, 1, 2) if key in self.meaningful_nulls else (0, -1, 1)
            trials = [self._step(base, {key: limit}) for limit in limits]
            hidden = keys_of(base.flat, table.HIDDEN, scope=key[: key.rfind(".") + 1])
            if hidden and not counts_modules(key) and not keys_of({key: value}, *HEAD_COUNTS, table.KV_HEADS):
                self._step(base, {key: base.flat[hidden[0]]})
            null = self.architecture.build(changed(base.config, {key: None}))
            if null and self._is_null_a_kind(null, key, base):
                self.meaningful_nulls.add(key)
                self._pending += filter(None, [self._step(base, {key: None})])
            self._pending += [each for each in trials if each and each.roles.keys() - base.roles.keys()]

    def _is_null_a_kind(self, null: Sample, key: str, other: Sample) -> bool:
        """Whether null selects other tensors than a number does, and does not just stand for the hidden size."""
        if null.roles.keys() == other.roles.keys():
            return False
        hidden = keys_of(null.flat, table.HIDDEN, scope=key[: key.rfind(".") + 1])
        as_hidden = self.architecture.build(changed(null.config, {key: null.flat[hidden[0]]})) if hidden else None
        return as_hidden is None or not are_equal(as_hidden, null) or shapes_agree(null, other)

    def _edge_samples(self) -> Iterator[Sample]:
        """The default model, a deep one, and one with the default widths."""
        flat = self.base.flat
        widths = [key for key in self.relevant if self.types.get(key) in ("number", "numbers")]
        defaults = changed(self.architecture.saved_config({}) or {}, {**dict.fromkeys(_DERIVED, ABSENT), LABELS: 2})
        yield from filter(None, [self.architecture.build(changed(defaults, variations.shrunk(defaults)))])
        usual = flattened(defaults)
        published = {key: usual[key] for key in widths if usual.get(key) is not None and not counts_modules(key)}
        for changes in (variations.shrunk(self.base.config, layers=13), published):
            changes = variations.repaired(flat, variations.with_lists_resized(flat, changes), self.rng)
            yield from filter(None, [self.architecture.build(changed(self.base.config, changes))])

    def _random(self, base: Sample, share: float, has_equal_widths: bool) -> Config:
        """New values for this share of the fields. Equal widths show the projections that exist only between others."""
        changes: Config = {}
        for key, kind in self.types.items():
            value = base.flat.get(key)
            if (key in self.fixed and kind != "word") or value is None or (key != LABELS and self.rng.random() > share):
                continue
            if kind == "flag" and key in self.relevant:
                changes[key] = self.rng.random() < 0.5
            elif kind == "word" and key in self.relevant:
                changes[key] = self.rng.choice(self.words[key])
            elif kind == "words":
                entries = self.rng.choices(self.words[key], k=len(value))
                changes[key] = "".join(entries) if isinstance(value, str) else entries
            elif kind in ("number", "numbers") and (key in self.relevant or key == LABELS or share == 1):
                values = list(variations.other_values(key, value, base.flat, self.rng))
                changes[key] = values[0] if share == 1 or len(values) == 1 else values[1]
                if has_equal_widths:
                    changes[key] = _with_equal_widths(changes[key])
        for keys in _lists_of_one_length(self.types, base.flat) if share > 0.5 else ():
            length = self.rng.randint(1, 5)
            values_now = {**base.flat, **changes}
            changes.update({key: (values_now[key] * length)[:length] for key in keys})
        return variations.repaired(base.flat, variations.with_lists_resized(base.flat, changes), self.rng)

    def _step(self, before: Sample, changes: Config) -> Sample | None:
        """Build a model with these changes, and note what they did."""
        after = self.architecture.build(changed(before.config, variations.with_lists_resized(before.flat, changes)))
        if after is None:
            return None
        self.samples.append(after)
        for subject in differences(before, after):
            self.causes[subject].update(changes)
            for key in changes:
                self.relevant.setdefault(key, after)
        return after


def _is_shaping(key: str) -> bool:
    """RoPE's settings have several spellings, which transformers turns into each other, and they shape no weight."""
    return bool(flattened({key: 0})) and "rope" not in key


def _lists_of_one_length(types: dict[str, str], flat: Config) -> Iterable[list[str]]:
    """The lists that no field counts, grouped by length, since those of one length describe the same stages."""
    counted = {key for key, count in per_layer_keys(flat).items() if count}
    by_length = defaultdict(list)
    for key, value in flat.items():
        if types.get(key) in ("numbers", "words") and key not in counted and not variations.lists_layers(key, value):
            by_length[len(value)].append(key)
    return by_length.values()


def _type_of(key: str, value: Any, flat: Config) -> str | None:
    if key.endswith("model_type") or ".rope_type" in key:
        return None
    if key in per_layer_keys(flat) and isinstance(value[0], str):
        return "words"
    if variations.is_number_list(value):
        return "numbers"
    return {bool: "flag", int: "number", float: "number", str: "word", type(None): "null"}.get(type(value))


def _token_ids(config: Config, parent: str = "") -> Config:
    """Changes that keep the special tokens inside a vocabulary of any size."""
    changes: Config = {}
    for key, value in config.items():
        if isinstance(value, dict):
            changes.update(_token_ids(value, f"{parent}{key}."))
        elif key.endswith("_token_id") and is_size(value):
            changes[parent + key] = 0
    return changes


def _ending_with(entries: Any, word: str) -> Any:
    return entries[:-1] + (word if isinstance(entries, str) else [word])


def _with_equal_widths(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_equal_widths(entry) for entry in value]
    return _EQUAL_WIDTH if type(value) is int and value > _LARGEST_COUNT else value
