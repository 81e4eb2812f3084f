"""Learn the contract of one family from its samples."""

import copy
import importlib.metadata
import importlib.util
import io
import json
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace

from pytest_ckptguard.checkpoints.builders.architecture import Architecture, find_architecture, is_before_version_5
from pytest_ckptguard.checkpoints.builders.builder import Builder
from pytest_ckptguard.checkpoints.builders.configs import Json
from pytest_ckptguard.checkpoints.builders.diffusers_model import CLASS_KEY, find_diffusers_model
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.from_transformers import offline_and_quiet
from pytest_ckptguard.learn.document import unconstrained
from pytest_ckptguard.learn.entries import Draft, LearnedModel, as_document
from pytest_ckptguard.learn.from_formats import learn_conventions
from pytest_ckptguard.learn.from_samples import add_roles, learn_samples, model_types_of
from pytest_ckptguard.learn.from_survey import learn_builder
from pytest_ckptguard.learn.other_names import in_own_names
from pytest_ckptguard.learn.renaming import as_stored, has_other_names, stored_prefix
from pytest_ckptguard.learn.seen_sizes import add_seen_sizes
from pytest_ckptguard.learn.value_checks import add_number_checks, add_word_checks
from pytest_ckptguard.learn.weaken import weaken
from pytest_ckptguard.support.text import counted
from pytest_ckptguard.validator.contract_format import GGUF_METADATA, PROPOSED_SECTIONS
from pytest_ckptguard.validator.contract_model import choose_model


@dataclass
class Learned:
    """A contract as JSON, where it came from, and what it leaves open."""

    document: Json = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _library_for(sample: Sample) -> str | None:
    """The library that may have the sample's model, by the keys of its config."""
    if sample.config_name == GGUF_METADATA:
        return None
    if isinstance(sample.config.get(CLASS_KEY), str):
        return "diffusers"
    return "transformers" if sample.config.get("model_type") or sample.config.get("architectures") else None


class Learner:
    """Learns contracts, and surveys a model only once where families share it."""

    def __init__(self, use_libraries: bool = True) -> None:
        self._use_libraries = use_libraries
        self._surveyed: dict[str, tuple[Draft, str, str]] = {}

    def learn(self, samples: Sequence[Sample], builder: Builder | None = None) -> Learned:
        """The contract accepts every sample. The first is the family's valid checkpoint, if it has one.

        ``builder`` is the project's own. Raises CheckpointError if that builds the model of no sample.
        """
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")  # builders warn of the odd configs that are tried, and some print
            return self._learn(samples, builder)

    def _learn(self, samples: Sequence[Sample], builder: Builder | None) -> Learned:
        learned = Learned()
        groups: dict[str, list[Sample]] = defaultdict(list)
        for each in samples:
            names = [each.config_name, *map(each.config.get, ("model_type", CLASS_KEY, "peft_type"))]
            groups[json.dumps(names)].append(each)
        objections = {kind: _objection(builder, group[0]) for kind, group in groups.items() if builder}
        if builder and all(objections.values()):
            raise CheckpointError(next(iter(objections.values())))
        learned.notes += filter(None, objections.values())
        models: dict[str, LearnedModel] = {}
        for kind, group in groups.items():
            found = self._models(group, None if objections.get(kind) else builder, learned)
            _accept_samples(found, group, learned)
            for model in found:
                for draft in model:
                    draft.config = group[0].config_name
                    draft.drop_unused()
                models[_name_for(model.proved, models)] = model
        for name, model in models.items():
            learned.notes += [f"{name}: {note}" if len(models) > 1 else note for note in unconstrained(model)]
        learned.document, learned.notes = as_document(models), list(dict.fromkeys(learned.notes))
        return learned

    def _models(self, samples: list[Sample], own: Builder | None, learned: Learned) -> list[LearnedModel]:
        """The models for samples of one kind."""
        first, library = samples[0], _library_for(samples[0])
        if own:
            return self._from_builder(own, samples, learned)
        if library and self._use_libraries:
            try:
                with _builder_of(library, first) as builder:
                    return self._from_builder(builder, samples, learned)
            except CheckpointError as error:
                learned.notes.append(f"{first.source}: {error}")
        if not any(sample.roles for sample in samples):
            learned.notes.append(f"the validator cannot list the tensors of {first.weights.file}, so none is checked")
        return [_from_checkpoints([sample for sample in samples if not sample.is_quantised] or samples, learned)]

    def _from_builder(self, builder: Builder, samples: list[Sample], learned: Learned) -> list[LearnedModel]:
        first = samples[0]
        model = self._survey(builder, first, learned)
        add_seen_sizes(model, builder, samples)
        if isinstance(builder, Architecture):
            add_word_checks(model, first, builder)
            add_number_checks(model, samples)
            if "architectures" not in first.config:
                model.fields["architectures"].default = repr([builder.name])
            if is_before_version_5():
                learned.notes.append(
                    f"{_with_version('transformers')} lacks the words, the options and the names that version 5 added. "
                    "Learn again with version 5 to check the models that have them"
                )
        else:
            model.model_types = model_types_of(first)
        is_foreign = first.config.get("model_type") not in (None, *model.model_types)
        plain, namings = [], defaultdict(list)
        for sample in (in_own_names(model, each) for each in samples):
            if is_foreign or has_other_names(model, sample):
                namings[stored_prefix(model, sample)].append(sample)
            elif stored_prefix(model, sample) == model.prefix:
                plain.append(sample)
        models = [
            _with_guesses(as_stored(model, group, builder.build(group[0].config)), group, are_needed=True)
            for group in namings.values()
        ]
        return models if is_foreign else [_with_guesses(model, plain, are_needed=False), *models]

    def _survey(self, builder: Builder, sample: Sample, learned: Learned) -> Draft:
        config = {**sample.config, "model_type": None} if isinstance(builder, Architecture) else sample.config
        key = json.dumps([builder.name, config], sort_keys=True, default=str)
        if key not in self._surveyed:
            model, fresh = learn_builder(builder, sample)
            source = f"{builder.builds} models of {builder.name} (checked on {fresh} fresh configs)"
            self._surveyed[key] = model, source, builder.prefix
        model, source, builder.prefix = self._surveyed[key]
        learned.sources.append(source)
        return copy.deepcopy(model)


@contextmanager
def _builder_of(library: str, sample: Sample) -> Iterator[Builder]:
    """The library's builder for the sample, with the library kept quiet. Raises CheckpointError if it has none."""
    consequence = "so its model is only proposed"
    if not all(map(importlib.util.find_spec, ("torch", library))):
        packages = "'pytest-ckptguard[transformers]'" if library == "transformers" else f"{library} torch"
        raise CheckpointError(f"{library} is not installed, {consequence}. To prove it: pip install {packages}")
    try:
        module = importlib.import_module(library)
    except Exception as error:
        raise CheckpointError(f"{library} cannot be imported ({error}), {consequence}") from None
    with offline_and_quiet(module):
        builder = find_diffusers_model(sample) if library == "diffusers" else find_architecture(sample)
        if builder is None:
            name = next(filter(None, map(sample.config.get, (CLASS_KEY, "model_type", "architectures"))))
            advice = "A newer version may have it, and the setting `builder` proves a model of your own"
            raise CheckpointError(f"{_with_version(library)} does not have {name}, {consequence}. {advice}")
        try:
            yield builder
        except CheckpointError as error:
            raise CheckpointError(f"in {_with_version(library)}, {error}, {consequence}") from None


def _with_version(library: str) -> str:
    return f"{library} {importlib.metadata.version(library)}"


def _objection(builder: Builder, sample: Sample) -> str:
    """Why the project's builder is not that of the sample's model, if it is not."""
    built = builder.build(sample.config)
    if built is None:
        return f"the builder {builder.name} fails for the config of {sample.source}: {builder.last_error}"
    shares_names = any(f".{one}".endswith(f".{two}") for one in sample.roles for two in built.roles)
    if sample.roles and not shares_names and not sample.is_quantised:
        ours, theirs = next(iter(built.weights.tensors), "nothing"), next(iter(sample.weights.tensors))
        return f"the builder {builder.name} gives no name that {sample.source} has: it gives {ours}, not {theirs}"
    for name, tensor in () if sample.is_quantised else built.weights.tensors.items():
        stored = sample.weights.tensors.get(name, tensor).shape
        if stored != tensor.shape:
            return f"{name} has the shape {stored} in {sample.source}, but {tensor.shape} in the builder {builder.name}"
    return ""


def _with_guesses(proved: Draft, samples: list[Sample], are_needed: bool) -> LearnedModel:
    """Propose the samples' tensors that the builder does not have, and the checks that usual names suggest."""
    guessed = copy.deepcopy(proved)
    usable = [sample for sample in samples if not sample.is_quantised]
    parsed = proved.parsed()
    extras = list(dict.fromkeys(role for sample in usable for role in sample.unknown_roles(parsed)))
    extras = [role for role in extras if role not in proved.tensors]
    add_roles(guessed, usable, extras)
    if not are_needed:
        for role in extras:
            guessed.tensors[role].when, guessed.tensors[role].required = None, False
    add_number_checks(guessed, samples)
    return LearnedModel(proved, guessed)


def _from_checkpoints(samples: list[Sample], learned: Learned) -> LearnedModel:
    """What the samples suggest, and beneath it what the conventions of their format prove."""
    guessed, known = learn_samples(samples), learn_conventions(samples)
    add_number_checks(guessed, samples)
    checkpoints = counted(len(samples), "checkpoint")
    learned.sources.append(
        f"{checkpoints} and the conventions of the format" if known.tensors else f"{checkpoints} alone"
    )
    guessed.assumes |= known.assumes
    guessed.fields |= copy.deepcopy(known.fields)
    guessed.terms |= known.terms
    guessed.rules = list(dict.fromkeys([*known.rules, *guessed.rules]))
    guessed.counts |= known.counts
    for role, entry in known.tensors.items():
        guess = guessed.tensors[role]
        if guess.shape and entry.shape:
            guess.shape = [proof or axis for proof, axis in zip(entry.shape, guess.shape, strict=True)]
        if entry.required:
            guess.when, guess.required = entry.when, True
        guess.needed_with = entry.needed_with
    proved = replace(guessed, **{section: getattr(known, section) for section in PROPOSED_SECTIONS})
    return LearnedModel(proved, guessed)


def _accept_samples(models: list[LearnedModel], samples: list[Sample], learned: Learned) -> None:
    """Give up each check that refuses a sample, in the model that the validator would choose for that sample."""
    for stored in samples:
        sample = in_own_names(models[0].guessed, stored)
        for drafts in zip(*models, strict=True):
            parsed = [draft.parsed() for draft in drafts]
            chosen = choose_model(parsed, sample.config, sample.weights)
            learned.notes += weaken(drafts[parsed.index(chosen or parsed[0])], [sample])


def _name_for(model: Draft, taken: dict[str, LearnedModel]) -> str:
    config = model.config or ""
    steps = [config.rpartition("/")[0], *model.model_types[:1], config if config == GGUF_METADATA else ""]
    name = "-".join(filter(None, steps)) or "model"
    return next(each for each in (name, *(f"{name}-{n + 2}" for n in range(len(taken)))) if each not in taken)
