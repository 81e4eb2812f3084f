"""Works out from a valid checkpoint which tensors a loader needs, and which of them the cases damage."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property

from pytest_ckptguard.checkpoints.model.config_fields import VOCABULARY
from pytest_ckptguard.checkpoints.model.config_sizes import (
    GGUF_PREDICTION_LAYERS,
    GGUF_TOKENS,
    Setting,
    find_adapter_rank,
    find_settings,
)
from pytest_ckptguard.checkpoints.model.matched_sizes import match_sizes
from pytest_ckptguard.checkpoints.model.tensor_names import CACHE_SCALES, adapted_module, is_buffer, place_of
from pytest_ckptguard.checkpoints.model.ties import find_ties
from pytest_ckptguard.formats.base import Config, Format
from pytest_ckptguard.formats.gguf import ARCHITECTURE
from pytest_ckptguard.formats.layout import Layout
from pytest_ckptguard.formats.tensor import Shape


class ModelStructure:
    """The roles, layers, ties and sizes of one model, as its tensors and its config show them.

    ``tensors`` has all that is stored. ``weights`` names those that a loader must read, so it leaves out buffers
    and the layers that only speculative decoding uses.
    """

    def __init__(self, layout: Layout) -> None:
        self.config = layout.config or {}
        self.tensors = layout.format.tensors
        self._shared = layout.format.shared
        self._described = layout.described
        self.places = {name: place_of(name) for name in self.tensors}
        depths = set(_depths_before_prediction_layers(self.config))
        # Sorted, so that the cases do not depend on the order in which the tensors are stored.
        self.weights = sorted(
            name
            for name, tensor in self.tensors.items()
            if not is_buffer(name, len(tensor.shape)) and not self._is_prediction_layer(name, depths)
        )

    @cached_property
    def ties(self) -> dict[str, str]:
        """Each tensor that repeats another, with the name of that other."""
        outside = {name: self.tensors[name] for name in self.weights if not self.places[name].numbers}
        ties = find_ties(outside, self.config)
        # Layers of a test model are often equal by chance, so there only one storage makes a tie.
        for names in self._shared:
            first, *repeats = sorted(names, key=lambda name: (self.places[name].numbers, name))
            ties |= {name: ties.get(first, first) for name in repeats if self.places[name].numbers}
        return ties

    @cached_property
    def _copies(self) -> dict[str, set[str]]:
        """For each weight that the model needs, the names of which at least one must be stored."""
        halves: dict[str, set[str]] = {}
        for name in self.weights:
            if not self._has_default(name):
                halves.setdefault(self.ties.get(name, name), set()).add(name)
        if ARCHITECTURE in self.config:
            halves.pop("output.weight", None)  # leaving it out is how a GGUF file says that the head is tied
        return {name: names for names in halves.values() for name in names}

    def needs_any(self, names: Collection[str]) -> bool:
        """Whether the checkpoint is no longer whole without all of these tensors."""
        lost = set(names)
        for name in lost & self._copies.keys():
            # An adapter may leave out any module, but not half of one.
            adapter = self._adapters.get(adapted_module(name) or "")
            if self._copies[name] <= lost and not (adapter and adapter <= lost):
                return True
        return False

    @cached_property
    def _adapters(self) -> dict[str, set[str]]:
        """The tensors of an adapter, by the module that they adapt."""
        modules: dict[str, set[str]] = {}
        for name in self.weights:
            module = adapted_module(name)
            if module:
                modules.setdefault(module, set()).add(name)
        return modules

    def _has_default(self, name: str) -> bool:
        """Whether this is a scalar that checkpoints may leave out: an adapter's alpha, or the scale of a cache."""
        module, _, last = name.rpartition(".")
        return self.tensors[name].size == 1 and (last in CACHE_SCALES or (last == "alpha" and module in self._adapters))

    @cached_property
    def settings(self) -> list[Setting]:
        """The sizes that the config states under known names."""
        # Layers that only repeat another confirm no count of layers.
        names = (name for name in self.weights if not (self.places[name].numbers and name in self.ties))
        shapes = {name: self.tensors[name].shape for name in names}
        settings = find_settings(self.config, shapes, self.places)
        return settings + find_adapter_rank(self.config, shapes) if self._described else settings

    @cached_property
    def matched_sizes(self) -> list[Setting]:
        """Further integers of the config that match a shape. A loader may have no use for one of them."""
        models = [_weight_shapes(stored) for stored in self._described]
        return match_sizes(self.config, models, self.settings, is_own=bool(self.tensors)) if models else []

    def targets(self, exhaustive: bool, is_fit: Callable[[str], bool] = lambda _: True) -> list[str]:
        """The tensors to damage: all that a loader must read, or the first and the last of each role."""
        roles = self.roles(is_fit).values()
        return [name for names in roles for name in (names if exhaustive else dict.fromkeys((names[0], names[-1])))]

    def roles(self, is_fit: Callable[[str], bool] = lambda _: True) -> dict[str, list[str]]:
        """The tensors that a loader must read, by role, and in the order of their layers and experts."""
        roles: dict[str, list[str]] = {}
        for name in sorted(self.weights, key=lambda name: self.places[name][:2]):
            if name not in self.ties and is_fit(name):
                roles.setdefault(self.places[name].role, []).append(name)
        return roles

    def has_free_rows(self, name: str) -> bool:
        """Whether this is the embedding of a GGUF file in which nothing else gives the size of the vocabulary."""
        return (
            name == "token_embd.weight"
            and ARCHITECTURE in self.config
            and GGUF_TOKENS not in self.config
            and "output.weight" not in self.tensors
            and all(setting.field is not VOCABULARY for setting in self.settings)
        )

    def has_free_shape(self, name: str) -> bool:
        """Whether only the number of values counts, as in the packed weights of bitsandbytes and their scales."""
        weight = name if f"{name}.absmax" in self.tensors else name.rpartition(".weight.")[0] + ".weight"
        return f"{weight}.absmax" in self.tensors

    def _is_prediction_layer(self, name: str, depths: set[int]) -> bool:
        """Whether the tensor is in a layer that predicts further tokens, which only speculative decoding needs."""
        place = self.places[name]
        if place.stack is not None and depths and "vis" not in place.stack and place.numbers[0] >= max(depths):
            return True
        return ".mtp." in f".{name}"


def _weight_shapes(stored: Format) -> dict[str, Shape]:
    return {name: tensor.shape for name, tensor in stored.tensors.items() if not is_buffer(name, len(tensor.shape))}


def _depths_before_prediction_layers(config: Config) -> Iterator[int]:
    depth = config.get("num_hidden_layers")
    if config.get("num_nextn_predict_layers") and type(depth) is int:
        yield depth
    architecture = config.get(ARCHITECTURE)
    blocks, predicting = (config.get(f"{architecture}.{key}") for key in ("block_count", GGUF_PREDICTION_LAYERS))
    if type(blocks) is int and type(predicting) is int and 0 < predicting < blocks:
        yield blocks - predicting
    for part in config.values():
        if isinstance(part, dict):
            yield from _depths_before_prediction_layers(part)
