"""Hold one config and one set of weights to one model of a contract, and choose that model."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .contract_config import ConfigValues, Violation
from .contract_format import Model, with_names
from .contract_namings import is_same_to_transformers, moved_beginnings, with_every_adapted_module, with_stacked_experts
from .contract_tensors import TensorCheck, find_prefix
from .errors import shortened, shown
from .gguf import ARCHITECTURE
from .info import OTHER, Unchecked, Weights

_UNTIL_ACCEPTED = "refuse nothing until `ckptguard learn --accept` turns them into rules"


@dataclass
class Outcome:
    """What a model of a contract makes of a config and its weights."""

    violation: Violation | None = None
    doubts: list[str] = field(default_factory=list)  # why the weights are not proved to be the model
    unchecked: list[Unchecked] = field(default_factory=list)  # single tensors
    found: int = 0  # how many of the tensors the model describes

    @property
    def is_held(self) -> bool:
        return not self.violation and not self.doubts


def choose_model(models: Sequence[Model], config: Mapping[str, Any], weights: Weights) -> Model | None:
    """The model of the config's ``model_type`` whose assumptions, class and names are most like the checkpoint's."""
    model_type = config.get("model_type")
    named = [model for model in models if model_type is None or model_type in model.model_types]
    named = named or [model for model in models if not model.model_types]
    if len(named) == 1:
        return named[0]
    return max(named, key=lambda model: _likeness(model, config, weights), default=None)


def names_found(model: Model, weights: Weights) -> int:
    """How many of the model's roles the weights have, proposed roles included."""
    model = model.proposed or model
    outside = sum(name in weights.tensors for name in model.tensors if not name.startswith(model.prefix))
    return find_prefix(model, weights.tensors)[1] + outside


def judge(models: Sequence[Model], config: Mapping[str, Any], file: str, weights: Weights) -> Outcome:
    """Hold a config, which messages call ``file``, and its weights to the one of these models that fits them best."""
    model = choose_model(models, config, weights)
    if model is None:
        return _of_unknown_type(models, config, file, weights)
    if config.get("auto_map") and _has_other_class([model], config):
        return Outcome(doubts=[f"{file} names a class with code of its own, which the contract does not describe"])
    outcome = _judge_by(ConfigValues(model, config, file), weights)
    if model.proposed is None or outcome.violation:
        return outcome
    proposed = _judge_by(ConfigValues(model.proposed, config, file), weights)
    if proposed.violation:
        outcome.doubts.insert(
            0, f"it breaks the contract's proposals, which {_UNTIL_ACCEPTED}: {proposed.violation.message}"
        )
    elif model.is_proposal or 2 * outcome.found < proposed.found:
        outcome.doubts = [*proposed.doubts, f"its tensors are described by proposals, which {_UNTIL_ACCEPTED}"]
    outcome.found = max(outcome.found, proposed.found)
    return outcome


def violations(values: ConfigValues, weights: Weights, unchecked: list[Unchecked]) -> Iterator[Violation]:
    """Every way in which a config and its tensors contradict one model, under the model's own names."""
    yield from values.violations()
    reason = values.broken_assumption()
    if reason:
        unchecked.append(Unchecked(weights.file, reason))
        return
    yield from values.broken_rules()
    if weights.format != OTHER:
        check = TensorCheck(values, weights)
        yield from check.violations()
        unchecked += check.unchecked


def _judge_by(values: ConfigValues, weights: Weights) -> Outcome:
    faults = list(values.violations())
    reason = values.broken_assumption()
    if reason:
        outcome = Outcome(doubts=[reason])
    else:
        faults += values.broken_rules()
        outcome = _judge_tensors(values, weights)
    faults += filter(None, [outcome.violation])
    # A caller may choose to go on after an unknown word, so that comes last.
    return replace(outcome, violation=min(faults, key=lambda fault: fault.is_unknown_word, default=None))


def _judge_tensors(values: ConfigValues, weights: Weights) -> Outcome:
    """Compare the tensors with the model as it stands, and if some are then left over, as it may be restated."""
    if weights.format == OTHER:
        return Outcome(doubts=["its tensors cannot be listed, so only the config was checked"])
    if (adapted := with_every_adapted_module(values.model, weights.tensors)) is not values.model:
        values = ConfigValues(adapted, values.config, values.file)
    outcome, unknown = _compare(values, weights)
    if outcome.is_held or not unknown:
        return outcome
    moved = moved_beginnings(values.model, weights.tensors)
    models = [(values.model, {}), (replace(with_names(values.model, moved), prefix=""), moved)]
    for model, beginnings in models if moved else models[:1]:
        restated = with_stacked_experts(model, unknown)
        if not beginnings and restated.tensors.keys() == model.tensors.keys():
            continue
        other = _compare(ConfigValues(restated, values.config, values.file), weights)[0]
        if other.found > outcome.found:
            outcome = other
            outcome.doubts[:0] = [
                f"it has names that begin with {shown(new)}, where the contract has {shown(old)}"
                for old, new in beginnings.items()
                if not is_same_to_transformers(old, new)
            ]
    return outcome


def _compare(values: ConfigValues, weights: Weights) -> tuple[Outcome, list[str]]:
    """The outcome, and the names of the tensors that the model does not describe."""
    check = TensorCheck(values, weights)
    violation = next(check.violations(), None)
    return Outcome(violation, check.doubts, check.unchecked, check.found), list(check.unknown)


def _of_unknown_type(models: Sequence[Model], config: Mapping[str, Any], file: str, weights: Weights) -> Outcome:
    known = shortened(", ".join(dict.fromkeys(name for model in models for name in model.model_types)))
    key = ARCHITECTURE if weights.format == "gguf" else "model_type"
    problem = f"{key} is {shown(config['model_type'])}, and the contract does not know it, only {known}"
    if all(model.is_proposal for model in models) or _is_relative(models, config, weights):
        return Outcome(doubts=[problem])
    return Outcome(Violation("models", key, "model_types", f"{file}: {problem}"))


def _likeness(model: Model, config: Mapping[str, Any], weights: Weights) -> tuple[bool, bool, int, bool]:
    is_assumed = ConfigValues(model, config, "").broken_assumption() is None
    has_own_prefix = find_prefix(model, weights.tensors)[0] == model.prefix
    return is_assumed, not _has_other_class([model], config), names_found(model, weights), has_own_prefix


def _has_other_class(models: Sequence[Model], config: Mapping[str, Any]) -> bool:
    classes = config.get("architectures")
    if not isinstance(classes, list) or not classes:
        return False
    return not any(classes[0] in model.architectures for model in models)


def _is_relative(models: Sequence[Model], config: Mapping[str, Any], weights: Weights) -> bool:
    """Whether an unlisted ``model_type`` is likely to be a real one, which the same loader may well take."""
    model_type = config["model_type"]
    if not isinstance(model_type, str):
        return False
    if weights.format == "gguf":  # each architecture has keys that begin with its name
        return any(key.startswith(f"{model_type}.") for key in weights.metadata)
    is_other_model = _has_other_class(models, config)
    if config.get("architectures") and not is_other_model:
        return False  # the class is one of the contract's, so the two contradict each other
    words = set(re.findall("[a-z]{3,}", model_type))
    if any(words & set(re.findall("[a-z]{3,}", name)) for model in models for name in model.model_types):
        return True
    shares_names = weights.format == OTHER or any(find_prefix(model, weights.tensors)[1] for model in models)
    return is_other_model and shares_names
