"""A sample is one config with the tensors that go with it. Its tensors are grouped by role."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

from pytest_ckptguard.checkpoints.builders.configs import Config, flattened
from pytest_ckptguard.checkpoints.model.tensor_names import EMBEDDING, HEAD, is_buffer, place_of
from pytest_ckptguard.checkpoints.snapshots import is_snapshot, read_snapshot
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.validator import CheckpointInfo, MalformedCheckpoint, Unchecked, Weights, validate
from pytest_ckptguard.validator.contract import gguf_config
from pytest_ckptguard.validator.contract_config import ConfigValues, Violation
from pytest_ckptguard.validator.contract_format import GGUF_METADATA, INDICES, Model, stacks_of
from pytest_ckptguard.validator.contract_model import violations
from pytest_ckptguard.validator.contract_quantised import is_quantised
from pytest_ckptguard.validator.contract_tensors import TensorCheck
from pytest_ckptguard.validator.names import MODEL_CONFIGS

Shape = tuple[int, ...]
Numbers = tuple[int, ...]
_COMPARED_BYTES = 4096
# The stages of a U-Net or an autoencoder are each of a kind of their own, so each has roles of its own.
_STAGES = ("down_blocks.", "up_blocks.")


@dataclass(frozen=True, eq=False)
class Sample:
    """One valid model: a checkpoint, a snapshot, or what a builder built."""

    source: str
    config: Config
    weights: Weights
    config_name: str | None = "config.json"  # as a contract's ``config`` has it
    ties: frozenset[tuple[str, str]] = frozenset()  # the pairs of names that are one tensor, in both orders
    dispensable: frozenset[str] = frozenset()  # the roles that transformers itself does not miss

    @cached_property
    def flat(self) -> Config:
        return flattened(self.config)

    @cached_property
    def roles(self) -> dict[str, dict[Numbers, Shape]]:
        """The shapes of each role, by the numbers of their layer and their expert. Known buffers are left out."""
        roles: dict[str, dict[Numbers, Shape]] = defaultdict(dict)
        for name, tensor in self.weights.tensors.items():
            pattern, numbers = split_name(name)
            if pattern and not is_buffer(name, len(tensor.shape)):
                roles[pattern][numbers] = tensor.shape
        return dict(roles)

    @cached_property
    def counts(self) -> dict[str, dict[Numbers, int]]:
        """The length of each numbered list, by the numbers of the lists around it."""
        counts: dict[str, dict[Numbers, int]] = defaultdict(dict)
        for pattern, shapes in self.roles.items():
            for depth, stack in enumerate(stacks_of(pattern)):
                for numbers in shapes:
                    counts[stack][numbers[:depth]] = max(counts[stack].get(numbers[:depth], 0), numbers[depth] + 1)
        return dict(counts)

    @property
    def is_quantised(self) -> bool:
        return is_quantised(self.weights, self.config)

    def with_prefix(self, new: str, old: str) -> "Sample":
        """The same model with another beginning to the names of its body."""
        if new == old:
            return self
        return self.with_names(lambda name: new + name.removeprefix(old) if name.startswith(old) else name)

    def with_names(self, rename: Callable[[str], str]) -> "Sample":
        tensors = {rename(name): tensor for name, tensor in self.weights.tensors.items()}
        return replace(self, weights=replace(self.weights, tensors=tensors))

    def values(self, model: Model) -> ConfigValues:
        return ConfigValues(model, self.config, self.config_name or self.source)

    def judged_by(self, model: Model) -> tuple[list[Violation], list[Unchecked]]:
        """What a model of a contract holds against this sample, and what it cannot judge."""
        unchecked: list[Unchecked] = []
        return list(violations(self.values(model), self.weights, unchecked)), unchecked

    def unknown_roles(self, model: Model) -> list[str]:
        """The roles of this sample that a model of a contract does not describe."""
        check = TensorCheck(self.values(model), self.weights)
        check.claim()
        patterns = {split_name(name)[0] for name in check.unknown}
        return [pattern for pattern in self.roles if pattern in patterns]


@lru_cache(maxsize=1 << 16)
def split_name(name: str) -> tuple[str, Numbers]:
    """A name as a contract writes it, such as "h.{i}.mlp.weight", and its numbers; "" if it cannot be written."""
    place = place_of(name)
    role, numbers = place.role, place.numbers
    if place.stack and place.stack.endswith(_STAGES):
        role, numbers = role.replace("*", str(numbers[0]), 1), numbers[1:]
    if re.search(r"[*{}]", name) or len(numbers) > len(INDICES):
        return "", ()
    if role.replace("*", "{}").format(*numbers) != name:
        return name, ()  # its numbers are padded with zeros
    return role.replace("*", "{{{}}}").format(*INDICES), numbers


def read_samples(path: Path, source: str) -> tuple[CheckpointInfo, list[Sample]]:
    """Read a valid checkpoint or a snapshot, which messages call ``source``. Raises CheckpointError."""
    try:
        if is_snapshot(path):
            info, root = read_snapshot(path).info(), None
        else:
            info, root = validate(path), path if path.is_dir() else path.parent
    except MalformedCheckpoint as error:
        raise CheckpointError(f"{source} is not a valid checkpoint: {error}") from None
    if not info.weights:
        raise CheckpointError(f"{source} has no weights")
    return info, samples_of(source, info, root)


def samples_of(source: str, info: CheckpointInfo, root: Path | None) -> list[Sample]:
    """One sample for each model of a checkpoint. ``root`` is the folder of its files; a snapshot has none."""
    samples: dict[str, Sample] = {}
    main = [weights for weights in info.weights.values() if weights.is_main]
    for weights in main or info.weights.values():
        folder = posixpath.dirname(weights.file)
        candidates = [posixpath.join(place, name) for place in (folder, "") for name in MODEL_CONFIGS]
        config_name = next((name for name in candidates if name in info.configs), None)
        config = info.configs[config_name] if config_name else {}
        if weights.format == "gguf":
            config_name, config = GGUF_METADATA, gguf_config(weights.metadata)
        if folder not in samples:
            ties = _stored_ties(root, weights) if root else frozenset()
            samples[folder] = Sample(source, config, weights, config_name, ties)
    return list(samples.values())


def _stored_ties(root: Path, weights: Weights) -> frozenset[tuple[str, str]]:
    """The embeddings and output heads that begin with the same bytes."""
    starts = {}
    for name, tensor in weights.tensors.items():
        if not split_name(name)[1] and (EMBEDDING.search(name) or HEAD.search(name)):
            with (root / tensor.file).open("rb") as file:
                file.seek(tensor.offset)
                starts[name] = tensor.shape, file.read(min(tensor.nbytes, _COMPARED_BYTES))
    return frozenset(
        (one, other) for one in starts for other in starts if one != other and starts[one] == starts[other]
    )
