"""Choosing the main weights among the sets of one folder, and deciding whether a fault in one refuses the folder.

Sets whose names differ only in format, precision or split are copies of one model, and the copy that loaders prefer is
the main one. Where that copy is broken, the folder is refused unless another copy is whole. The common loaders look
for their files in these ways:

* transformers and diffusers take the file that ``transformers_weights`` names, or else model.safetensors, its index,
  pytorch_model.bin and its index in that order, each also with a variant such as fp16;
* PEFT takes adapter_model.safetensors or adapter_model.bin;
* mlx-lm takes every model*.safetensors, and reads no index;
* vLLM takes consolidated*.safetensors, or every *.safetensors that an index does not leave out, or every *.bin or *.pt;
* llama.cpp is given one GGUF file, finds the other parts by name, and reads no JSON.

A name is called free if none of them asks for it, so that only its tensors can show what it holds.
"""

import posixpath
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import contents, names
from .configs import describes_model
from .errors import MalformedCheckpoint
from .files import file_size
from .info import OTHER, Weights
from .sets import Broken, FolderSets
from .sharded import WeightSet


@dataclass
class _Copies:
    """The sets that hold one model."""

    whole: list[WeightSet] = field(default_factory=list)
    broken: list[Broken] = field(default_factory=list)


class Choice:
    """The choice in one folder, whose config.json is ``config``."""

    def __init__(self, sets: FolderSets, config: Mapping[str, Any], has_adapter_config: bool) -> None:
        self._sets = sets
        self._any_config = config
        self._config = config if describes_model(config) else {}
        self._explicit = config.get("transformers_weights")
        self._has_adapter_config = has_adapter_config
        self._has_gguf = any(contents.is_gguf_model(found.weights) for found in sets.whole)

    def main(self, is_config_broken: bool = False) -> list[WeightSet]:
        """The main sets, or none if no file is a model. Refuses a model of which no copy is whole."""
        self._set_aside_ungathered()
        whole = self._without_fragments([found for found in self._sets.whole if not self._is_side(found.weights)])
        broken = [each for each in self._sets.broken if not names.is_side_weights(posixpath.basename(each.file))]
        models = self._by_model(whole, broken)
        named = {names.MODEL, names.ADAPTER} if self._has_adapter_config else {names.MODEL}
        if self._has_gguf and (is_config_broken or named.isdisjoint(models)):  # GGUF needs no other file
            whole = [found for found in whole if found.weights.format == "gguf"]
            models = self._by_model(whole, [each for each in broken if each.file.endswith(".gguf")])
        elif not named.isdisjoint(models):
            models = {key: copies for key, copies in models.items() if key in named}
            self._drop_stale_base(models)
        elif any(self._fits(found.weights) for found in whole):
            # The config's model is there under a free name. A broken file beside it may be more of it, or not.
            for key in [key for key, copies in models.items() if not copies.whole]:
                for each in models.pop(key).broken:
                    self._tolerate(each, "it may not be a part of the model", is_doubt=True)
        main = []
        for key, copies in models.items():
            main += self._best(copies, others=whole if key == names.MODEL else [])
        main += self._additions(main)
        for found in main:
            if "_class_name" in self._config and names.SHARD_NAME.fullmatch(found.weights.file):
                found.doubts.append("its shards have no sound index, and diffusers needs one")
        if not self._sets.findings.has_contract:  # a contract knows which layers there must be
            self._doubt_layers(main)
        return main

    def _set_aside_ungathered(self) -> None:
        """Count weights without values as broken, so that another copy may stand in for them."""
        for found in list(self._sets.whole) if len(self._sets.whole) > 1 else ():
            try:
                contents.why_ungathered(found.weights)
            except MalformedCheckpoint as error:
                self._sets.whole.remove(found)
                self._sets.broken.append(Broken(found.weights.file, error))
                self._sets.findings.explained.update(found.weights.files)

    def _drop_stale_base(self, models: dict[str, _Copies]) -> None:
        """Beside a whole adapter, an index without any of its files may have been copied from the base model."""
        base, adapter = (models.get(key, _Copies()) for key in (names.MODEL, names.ADAPTER))
        if adapter.whole and base.broken and not base.whole and all(each.is_stale for each in base.broken):
            for each in models.pop(names.MODEL).broken:
                self._tolerate(each, "PEFT reads only the adapter", is_doubt=True)

    def _doubt_layers(self, main: list[WeightSet]) -> None:
        """Compare the tensors with the config's count of layers, where the names of the files leave room for doubt."""
        sets, config = [found.weights for found in main], self._any_config
        is_side = all(map(self._is_free, sets)) and contents.has_fewer_tensors_than_layers(sets, config)
        for found in main:
            # A series may count from 0 and up to its last number too, so only an index proves that it is whole.
            is_series = found.weights.format != "gguf" and names.SHARD_NAME.fullmatch(found.weights.file)
            if is_side or (is_series and contents.lacks_layers(found.weights, config)):
                found.doubts.append(f"it seems to lack some of the layers that {names.MODEL_CONFIG} counts")

    def _by_model(self, whole: list[WeightSet], broken: list[Broken]) -> dict[str, _Copies]:
        models: dict[str, _Copies] = defaultdict(_Copies)
        for found in whole:
            models[self._key(found.weights.file)].whole.append(found)
        for each in broken:
            models[self._key(each.file)].broken.append(each)
        return dict(sorted(models.items(), key=lambda item: item[0] != names.MODEL))

    def _key(self, file: str) -> str:
        base = posixpath.basename(file)
        return names.MODEL if base == self._explicit else names.model_key(base)

    def _rank(self, file: str) -> int:
        base = posixpath.basename(file)
        return -1 if base == self._explicit else names.rank(base)

    def _is_side(self, weights: Weights) -> bool:
        """Whether it only goes with a model. An adapter does, where the folder shows that it should hold a model."""
        if contents.is_side(weights):
            return True
        if weights.format == "gguf" and not contents.is_gguf_model(weights):  # an adapter or a vocabulary
            has_gguf = self._has_gguf or any(each.file.endswith(".gguf") for each in self._sets.broken)
            return has_gguf or bool(self._config)
        if self._has_adapter_config:
            return not self._config and self._is_free(weights) and contents.is_adapter_extra(weights)
        return bool(self._config) and contents.is_adapter(weights)

    def _is_free(self, weights: Weights) -> bool:
        """Whether no loader asks for a file of this name, so that the name proves nothing."""
        base, key = posixpath.basename(weights.file), self._key(weights.file)
        if names.NUMBERED_NAME.fullmatch(base):  # its name does not count the parts
            return True
        has_known_variant = names.without_variant(names.without_number(base)).count(".") == 1
        is_named = key == names.MODEL and (has_known_variant or base.endswith(".json") or base == self._explicit)
        return not is_named and key != names.ADAPTER and weights.format != "gguf"

    def _fits(self, weights: Weights) -> bool:
        """Whether these tensors by themselves look like the model of the config."""
        return contents.states_sizes(self._config) and bool(contents.could_be_model([weights], self._config))

    def _without_fragments(self, whole: list[WeightSet]) -> list[WeightSet]:
        """Leave out files of free names that are too little, even together, to be the model of the config."""
        free = [found for found in whole if self._config and self._is_free(found.weights)]
        unlisted = [file for found in free if found.weights.format == OTHER for file in found.weights.files]
        unlisted_bytes = sum(file_size(self._sets.root, file) for file in unlisted)
        if unlisted and unlisted_bytes >= contents.least_bytes(self._config):
            return whole
        fits = contents.could_be_model([found.weights for found in free], self._config)
        if fits is False:
            return [found for found in whole if not self._is_free(found.weights)]
        if fits is None and (contents.states_sizes(self._config) or not self._sets.findings.has_contract):
            for found in free:
                found.doubts.append(
                    f"neither its name nor its tensors show that it is the whole model of {names.MODEL_CONFIG}"
                )
        return whole

    def _best(self, copies: _Copies, others: list[WeightSet]) -> list[WeightSet]:
        """The best whole copies of one model. Some of ``others`` may turn out to be one, under a free name."""
        whole = copies.whole
        if copies.broken:  # a file with no tensor stands in for nothing
            whole = [found for found in whole if found.weights.tensors or found.weights.format == OTHER]
        stand_ins = [] if whole else [found for found in others if self._may_stand_in(found.weights, copies.broken)]
        if not whole and not stand_ins:
            raise min(copies.broken, key=lambda each: (each.is_stale, self._rank(each.file))).error
        best = min(self._rank(found.weights.file) for found in whole or stand_ins)
        chosen = [found for found in whole or stand_ins if self._rank(found.weights.file) == best]
        first = chosen[0].weights
        for each in copies.broken:
            # An index may list these files and more, such as that of a prediction layer, which a model need not have.
            lists_more = {posixpath.basename(file) for file in first.files} < set(each.listed.values())
            if lists_more:
                chosen[0].lost = [name for name in each.listed if name not in first.tensors]
            if lists_more or self._rank(each.file) <= best:
                is_sure = (each.is_only_index or lists_more) and (bool(whole) or first.format == "gguf")
                self._tolerate(each, f"{first.file} was read in its place", is_doubt=not is_sure)
        return chosen

    def _may_stand_in(self, weights: Weights, broken: list[Broken]) -> bool:
        """Whether weights of a free name may be the model whose usual files are broken."""
        if weights.format in ("gguf", OTHER) or self._key(weights.file) == names.ADAPTER or not weights.tensors:
            return contents.is_gguf_model(weights)
        if any(each.listed and each.listed.keys() <= weights.tensors.keys() for each in broken):
            return True
        if all(each.is_only_index for each in broken) and names.is_globbed(posixpath.basename(weights.file)):
            return True
        if any(each.is_only_index and not each.is_stale for each in broken):
            # It may be a shard of the damaged index, which vLLM reads unless the shards are PyTorch's files.
            return weights.file.endswith((".bin", ".pt"))
        return self._fits(weights)

    def _additions(self, main: list[WeightSet]) -> list[WeightSet]:
        """The sets that mlx-lm would add to the main one, as it does model.mtp.safetensors."""
        if not main or main[0].weights.format != "safetensors":
            return []
        first, taken = main[0].weights, {found.weights.file for found in main}
        return [
            found
            for found in self._sets.whole
            if found.weights.file not in taken
            and names.is_globbed(posixpath.basename(found.weights.file))
            and found.weights.tensors
            and first.tensors.keys().isdisjoint(found.weights.tensors)
        ]

    def _tolerate(self, broken: Broken, why: str, is_doubt: bool) -> None:
        """Note a broken set and why it refuses nothing. With ``is_doubt``, the status is "unchecked"."""
        self._sets.broken.remove(broken)
        self._sets.findings.tolerate(broken.file, broken.error, why, is_main=is_doubt)
