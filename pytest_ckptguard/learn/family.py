"""Learn the contract of one family from its samples."""

import copy
import importlib.util
import json
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_ckptguard.checkpoints.builders.architecture import Architecture, find_architecture
from pytest_ckptguard.checkpoints.builders.configs import Json
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.from_transformers import offline_and_quiet
from pytest_ckptguard.learn.document import tidied, unconstrained
from pytest_ckptguard.learn.from_samples import add_roles, add_seen_sizes, learn_samples
from pytest_ckptguard.learn.from_survey import learn_architecture
from pytest_ckptguard.learn.renaming import has_other_names, renamed, stored_prefix
from pytest_ckptguard.learn.value_checks import add_number_checks, add_word_checks
from pytest_ckptguard.learn.weaken import weaken
from pytest_ckptguard.support.text import counted
from pytest_ckptguard.validator.contract import choose_model
from pytest_ckptguard.validator.contract_format import FORMAT, GGUF_METADATA, VERSION, parse_model


@dataclass
class Learned:
    """A contract as JSON, where it came from, and what it leaves open."""

    document: Json
    sources: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Learner:
    """Learns contracts, and surveys an architecture only once where families share it."""

    def __init__(self, use_transformers: bool = True) -> None:
        self.has_transformers = use_transformers and all(map(importlib.util.find_spec, ("torch", "transformers")))
        self._surveyed: dict[str, tuple[Json, str]] = {}

    def learn(self, samples: Sequence[Sample]) -> Learned:
        """The contract accepts every sample. The first is the family's valid checkpoint, if it has one."""
        models: Json = {}
        learned = Learned({"format": FORMAT, "version": VERSION, "models": models})
        groups: dict[str, list[Sample]] = defaultdict(list)
        for sample in samples:
            groups[json.dumps([sample.config_name, sample.config.get("model_type")])].append(sample)
        for group in groups.values():
            found = [{"config": group[0].config_name, **model} for model in self._models(group, learned)]
            for model in found:
                add_number_checks(model, group)
            for sample in group:
                parsed = [parse_model(model) for model in found]
                chosen = choose_model(parsed, sample.config, sample.weights)
                learned.notes += weaken(found[parsed.index(chosen or parsed[0])], [sample])
            for model in map(tidied, found):
                models[_name_for(model, models)] = model
        for name, model in models.items():
            learned.notes += [f"{name}: {note}" if len(models) > 1 else note for note in unconstrained(model)]
        return learned

    def _models(self, samples: list[Sample], learned: Learned) -> list[Json]:
        """The models for samples of one ``model_type``."""
        first = samples[0]
        is_described = first.config.get("model_type") or first.config.get("architectures")
        if self.has_transformers and first.config_name != GGUF_METADATA and is_described:
            try:
                models = self._from_transformers(samples, learned)
            except CheckpointError as error:
                learned.notes.append(f"{first.source}: {error}")
            else:
                if models:
                    return models
        usable = [sample for sample in samples if not sample.is_quantised] or samples
        learned.sources.append(counted(len(usable), "checkpoint") + " alone")
        if not any(sample.roles for sample in samples):
            learned.notes.append(f"the validator cannot list the tensors of {first.weights.file}, so none is checked")
        return [learn_samples(usable)]

    def _from_transformers(self, samples: list[Sample], learned: Learned) -> list[Json]:
        import transformers

        with offline_and_quiet(transformers), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the odd configs that are tried
            architecture = find_architecture(samples[0])
            if architecture is None:
                return []
            model, source = self._survey(architecture, samples[0])
        learned.sources.append(source)
        model = copy.deepcopy(model)
        add_word_checks(model, samples[0], architecture)
        if "architectures" not in samples[0].config:
            model["fields"]["architectures"]["default"] = repr([architecture.name])
        is_foreign = samples[0].config.get("model_type") not in (None, architecture.model_type)
        namings: dict[str, list[Sample]] = defaultdict(list)
        for sample in samples:
            if is_foreign or has_other_names(model, sample):
                namings[stored_prefix(model, sample)].append(sample)
        models = [renamed(model, group) for group in namings.values()]
        if is_foreign:
            return models
        plain = [each for each in samples if not each.is_quantised and not has_other_names(model, each)]
        add_seen_sizes(model, [each.with_prefix(model["prefix"], stored_prefix(model, each)) for each in plain])
        for sample in plain:
            if stored_prefix(model, sample) == model["prefix"]:
                extras = sample.unknown_roles(model)
                add_roles(model, [sample], extras)
                for role in extras:
                    model["tensors"][role] = {"shape": model["tensors"][role]["shape"], "required": False}
        return [model, *models]

    def _survey(self, architecture: Architecture, sample: Sample) -> tuple[Json, str]:
        key = json.dumps([architecture.name, {**sample.config, "model_type": None}], sort_keys=True)
        if key not in self._surveyed:
            model, fresh = learn_architecture(architecture, sample)
            source = f"{architecture.builds} models of {architecture.name} (checked on {fresh} fresh configs)"
            self._surveyed[key] = model, source
        return self._surveyed[key]


def _name_for(model: Json, taken: Json) -> str:
    config = model.get("config") or ""
    steps = [config.rpartition("/")[0], *model.get("model_types", ())[:1], config * (config == GGUF_METADATA)]
    name = "-".join(filter(None, steps)) or "model"
    return next(each for each in (name, *(f"{name}-{n + 2}" for n in range(len(taken)))) if each not in taken)
