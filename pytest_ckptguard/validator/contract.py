"""Check a checkpoint against a contract: pair each set of weights with its config, and find the model among them."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .contract_config import Violation
from .contract_format import GGUF_METADATA, Contract, Model, parse_contract, read_contract
from .contract_model import Outcome, choose_model, judge, names_found
from .errors import MalformedCheckpoint, UnknownWord
from .gguf import ARCHITECTURE
from .info import CheckpointInfo, Unchecked, Weights
from .names import MODEL_CONFIGS, is_index

ContractSource = str | os.PathLike[str] | Contract | Mapping[str, Any]
_NO_MODEL = "the contract describes no model for this file"
# The name of a file that may hold only some layers, or one rank's slice of each tensor.
_NUMBERED = re.compile(r"[._-]\d+\.[a-z]+$|\d-of-\d|(rank|part|mp)[_-]?\d")


class _Pairing(NamedTuple):
    """A config that may describe a set of weights, with the models that the contract has for it."""

    file: str  # how messages name the config
    config: Mapping[str, Any]
    models: list[Model]
    is_exact: bool = True  # False where the contract has the config in another folder
    hits: int = 0  # how many roles of those models the weights have


class _Result(NamedTuple):
    """The outcome for one set of weights, or for several that make one model together."""

    sets: list[Weights]
    outcome: Outcome
    is_binding: bool  # False for a spare, which a loader need not read


def as_contract(source: ContractSource) -> Contract:
    """Take a contract as a path, as what ``read_contract`` returned, or as its parsed JSON."""
    if isinstance(source, Contract):
        return source
    return read_contract(source) if isinstance(source, str | os.PathLike) else parse_contract(source)


def gguf_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata of a GGUF file as a config: without the architecture before its keys, and with a ``model_type``."""
    architecture = metadata.get(ARCHITECTURE)
    config = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    return {**config, "model_type": architecture}


def check_contract(info: CheckpointInfo, contract: ContractSource, strict: bool = False) -> list[Unchecked]:
    """Raise MalformedCheckpoint for what the contract proves wrong, and add what it cannot judge to ``unchecked``.

    Returns the reasons why main weights were not held to the contract, and none if they were.
    With ``strict``, a spare that breaks the contract is refused too.
    """
    check = _ContractCheck(info, as_contract(contract).models, strict)
    unchecked = list(check.run())
    info.unchecked += unchecked
    return [each for each in unchecked if each.is_main]


class _ContractCheck:
    """One checkpoint under one contract. Each folder is judged by itself, since each may hold a model of its own."""

    def __init__(self, info: CheckpointInfo, models: Sequence[Model], strict: bool) -> None:
        self._info, self._models, self._strict = info, models, strict
        self._folders: dict[str, list[Weights]] = defaultdict(list)
        for weights in info.weights.values():
            self._folders[posixpath.dirname(weights.file)].append(weights)
        self._configs: dict[str, list[str]] = defaultdict(list)  # by folder, the files that may be a model's config
        names = {*MODEL_CONFIGS, *(posixpath.basename(model.config or "") for model in models)}
        for file in info.configs:
            if posixpath.basename(file) in names:
                self._configs[posixpath.dirname(file)].append(file)
        self._pairings = {file: self._best_pairing(weights) for file, weights in info.weights.items()}

    def run(self) -> Iterator[Unchecked]:
        self._require_weights()
        needed = self._needed_configs()
        if any("/" in file and file in self._info.configs for file in needed):
            noted = {each.file for each in self._info.unchecked}
            for folder in sorted({posixpath.dirname(file) for file in needed} - {"", *self._folders, *noted}):
                yield Unchecked(folder, "the contract describes this component, and it is absent", is_main=True)
        for sets in self._folders.values():
            yield from self._decide(list(self._results(sets)))

    def _best_pairing(self, weights: Weights) -> _Pairing | None:
        def with_hits(pairing: _Pairing) -> _Pairing:
            model = choose_model(pairing.models, pairing.config, weights)
            return pairing._replace(hits=names_found(model, weights) if model else 0)

        return max(map(with_hits, self._possible_pairings(weights)), key=lambda each: each.hits, default=None)

    def _possible_pairings(self, weights: Weights) -> Iterator[_Pairing]:
        by_config: dict[str | None, list[Model]] = defaultdict(list)
        for model in self._models:
            by_config[model.config].append(model)
        for_gguf, for_none = by_config.pop(GGUF_METADATA, None), by_config.pop(None, None)
        if weights.format == "gguf":  # it has names of its own, whatever config lies beside it
            if for_gguf:
                yield _Pairing(weights.file, gguf_config(weights.metadata), for_gguf)
            return
        folder = posixpath.dirname(weights.file)
        if "" not in self._folders and not self._configs[folder]:
            folder = ""  # a config may lie above the folder of its weights
        for file in self._configs[folder]:
            name, config = posixpath.basename(file), self._info.configs[file]
            if file in by_config:
                yield _Pairing(file, config, by_config[file])
                continue
            # One of several models in subfolders, or a pipeline's component that was given by itself.
            paths = [name] if folder else [path for path in by_config if posixpath.basename(path or "") == name]
            elsewhere = [model for path in paths for model in by_config.get(path, ())]
            if elsewhere:
                yield _Pairing(file, config, elsewhere, is_exact=False)
        if for_none:
            yield _Pairing("the contract", {}, for_none)

    def _needed_configs(self) -> list[str]:
        configs = [model.config for model in self._models if not model.is_proposal]
        return [config for config in configs if config and config != GGUF_METADATA]

    def _require_weights(self) -> None:
        """Refuse a subfolder that has a config of the contract, and no weights."""
        for file in self._needed_configs():
            folder = posixpath.dirname(file)
            has_weights = any(f"{each}/".startswith(f"{folder}/") for each in self._folders)
            if folder and file in self._info.configs and not has_weights:
                raise MalformedCheckpoint(f"{file}: there is no file of weights beside it", is_absent=True)

    def _without_config(self, weights: Weights) -> Outcome:
        """Refuse weights whose config is absent, unless another config shows that they are another kind of model."""
        folder, is_alone = posixpath.dirname(weights.file), not any(self._pairings.values())
        expected = [file for file in self._needed_configs() if posixpath.dirname(file) == folder or is_alone]
        if not expected or weights.format == "gguf" or self._configs[folder]:
            return Outcome(doubts=[_NO_MODEL])
        if not self._info.is_folder:
            return Outcome(doubts=[f"the contract needs {posixpath.basename(expected[0])}, and none lies beside it"])
        return Outcome(
            Violation("models", "config", "", f"{expected[0]}: the file is absent, and the contract needs it")
        )

    def _results(self, sets: list[Weights]) -> Iterator[_Result]:
        """Judge each set of a folder. Those that share no name are also tried together, as the parts of one model."""

        def likeness(weights: Weights) -> tuple[bool, int]:
            pairing = self._pairings[weights.file]
            return weights.is_main, pairing.hits if pairing else 0

        pending = sorted(sets, key=likeness, reverse=True)
        while pending:
            weights = pending.pop(0)
            pairing = self._pairings[weights.file]
            if pairing is None or not (weights.is_main or pairing.hits):
                outcome = self._without_config(weights) if weights.is_main else Outcome()
                yield _Result([weights], outcome, weights.is_main)
                continue
            outcome, parts = self._judge(pairing, weights), [weights]
            if not outcome.is_held and pairing.hits:
                joined, others = _joined(weights, pending)
                together = self._judge(pairing, joined) if others else outcome
                if together.found > outcome.found:
                    outcome, parts = together, [weights, *others]
                    pending = [each for each in pending if not any(each is other for other in others)]
            yield _Result(parts, outcome, weights.is_main or self._is_the_only_one_of_its_kind(pairing))

    def _judge(self, pairing: _Pairing, weights: Weights) -> Outcome:
        """The outcome, with a doubt in place of a violation where the weights may not be the config's whole model."""
        outcome = judge(pairing.models, pairing.config, pairing.file, weights)
        if not outcome.violation:
            return outcome
        is_about_tensors = outcome.violation.section == "tensors"
        has_other_owner = not self._info.is_folder or len(self._configs[posixpath.dirname(weights.file)]) > 1
        if not outcome.found and (not pairing.is_exact or (is_about_tensors and has_other_owner)):
            return Outcome(doubts=[_NO_MODEL, *outcome.doubts])
        if is_about_tensors and self._may_be_a_part(weights):
            reason = f"it may hold only some layers, or one rank's slice of each: {outcome.violation.message}"
            return Outcome(doubts=[reason], found=outcome.found)
        return outcome

    def _may_be_a_part(self, weights: Weights) -> bool:
        """Whether it is one numbered file, and others of its series lie beside it or may do so."""
        if weights.format == "gguf" or len(weights.files) > 1 or not _NUMBERED.search(posixpath.basename(weights.file)):
            return False
        series = [re.sub(r"\d+", "", file) for file in self._info.weights]
        return not self._info.is_folder or series.count(re.sub(r"\d+", "", weights.file)) > 1

    def _is_the_only_one_of_its_kind(self, pairing: _Pairing) -> bool:
        """Whether the contract is for this spare and for no main weights, as for a GGUF file beside safetensors."""
        main = (self._pairings[file] for file, weights in self._info.weights.items() if weights.is_main)
        is_taken = any(each and each.hits and each.models[0] is pairing.models[0] for each in main)
        return pairing.is_exact and not is_taken

    def _decide(self, results: list[_Result]) -> Iterator[Unchecked]:
        """Refuse a folder if each copy of its model breaks the contract. Yield what was not judged."""
        most = max((each.outcome.found for each in results if each.is_binding), default=0)
        copies = [each for each in results if each.is_binding and 2 * each.outcome.found >= most]
        if all(each.outcome.violation for each in copies):
            _refuse(copies)
        has_main_copy = any(each.sets[0].is_main for each in copies)
        for result in results:
            (weights, *parts), outcome = result.sets, result.outcome
            is_model = 2 * outcome.found >= most and (result.is_binding or outcome.found > 0)
            reasons = outcome.doubts if is_model else [_NO_MODEL]
            if is_model and outcome.violation:
                if self._strict:
                    _refuse([result])
                reasons = [
                    f"a loader may take other weights, and these break the contract: {outcome.violation.message}"
                ]
            if reasons and (weights.tensors or weights.is_main):
                yield Unchecked(weights.file, reasons[0], is_main=weights.is_main and (is_model or not has_main_copy))
            if is_model and result.is_binding:
                yield from outcome.unchecked
                reason = f"it was taken as more of {weights.file}, which not every loader does"
                yield from (Unchecked(each.file, reason) for each in parts)


def _refuse(results: list[_Result]) -> None:
    """Raise the first violation, if there is one."""
    for result in results:
        violation = result.outcome.violation
        if violation:
            error = UnknownWord if violation.is_unknown_word else MalformedCheckpoint
            raise error(violation.message, is_absent=(violation.section, violation.entry) == ("models", "config"))


def _joined(weights: Weights, others: list[Weights]) -> tuple[Weights, list[Weights]]:
    """One set of the weights and of those others that add only new names, and those others."""
    tensors, taken = dict(weights.tensors.items()), []
    for other in others:
        if other.tensors and _are_read_together(weights, other) and tensors.keys().isdisjoint(other.tensors):
            tensors.update(other.tensors.items())
            taken.append(other)
    files = tuple(file for each in (weights, *taken) for file in each.files)
    return replace(weights, files=files, tensors=tensors), taken


def _are_read_together(one: Weights, other: Weights) -> bool:
    """vLLM reads all files of a format unless an index of safetensors lists some. mlx-lm reads model*.safetensors."""
    if one.format != other.format or one.format == "gguf":
        return False
    names = [posixpath.basename(file) for file in (*one.files, *other.files)]
    if one.format != "safetensors":
        return all(name.endswith((".bin", ".pt", ".pth", ".npz", ".json")) for name in names)
    return not any(map(is_index, names)) or all(name.startswith("model") for name in names)
